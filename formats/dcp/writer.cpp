#include <algorithm>
#include <functional>
#include <map>
#include <numeric>
#include <unordered_map>

#include "formats/dcp/dcp.hpp"
#include "formats/dcp/index.hpp"
#include "formats/pickle/access.hpp"
#include "formats/pickle/decode.hpp"
#include "formats/pickle/encode.hpp"
#include "formats/torch_save/records.hpp"
#include "lib/base/huge_pages.hpp"
#include "lib/base/text.hpp"
#include "lib/format/wrappers.hpp"
#include "lib/geometry/box_index.hpp"
#include "lib/numeric/dtype.hpp"
#include "lib/read/record_reader.hpp"

namespace shardkit::dcp {
namespace {

using pickle::Kind;
using pickle::Op;
using pickle::Value;

constexpr std::string_view kMetadataModule = "torch.distributed.checkpoint.metadata";

std::string data_file_name(int rank) { return fmt::format("__{}_0.distcp", rank); }

/// An entry of the new index. Each box has a slot of the plan, in the file of the box's rank.
struct IndexedEntry {
  const Entry* source = nullptr;
  BoxList boxes;
  DType dtype = DType::uint8;
  size_t first_slot = 0;
};

/// A class that the pickle names once, and fetches after that.
struct PickledClass {
  std::string_view name;
  std::string_view module = kMetadataModule;
  std::optional<uint32_t> slot = {};
};

/// Makes a `.metadata` that PyTorch 2.0 and later can open: protocol 2, with each object a plain
/// call of a stock class. `extras` is null unless the source is DCP.
class IndexEncoder {
 public:
  IndexEncoder(std::span<const IndexedEntry> entries, const IndexExtras* extras,
               const CopyPlan::Append& append)
      : entries_(entries),
        append_(append),
        from_dcp_(extras != nullptr),
        budget_(from_dcp_ ? std::ssize(extras->attributes) : 0, "the index") {
    if (!from_dcp_) return;
    const Value carried = pickle::decode(extras->attributes, document_).root;
    // IndexExtras::attributes is a pair: those of the Metadata, and those of its entries by key.
    attributes_ = carried.items()[0].items();
    const pickle::Values& by_key = carried.items()[1].items();
    for (size_t i = 0; i < by_key.size(); i += 2) {
      entry_attributes_.emplace(by_key[i].text(), by_key[i + 1]);
    }
  }

  void encode(const CopyPlan& plan, const CopyResult& result) {
    out_.protocol().global(kMetadataModule, "Metadata").op(Op::empty_dict);
    for (const IndexedEntry& entry : entries_) write_entry(entry);
    write_paths();
    out_.op(Op::empty_dict);
    for (size_t i = 0; i < entries_.size(); ++i) write_storage(i, plan, result);
    out_.op(Op::tuple3).op(Op::reduce);
    write_attributes();
    append_(out_.op(Op::stop).take());
  }

 private:
  /// Hands on what has been encoded, if that is much.
  void pass_on() {
    constexpr size_t kPieceBytes = 4 * kMiB;
    if (out_.written().size() < kPieceBytes) return;
    append_(out_.written());
    out_.discard_written();
  }

  /// Writes a value the first time, and fetches it after that.
  template <class Write>
  void once(std::optional<uint32_t>& slot, const Write& write) {
    if (slot) {
      out_.fetch(*slot);
    } else {
      write();
      slot = out_.memoize();
    }
  }

  void write_class(PickledClass& type) {
    once(type.slot, [&] { out_.global(type.module, type.name); });
  }

  void write_size(Dims sizes) {
    write_class(size_class_);
    out_.integers(sizes).op(Op::tuple1).op(Op::reduce);
  }

  void write_properties(const IndexedEntry& entry) {
    write_class(properties_class_);
    out_.op(Op::mark).global("torch", dtype_name(entry.dtype));
    if (entry.source->traits().requires_grad || entry.source->traits().pin_memory) {
      out_.global("torch", "strided").boolean(entry.source->traits().requires_grad);
      out_.global("torch", "contiguous_format").boolean(entry.source->traits().pin_memory);
    }
    out_.op(Op::tuple).op(Op::reduce);
  }

  void write_entry(const IndexedEntry& entry) {
    out_.text(entry.source->key);
    key_slots_.push_back(out_.memoize());
    if (entry.source->is_tensor) {
      write_class(tensor_class_);
      write_properties(entry);
      write_size(entry.source->shape);
      out_.op(Op::empty_list).op(Op::mark);
      for (size_t i = 0; i < entry.boxes.size(); ++i) {
        write_class(chunk_class_);
        write_size(entry.boxes[i].offsets());
        write_size(entry.boxes[i].sizes());
        out_.op(Op::tuple2).op(Op::reduce);
      }
      out_.op(Op::appends).op(Op::tuple3).op(Op::reduce);
    } else {
      write_class(bytes_class_);
      out_.op(Op::empty_tuple).op(Op::reduce);
    }
    const auto attributes = entry_attributes_.find(entry.source->stored_key());
    if (attributes != entry_attributes_.end()) {
      out_.value(attributes->second, budget_).op(Op::build);
    }
    out_.op(Op::setitem);
    pass_on();
  }

