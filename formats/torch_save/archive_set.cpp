#include "formats/torch_save/archive_set.hpp"

#include <algorithm>

#include "formats/pickle/access.hpp"
#include "formats/pickle/encode.hpp"
#include "formats/torch_save/viewed_bytes.hpp"
#include "formats/torch_save/zip_writer.hpp"
#include "lib/base/crc.hpp"

namespace shardkit::torch_save {

namespace {

/// The CRC of `count` zero bytes, by doubling.
uint32_t crc_of_zeros(int64_t count) {
  if (count == 0) return 0;
  const uint32_t half = crc_of_zeros(count / 2);
  const uint32_t even = join_crcs(half, half, count / 2);
  return count % 2 == 0 ? even : crc_of(std::string_view("\0", 1), even);
}

std::shared_ptr<const Readable> slice_of(const Archive& archive, ByteRange bytes) {
  auto slice = std::make_shared<Splice>();
  slice->append(archive.content(), bytes);
  return slice;
}

}  // namespace

/// What the plan's callbacks need after the set is gone.
struct ArchiveSet::Layouts {
  /// A member that holds many stretches. Its CRC is the sum of a term for each.
  struct JoinedMember {
    uint32_t file = 0;
    uint32_t member = 0;
    int64_t header_offset = 0;
    int64_t data_end = 0;
    uint32_t crc = 0;

    void add_term(ByteRange range, uint32_t crc_of_range) {
      crc ^= join_crcs(crc_of_range, 0, data_end - range.offset - range.length);
    }
  };
  struct File {
    zip::Layout zip;
    int64_t directory_offset = 0;
  };

  [[nodiscard]] Frame frame(size_t slot, uint32_t crc) const {
    if (places[slot].joined != kNone) return {};
    return {.head = files.at(slot_files[slot]).zip.header(places[slot].member, crc)};
  }

  void finish(const CopyResult& result, Writable& output) {
    for (size_t slot = 0; slot < places.size(); ++slot) {
      const Place& place = places[slot];
      if (place.joined != kNone) {
        joined[place.joined].add_term(result.stored[slot], result.crcs[slot]);
      } else if (place.member != kNone) {
        files.at(slot_files[slot]).zip.set_crc(place.member, result.crcs[slot]);
      }
    }
    auto next = joined.begin();
    for (auto& [number, file] : files) {
      for (; next != joined.end() && next->file == number; ++next) {
        file.zip.set_crc(next->member, next->crc);
        output.write_bytes(number, next->header_offset, file.zip.header(next->member, next->crc));
      }
      output.write_bytes(number, file.directory_offset, file.zip.directory());
    }
  }

