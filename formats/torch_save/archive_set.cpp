#include "formats/torch_save/archive_set.hpp"

#include <map>

#include "formats/pickle/access.hpp"
#include "formats/pickle/encode.hpp"
#include "formats/torch_save/zip_writer.hpp"
#include "lib/support/crc.hpp"

namespace shardkit::torch_save {

/// What the plan's callbacks need after the set is gone.
struct ArchiveSet::Layouts {
  struct File {
    zip::Layout zip;
    int64_t directory_offset = 0;
  };
  struct Framed {
    uint32_t file = 0;
    size_t member = 0;
  };

  std::map<uint32_t, File> files;
  std::map<size_t, Framed> by_slot;
};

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

pickle::Value ArchiveSet::literal_tensor(pickle::Document& document, PlainTensor like,
                                         std::string elements) {
  Storage storage{.size = std::ssize(elements), .crc = crc_of(elements)};
  storage.content = std::make_shared<MemoryBytes>(std::move(elements));
  return add(document, std::move(like), std::move(storage));
}

void ArchiveSet::adopt(Archive& archive,
                       const std::function<Storage(const Checksummed&)>& describe) {
  constexpr size_t kKeyInStorageId = 2;
  std::map<std::string_view, pickle::Value> new_keys;
  pickle::for_each_persistent(archive.root(), archive.budget(), [&](pickle::Value id) {
    const StorageRef storage = parse_storage(id);
    const auto [found, is_new] = new_keys.try_emplace(storage.key);
    pickle::Value& new_key = found->second;
    if (is_new) {
      new_key = archive.document().text(next_key());
      const Checksummed data = archive.storage(storage);
      Storage& added = storages_.emplace_back(describe(data));
      added.size = data.bytes.length;
      added.crc = data.crc;
    }
    id.items()[kKeyInStorageId] = new_key;
  });
}

void ArchiveSet::adopt_record(Archive& archive, ChunkRef chunk) {
  adopt(archive, [&](const Checksummed& data) {
    return Storage{.entry = chunk.entry, .excerpt = {chunk.copy, data.bytes.offset}};
  });
}

void ArchiveSet::adopt_file(Archive& archive) {
  adopt(archive, [&](const Checksummed& data) {
    auto part = std::make_shared<Splice>();
    part->append(archive.content(), data.bytes);
    return Storage{.content = std::move(part)};
  });
}

void ArchiveSet::end_file(std::string name, pickle::Value root) {
  if (!layouts_) layouts_ = std::make_shared<Layouts>();
  const uint32_t file = plan_.add_file(std::move(name));
  Layouts::File& layout = layouts_->files[file];
  // This budget can be generous, since each part of `root` was decoded within one of its own.
  WorkBudget budget(limits::kIndexBytes / 64, "the pickle");
  plan_.append(file, layout.zip.add_preamble(pickle::encode(root, budget)));
  for (size_t i = first_of_file_; i < storages_.size(); ++i) {
    Storage& storage = storages_[i];
    storage.member =
        layout.zip.add(fmt::format("data/{}", i - first_of_file_), storage.size, storage.crc);
    std::string header = layout.zip.header(storage.member, storage.crc);
    // A box's CRC is known only after the copy, so its header is written then, as its frame.
    const size_t head_bytes = storage.box ? header.size() : 0;
    if (!storage.box) plan_.append(file, std::move(header));
    if (storage.content) {
      plan_.append(file, storage.content);
    } else {
      storage.slot = plan_.place_slot(file, storage.size, head_bytes);
    }
  }
  layout.directory_offset = plan_.files[file].size;
  plan_.files[file].size += std::ssize(layout.zip.directory());
  first_of_file_ = storages_.size();
}

void ArchiveSet::add_items(const std::vector<const Storage*>& storages) {
  const Storage& first = *storages[0];
  CopyItem& item = plan_.add_item(*first.entry, first.box ? first.dtype : first.entry->dtype);
  for (const Storage* storage : storages) {
    if (storage->box) {
      item.boxes.push_back(*storage->box);
      layouts_->by_slot[plan_.slots.size()] = {storage->slot.file, storage->member};
    } else {
      item.excerpts.push_back(storage->excerpt);
    }
    plan_.slots.push_back(storage->slot);
  }
}

void ArchiveSet::finish() {
  // Entries lie in one array, so their addresses give the checkpoint's order.
  std::map<const Entry*, std::vector<const Storage*>> by_entry;
  for (const Storage& storage : storages_) {
    if (storage.entry != nullptr) by_entry[storage.entry].push_back(&storage);
  }
  for (const auto& [entry, storages] : by_entry) add_items(storages);

  plan_.frame = [layouts = layouts_](const CopyItem& item, size_t index, uint32_t crc) {
    const Layouts::Framed& framed = layouts->by_slot.at(item.first_slot + index);
    return Frame{.head = layouts->files.at(framed.file).zip.header(framed.member, crc)};
  };
  plan_.finish = [layouts = layouts_](const CopyResult& result, Writable& files) {
    for (const auto& [slot, framed] : layouts->by_slot) {
      layouts->files.at(framed.file).zip.set_crc(framed.member, result.crcs[slot]);
    }
    for (const auto& [file, layout] : layouts->files) {
      files.write_bytes(file, layout.directory_offset, layout.zip.directory());
    }
  };
}

}  // namespace shardkit::torch_save