  void write_paths() {
    // A DCP source that recorded no nesting keeps none.
    const auto has_path = [&](const IndexedEntry& entry) {
      return !from_dcp_ || entry.source->has_path();
    };
    if (!entries_.empty() && std::none_of(entries_.begin(), entries_.end(), has_path)) {
      out_.op(Op::none);
      return;
    }
    out_.op(Op::empty_dict);
    for (size_t i = 0; i < entries_.size(); ++i) {
      if (!has_path(entries_[i])) continue;
      out_.fetch(key_slots_[i]).op(Op::mark);
      for (const PathStep& step : path_or_key(*entries_[i].source)) {
        if (step.enters_list()) {
          out_.integer(step.number());
        } else {
          out_.text(step.text());
        }
      }
      out_.op(Op::tuple).op(Op::setitem);
      pass_on();
    }
  }

  void write_storage(size_t position, const CopyPlan& plan, const CopyResult& result) {
    const IndexedEntry& entry = entries_[position];
    out_.op(Op::mark);
    for (size_t i = 0; i < entry.boxes.size(); ++i) {
      write_class(index_class_);
      out_.op(Op::mark).fetch(key_slots_[position]);
      if (entry.source->is_tensor) {
        write_size(entry.boxes[i].offsets());
        out_.integer(static_cast<int64_t>(i));
      }
      out_.op(Op::tuple).op(Op::reduce);

      const auto rank = static_cast<int>(plan.slots[entry.first_slot + i].file);
      const ByteRange record = result.stored[entry.first_slot + i];
      write_class(storage_class_);
      out_.op(Op::mark);
      once(file_slots_[rank], [&] { out_.text(data_file_name(rank)); });
      out_.integer(record.offset).integer(record.length);
      if (plan.zstd_level) {
        once(transforms_slot_,
             [&] { out_.op(Op::empty_list).text("stream.zstd/1").op(Op::append); });
      }
      out_.op(Op::tuple).op(Op::reduce);
    }
    out_.op(Op::setitems);
    pass_on();
  }

  /// Megatron looks a tensor's true shape up under its key, so those keys follow any renaming.
  void rename_keys_of(Value mapping) {
    pickle::Values* items = pickle::mapping_items(mapping);
    if (items == nullptr) return;
    std::unordered_map<std::string_view, std::string_view> new_keys;
    for (const IndexedEntry& entry : entries_) {
      new_keys.emplace(entry.source->stored_key(), entry.source->key);
    }
    for (size_t i = 0; i < items->size(); i += 2) {
      Value& key = (*items)[i];
      if (!key.is(Kind::text)) continue;
      const auto found = new_keys.find(key.text());
      if (found != new_keys.end()) key = document_.text(found->second);
    }
  }

  /// The attributes are set after the call, since older versions of Metadata take no such
  /// arguments.
  void write_attributes() {
    out_.op(Op::empty_dict)
        .op(Op::mark)
        .text("storage_meta")
        .op(Op::none)
        .text("version")
        .text(kVersion);
    for (size_t i = 0; i < attributes_.size(); i += 2) {
      if (attributes_[i].text() == "mcore_data") rename_keys_of(attributes_[i + 1]);
      out_.value(attributes_[i], budget_).value(attributes_[i + 1], budget_);
    }
    out_.op(Op::setitems).op(Op::build);
  }