  std::map<uint32_t, File> files;    ///< Those whose directories wait for CRCs.
  std::vector<JoinedMember> joined;  ///< In the order of their files.
  // By slot.
  std::vector<Place> places;
  std::vector<uint32_t> slot_files;
};

ArchiveSet::ArchiveSet(CopyPlan& plan) : plan_(plan), layouts_(std::make_shared<Layouts>()) {}

pickle::Value ArchiveSet::add(pickle::Document& document, PlainTensor tensor, Storage storage) {
  const std::string key = next_key();
  tensor.storage.key = key;
  if (tensor.storage.location.empty()) tensor.storage.location = "cpu";
  storages_.push_back(std::move(storage));
  return {pickle::Kind::opcodes, document.keep(tensor_opcodes(tensor))};
}

pickle::Value ArchiveSet::tensor(pickle::Document& document, const Entry& entry, BoxView box,
                                 PlainTensor like) {
  like.shape.assign(box.sizes().begin(), box.sizes().end());
  Storage storage{.size = volume(like.shape) * element_bytes(like.dtype),
                  .entry = &entry,
                  .box = box.copy(),
                  .dtype = like.dtype};
  return add(document, std::move(like), std::move(storage));
}

pickle::Value ArchiveSet::flat_tensor(pickle::Document& document, std::vector<Stretch> stretches,
                                      PlainTensor like) {
  like.shape = {0};
  for (const Stretch& stretch : stretches) like.shape[0] += stretch.length;
  Storage storage{.size = like.shape[0] * element_bytes(like.dtype),
                  .dtype = like.dtype,
                  .stretches = std::move(stretches)};
  return add(document, std::move(like), std::move(storage));
}

pickle::Value ArchiveSet::literal_tensor(pickle::Document& document, PlainTensor like,
                                         std::string elements) {
  Storage storage{.size = std::ssize(elements), .crc = crc_of(elements)};
  storage.content = std::make_shared<MemoryBytes>(std::move(elements));
  return add(document, std::move(like), std::move(storage));
}

void ArchiveSet::adopt(Archive& archive, pickle::Value root, const Describe& describe) {
  constexpr size_t kKeyInStorageId = 2;
  std::map<std::string_view, pickle::Value> new_keys;
  pickle::for_each_persistent(root, archive.budget(), [&](pickle::Value id) {
    const StorageRef storage = parse_storage(id);
    const auto [found, is_new] = new_keys.try_emplace(storage.key);
    pickle::Value& new_key = found->second;
    if (is_new) {
      new_key = archive.document().text(next_key());
      const Checksummed data = archive.storage(storage);
      storages_.push_back({.size = data.bytes.length, .crc = data.crc});
      describe(storage, data, storages_.back());
    }
    id.items()[kKeyInStorageId] = new_key;
  });
}

void ArchiveSet::adopt_record(Archive& archive, ChunkRef chunk) {
  adopt(archive, archive.root(), [&](const StorageRef&, const Checksummed& data, Storage& storage) {
    storage.entry = chunk.entry;
    storage.excerpt = {chunk.copy, data.bytes.offset};
  });
}

void ArchiveSet::adopt_file(Archive& archive) {
  adopt(archive, archive.root(), [&](const StorageRef&, const Checksummed& data, Storage& storage) {
    storage.content = slice_of(archive, data.bytes);
  });
}

void ArchiveSet::adopt_values(Archive& archive, pickle::Value values, const std::string& name,
                              bool blanks_unviewed) try {
  const ViewedBytes viewed(blanks_unviewed ? values : pickle::Value(), archive.budget());
  adopt(archive, values, [&](const StorageRef& old, const Checksummed& data, Storage& storage) {
    storage.content = viewed.blanked(old, archive.content(), data.bytes);
    if (storage.content) {
      storage.crc = crc_of_blanked(*storage.content, *archive.content(), data);
      return;
    }
    storage.content = slice_of(archive, data.bytes);
    if (data.crc != 0) storage.provenance = std::make_shared<Provenance>(Provenance{name, data});
  });
} catch (const Fault& fault) {
  throw DamagedError(
      {make_finding(fault.code_or(Code::bad_record), {.file = name, .message = fault.what()})});
}

uint32_t ArchiveSet::find_record(const StateDict& source, const std::string& name, int64_t offset) {
  if (records_.empty()) {
    for (uint32_t number = 0; number < source.record_count(); ++number) {
      const Record& record = source.record(number);
      if (!record.bare || record.file == kNone || record.stored.length == 0) continue;
      records_[{source.file(record.file).name, record.stored.offset}] = number;
    }
  }
  const auto found = records_.find({name, offset});
  return found != records_.end() ? found->second : kNone;
}

void ArchiveSet::adopt_file(Archive& archive, const StateDict& source, const std::string& name) {
  adopt(archive, archive.root(), [&](const StorageRef&, const Checksummed& data, Storage& storage) {
    storage.content = slice_of(archive, data.bytes);
    if (data.crc != 0) {
      storage.provenance = std::make_shared<Provenance>(
          Provenance{name, data, find_record(source, name, data.bytes.offset)});
    }
  });
}

ArchiveSet::EntryCopies& ArchiveSet::copies_of(const Entry& entry, DType dtype) {
  const auto [found, is_new] = copies_.try_emplace(&entry);
  if (is_new) {
    found->second.item = {.entry = &entry, .dtype = dtype, .boxes = BoxList(entry.shape.size())};
  }
  return found->second;
}

void ArchiveSet::flush(uint32_t file) {
  if (!literal_.empty()) plan_.append(file, std::exchange(literal_, {}));
}

void ArchiveSet::place(uint32_t file, uint32_t member, const Storage& storage) {
  const zip::Layout& zip = layouts_->files[file].zip;
  const bool knows_crc = storage.content || (storage.entry != nullptr && !storage.box);
  if (knows_crc) literal_ += zip.header(member, storage.crc);
  if (storage.content && storage.size == 0) return;
  flush(file);
  if (storage.content) {
    plan_.append(file, storage.content, storage.provenance);
  } else if (storage.box) {
    // A box's CRC is known only after the copy, so its header is written then, as its frame.
    EntryCopies& copies = copies_of(*storage.entry, storage.dtype);
    copies.item.boxes.push_back(*storage.box);
    copies.slots.push_back(plan_.place_slot(file, storage.size, zip.header_bytes(member)));
    copies.places.push_back({.member = member});
  } else if (storage.entry != nullptr) {
    EntryCopies& copies = copies_of(*storage.entry, storage.entry->dtype);
    copies.item.excerpts.push_back(storage.excerpt);
    copies.slots.push_back(plan_.place_slot(file, storage.size));
    copies.places.emplace_back();
  } else {
    int64_t& end = plan_.files[file].size;
    const int64_t header_offset = std::exchange(end, end + zip.header_bytes(member));
    layouts_->joined.push_back({file, member, header_offset, end + storage.size});
    place_stretches(file, storage);
  }
}

void ArchiveSet::place_stretches(uint32_t file, const Storage& storage) {
  const int64_t width = element_bytes(storage.dtype);
  const Place place{.joined = static_cast<uint32_t>(layouts_->joined.size() - 1)};
  for (const Stretch& stretch : storage.stretches) {
    if (stretch.length == 0) continue;
    if (stretch.entry == nullptr) {
      const ByteRange zeros{plan_.files[file].size, stretch.length * width};
      layouts_->joined.back().add_term(zeros, crc_of_zeros(zeros.length));
      plan_.append(file, std::make_shared<Zeros>(zeros.length));
      continue;
    }
    EntryCopies& copies = copies_of(*stretch.entry, storage.dtype);
    BoxList& boxes = copies.item.boxes;
    add_boxes_of_flat_range(stretch.entry->shape, stretch.begin, stretch.begin + stretch.length,
                            boxes);
    while (copies.slots.size() < boxes.size()) {
      const int64_t count = volume(boxes[copies.slots.size()].sizes());
      copies.slots.push_back(plan_.place_slot(file, count * width));
      copies.places.push_back(place);
    }
  }
}

uint32_t ArchiveSet::end_file(std::string name, pickle::Value root) {
  const uint32_t file = plan_.add_file(std::move(name));
  Layouts::File& layout = layouts_->files[file];
  // This budget can be generous, since each value in `root` was decoded within a budget of its own.
  WorkBudget budget(limits::kIndexBytes / 64, "the pickle");
  plan_.append(file, layout.zip.add_preamble(pickle::encode(root, budget)));
  for (size_t i = 0; i < storages_.size(); ++i) {
    const Storage& storage = storages_[i];
    const size_t member = layout.zip.add(fmt::format("data/{}", i), storage.size, storage.crc);
    place(file, static_cast<uint32_t>(member), storage);
  }
  const auto has_content = [](const Storage& storage) { return storage.content != nullptr; };
  if (std::ranges::all_of(storages_, has_content)) {
    literal_ += layout.zip.directory();
    flush(file);
    layouts_->files.erase(file);
  } else {
    flush(file);
    layout.directory_offset = plan_.files[file].size;
    plan_.files[file].size += std::ssize(layout.zip.directory());
  }
  storages_.clear();
  return file;
}

void ArchiveSet::repeat_file(std::string name, uint32_t earlier) {
  if (layouts_->files.contains(earlier)) throw std::logic_error("a repeated file has slots");
  const uint32_t file = plan_.add_file(std::move(name));
  std::vector<Attachment>& all = plan_.attachments;
  size_t at = std::ranges::lower_bound(all, earlier, {}, &Attachment::file) - all.begin();
  for (; all[at].file == earlier; ++at) {
    plan_.append(file, all[at].content, all[at].provenance);
  }
}

void ArchiveSet::finish() {
  std::vector<EntryCopies*> all;
  size_t slot_count = plan_.slots.size();
  for (auto& [entry, copies] : copies_) {
    all.push_back(&copies);
    slot_count += copies.slots.size();
  }
  // Entries lie in one array, so their addresses give the state dict's order.
  std::ranges::sort(all, {}, [](const EntryCopies* copies) { return copies->item.entry; });
  std::vector<Place>& places = layouts_->places;
  places.resize(plan_.slots.size());
  reserve_huge(places, slot_count);
  reserve_huge(plan_.slots, slot_count);
  for (EntryCopies* one : all) {
    EntryCopies copies = std::move(*one);
    copies.item.first_slot = plan_.slots.size();
    plan_.items.push_back(std::move(copies.item));
    plan_.slots.insert(plan_.slots.end(), copies.slots.begin(), copies.slots.end());
    places.insert(places.end(), copies.places.begin(), copies.places.end());
  }
  copies_.clear();
  layouts_->slot_files.reserve(slot_count);
  for (const Slot& slot : plan_.slots) layouts_->slot_files.push_back(slot.file);

  plan_.frame = [layouts = layouts_](const CopyItem& item, size_t index, uint32_t crc) {
    return layouts->frame(item.first_slot + index, crc);
  };
  plan_.finish = [layouts = layouts_](const CopyResult& result, Writable& files) {
    layouts->finish(result, files);
  };
}

}  // namespace shardkit::torch_save
