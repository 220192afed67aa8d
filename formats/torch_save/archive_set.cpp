#include "formats/torch_save/archive_set.hpp"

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
    std::map<uint32_t, JoinedMember> joined;  ///< By member.
  };
  struct Place {
    uint32_t file = 0;
    uint32_t member = kNone;  ///< None for an excerpt, whose CRC is known beforehand.
  };

  [[nodiscard]] Frame frame(size_t slot, uint32_t crc) const {
    const File& file = files.at(places[slot].file);
    if (file.joined.contains(places[slot].member)) return {};
    return {.head = file.zip.header(places[slot].member, crc)};
  }

  void finish(const CopyResult& result, Writable& output) {
    for (size_t slot = 0; slot < places.size(); ++slot) {
      const Place& place = places[slot];
      if (place.member == kNone) continue;
      File& file = files.at(place.file);
      if (const auto joined = file.joined.find(place.member); joined != file.joined.end()) {
        joined->second.add_term(result.stored[slot], result.crcs[slot]);
      } else {
        file.zip.set_crc(place.member, result.crcs[slot]);
      }
    }
    for (auto& [number, file] : files) {
      for (const auto& [member, joined] : file.joined) {
        file.zip.set_crc(member, joined.crc);
        output.write_bytes(number, joined.header_offset, file.zip.header(member, joined.crc));
      }
      output.write_bytes(number, file.directory_offset, file.zip.directory());
    }
  }

  std::map<uint32_t, File> files;
  std::vector<Place> places;  ///< By slot.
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
  like.shape = box.copy().sizes;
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

void ArchiveSet::place(uint32_t file, uint32_t member, const Storage& storage) {
  std::string header = layouts_->files[file].zip.header(member, storage.crc);
  if (storage.content) {
    plan_.append(file, std::move(header));
    plan_.append(file, storage.content, storage.provenance);
  } else if (storage.box) {
    // A box's CRC is known only after the copy, so its header is written then, as its frame.
    EntryCopies& copies = copies_of(*storage.entry, storage.dtype);
    copies.item.boxes.push_back(*storage.box);
    copies.slots.push_back(plan_.place_slot(file, storage.size, header.size()));
    copies.members.push_back(member);
  } else if (storage.entry != nullptr) {
    plan_.append(file, std::move(header));
    EntryCopies& copies = copies_of(*storage.entry, storage.entry->dtype);
    copies.item.excerpts.push_back(storage.excerpt);
    copies.slots.push_back(plan_.place_slot(file, storage.size));
    copies.members.push_back(kNone);
  } else {
    int64_t& end = plan_.files[file].size;
    layouts_->files[file].joined[member] = {.header_offset = end,
                                            .data_end = end + std::ssize(header) + storage.size};
    end += std::ssize(header);
    place_stretches(file, member, storage);
  }
}

void ArchiveSet::place_stretches(uint32_t file, uint32_t member, const Storage& storage) {
  const int64_t width = element_bytes(storage.dtype);
  for (const Stretch& stretch : storage.stretches) {
    if (stretch.length == 0) continue;
    if (stretch.entry == nullptr) {
      const ByteRange zeros{plan_.files[file].size, stretch.length * width};
      layouts_->files[file].joined[member].add_term(zeros, crc_of_zeros(zeros.length));
      plan_.append(file, std::make_shared<Zeros>(zeros.length));
      continue;
    }
    EntryCopies& copies = copies_of(*stretch.entry, storage.dtype);
    for (const Box& box :
         boxes_of_flat_range(stretch.entry->shape, stretch.begin, stretch.begin + stretch.length)) {
      copies.item.boxes.push_back(box);
      copies.slots.push_back(plan_.place_slot(file, volume(box.sizes) * width));
      copies.members.push_back(member);
    }
  }
}

void ArchiveSet::end_file(std::string name, pickle::Value root) {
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
  layout.directory_offset = plan_.files[file].size;
  plan_.files[file].size += std::ssize(layout.zip.directory());
  storages_.clear();
}

void ArchiveSet::finish() {
  layouts_->places.resize(plan_.slots.size());
  for (auto& [entry, copies] : copies_) {
    copies.item.first_slot = plan_.slots.size();
    plan_.items.push_back(std::move(copies.item));
    for (size_t i = 0; i < copies.slots.size(); ++i) {
      plan_.slots.push_back(copies.slots[i]);
      layouts_->places.push_back({copies.slots[i].file, copies.members[i]});
    }
  }
  copies_.clear();

  plan_.frame = [layouts = layouts_](const CopyItem& item, size_t index, uint32_t crc) {
    return layouts->frame(item.first_slot + index, crc);
  };
  plan_.finish = [layouts = layouts_](const CopyResult& result, Writable& files) {
    layouts->finish(result, files);
  };
}

}  // namespace shardkit::torch_save