  std::span<const IndexedEntry> entries_;
  const CopyPlan::Append& append_;
  bool from_dcp_;
  WorkBudget budget_;
  pickle::Document document_;
  pickle::Values attributes_;
  std::map<std::string_view, Value> entry_attributes_;
  pickle::Encoder out_;
  std::vector<uint32_t> key_slots_;
  PickledClass size_class_{"Size", "torch"};
  PickledClass properties_class_{"TensorProperties"};
  PickledClass tensor_class_{"TensorStorageMetadata"};
  PickledClass chunk_class_{"ChunkStorageMetadata"};
  PickledClass bytes_class_{"BytesStorageMetadata"};
  PickledClass index_class_{"MetadataIndex"};
  PickledClass storage_class_{"_StorageInfo", "torch.distributed.checkpoint.filesystem"};
  std::unordered_map<int, std::optional<uint32_t>> file_slots_;
  std::optional<uint32_t> transforms_slot_;
};

/// Objects, and tensors whose records hold more than shardkit can rebuild, are copied byte for
/// byte.
bool is_copied_whole(const WriteJob& job, const Entry& entry) {
  return !entry.is_tensor || keeps_records(job, entry) ||
         (is_quantized(entry.dtype) && !entry.traits().quantization);
}

/// The plan kept this entry's chunks, so `box` is one of them. An empty one may lack a record, and
/// then gets another's, of which a loader reads nothing.
ChunkRef chunk_to_copy(const Entry& entry, const BoxIndex& index, BoxView box) {
  const auto has_record = [&](uint32_t chunk) { return entry.chunks()[chunk].record != kNone; };
  std::vector<uint32_t> candidates = index.find(box);
  if (box.empty()) {
    // The search cannot be relied on to find an empty box.
    candidates.resize(entry.chunks().size());
    std::iota(candidates.begin(), candidates.end(), 0);
  }
  std::erase_if(candidates, std::not_fn(has_record));
  for (const uint32_t chunk : candidates) {
    if (same_box(entry.boxes()[chunk], box)) return {&entry, chunk};
  }
  if (!box.empty() || candidates.empty()) {
    throw_cannot_run("{} has no record to copy", quote(entry.key));
  }
  return {&entry, candidates[0]};
}

void add_whole_records(CopyPlan& plan, RecordReader& reader, const Entry& entry,
                       const Entry& planned) {
  const StateDict& state_dict = reader.source().state_dict();
  CopyItem& item = plan.add_item(entry, entry.dtype);
  std::optional<BoxIndex> index;
  if (entry.is_tensor) index.emplace(entry.boxes());
  for (size_t i = 0; i < planned.chunks().size(); ++i) {
    const ChunkRef chunk =
        index ? chunk_to_copy(entry, *index, planned.boxes()[i]) : ChunkRef{&entry, 0};
    const Record& record = state_dict.record(chunk.chunk().record);
    const int64_t length = record.codec == Codec::none ? record.stored.length
                                                       : read_whole_record(reader, chunk)->size();
    reader.drop_scratch();
    item.excerpts.push_back({.chunk = chunk.copy});
    plan.append_slot(planned.chunks()[i].rank, length);
  }
}

void add_boxes(CopyPlan& plan, const Entry& entry, DType dtype, const Entry& planned) {
  CopyItem& item = plan.add_item(entry, dtype);
  item.boxes = planned.boxes();
  Frame frame;
  for (size_t i = 0; i < planned.chunks().size(); ++i) {
    const Dims sizes = planned.boxes()[i].sizes();
    if (i == 0 || !same_dims(sizes, planned.boxes()[i - 1].sizes())) {
      frame = torch_save::frame_tensor(dtype, sizes, entry.traits().quantization, /*crc=*/0);
    }
    plan.append_slot(planned.chunks()[i].rank, volume(sizes) * element_bytes(dtype),
                     frame.head.size(), frame.tail.size());
  }
}

void account_for_old_save(const WriteJob& job, const IndexExtras& extras) {
  if (extras.attribute_names.contains("all_local_plans")) {
    job.key_actions.leave_out("the index's cached save plans describe the old files",
                              {"all_local_plans"});
  }
}

}  // namespace

int64_t record_bytes(DType dtype, Dims sizes) {
  const Frame frame = torch_save::frame_tensor(dtype, sizes, std::nullopt, /*crc=*/0);
  return std::ssize(frame.head) + volume(sizes) * element_bytes(dtype) + std::ssize(frame.tail);
}

CopyPlan plan_folder(const WriteJob& job) {
  const SavePlan& target = job.save_plan;
  const StateDict& state_dict = job.state_dict();
  CopyPlan plan{.zstd_level = job.options.zstd_level};
  for (int rank = 0; rank < target.world_size; ++rank) plan.add_file(data_file_name(rank));
  const uint32_t index_file = plan.add_file(kIndexName);
  plan.index_file = index_file;

  RecordReader reader(job.source);
  std::vector<IndexedEntry> indexed;
  reserve_huge(indexed, state_dict.entries().size());
  reserve_huge(plan.items, state_dict.entries().size());
  size_t slot_count = 0;
  for (const Entry& planned : target.entries) slot_count += planned.chunks().size();
  reserve_huge(plan.slots, slot_count);
  for (size_t i = 0; i < state_dict.entries().size(); ++i) {
    const Entry& entry = state_dict.entries()[i];
    indexed.push_back({.source = &entry,
                       .boxes = target.entries[i].boxes(),
                       .dtype = job.dtype(entry),
                       .first_slot = plan.slots.size()});
    if (is_copied_whole(job, entry)) {
      add_whole_records(plan, reader, entry, target.entries[i]);
    } else {
      add_boxes(plan, entry, job.dtype(entry), target.entries[i]);
    }
  }

  const auto* extras = dynamic_cast<const IndexExtras*>(state_dict.origin().extras.get());
  if (extras != nullptr) account_for_old_save(job, *extras);
  plan.frame = [](const CopyItem& item, size_t index, uint32_t crc) {
    return torch_save::frame_tensor(item.dtype, item.boxes[index].sizes(),
                                    item.entry->traits().quantization, crc);
  };
  plan.make_index = [extras, indexed = std::move(indexed)](const CopyPlan& finished,
                                                           const CopyResult& result,
                                                           const CopyPlan::Append& append) {
    IndexEncoder(indexed, extras, append).encode(finished, result);
  };
  return plan;
}

}  // namespace shardkit::dcp
