#include "formats/dcp/index_writer.hpp"

#include <algorithm>
#include <map>

#include "formats/dcp/frameworks.hpp"
#include "formats/pickle/access.hpp"
#include "formats/pickle/decode.hpp"
#include "formats/pickle/encode.hpp"

namespace shardkit::dcp {
namespace {

using pickle::Kind;
using pickle::Op;
using pickle::Value;

constexpr std::string_view kMetadataModule = "torch.distributed.checkpoint.metadata";

/// A class that the pickle names once, and fetches after that.
struct PickledClass {
  std::string_view name;
  std::string_view module = kMetadataModule;
  std::optional<uint32_t> slot = {};
};

class IndexEncoder {
 public:
  IndexEncoder(std::span<const IndexedEntry> entries, const IndexExtras* extras)
      : entries_(entries),
        from_dcp_(extras != nullptr),
        budget_(from_dcp_ ? std::ssize(extras->attributes) : 0, "the index") {
    if (!from_dcp_) return;
    const Value carried = pickle::decode(extras->attributes, document_).root;
    // IndexExtras::attributes is a pair: those of the Metadata, and those of its entries by key.
    attributes_ = carried.items()[0].items();
    const std::vector<Value>& by_key = carried.items()[1].items();
    for (size_t i = 0; i < by_key.size(); i += 2) {
      entry_attributes_.emplace(by_key[i].text(), by_key[i + 1]);
    }
  }

  std::string encode(const CopyPlan& plan, const CopyResult& result) {
    out_.reserve(likely_bytes());
    out_.protocol().global(kMetadataModule, "Metadata").op(Op::empty_dict);
    for (const IndexedEntry& entry : entries_) write_entry(entry);
    write_paths();
    out_.op(Op::empty_dict);
    for (size_t i = 0; i < entries_.size(); ++i) write_storage(i, plan, result);
    out_.op(Op::tuple3).op(Op::reduce);
    write_attributes();
    return out_.op(Op::stop).take();
  }

 private:
  /// The estimate is high on purpose. Pages that stay unused cost nothing, while growing would hold
  /// the text twice.
  [[nodiscard]] size_t likely_bytes() const {
    constexpr size_t kEntryBytes = 128;
    constexpr size_t kChunkBytes = 96;
    constexpr size_t kChunkDimBytes = 16;
    size_t bytes = 0;
    for (const IndexedEntry& entry : entries_) {
      bytes += kEntryBytes + 3 * entry.source->key.size() +
               entry.boxes.size() * (kChunkBytes + kChunkDimBytes * entry.boxes.ndim());
    }
    return bytes;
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
  }

  /// Megatron looks a tensor's true shape up under its key, so those keys follow any renaming.
  void rename_keys_of(Value mapping) {
    std::vector<Value>* items = pickle::mapping_items(mapping);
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

  /// These are set after the call, since older versions of Metadata do not take them.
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
  bool from_dcp_;
  WorkBudget budget_;
  pickle::Document document_;
  std::vector<Value> attributes_;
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

}  // namespace

std::string data_file_name(int rank) { return fmt::format("__{}_0.distcp", rank); }

std::string encode_index(std::span<const IndexedEntry> entries, const CopyPlan& plan,
                         const CopyResult& result, const IndexExtras* extras) {
  return IndexEncoder(entries, extras).encode(plan, result);
}

}  // namespace shardkit::dcp
