#include "formats/torch_save/record_edits.hpp"

#include <set>

#include "formats/pickle/access.hpp"
#include "formats/pickle/encode.hpp"
#include "formats/torch_save/archive.hpp"
#include "formats/torch_save/viewed_bytes.hpp"
#include "formats/torch_save/zip_writer.hpp"

namespace shardkit::torch_save {
namespace {

using pickle::Kind;
using pickle::Value;

std::map<std::string_view, StorageRef> storages_of(Archive& archive) {
  std::map<std::string_view, StorageRef> storages;
  pickle::for_each_persistent(archive.root(), archive.budget(), [&](Value id) {
    const StorageRef storage = parse_storage(id);
    storages.emplace(storage.key, storage);
  });
  return storages;
}

}  // namespace

std::shared_ptr<const Readable> pack_again(Archive& archive,
                                           const std::shared_ptr<const Readable>& record,
                                           const OtherStorages& others) {
  const auto packed = std::make_shared<Splice>();
  zip::Layout zip;
  packed->append(zip.add_preamble(pickle::encode(archive.root(), archive.budget())));
  for (const auto& [key, storage] : storages_of(archive)) {
    const auto other = others.find(key);
    const auto [content, data] =
        other != others.end() ? other->second : StorageBytes{record, archive.storage(storage)};
    packed->append(
        zip.header(zip.add(storage.member_name(), data.bytes.length, data.crc), data.crc));
    packed->append(content, data.bytes);
  }
  packed->append(zip.directory());
  return packed;
}

void rename_storages(Archive& archive, const std::string& prefix, OtherStorages& renamed) {
  pickle::for_each_persistent(archive.root(), archive.budget(), [&](Value id) {
    const StorageRef storage = parse_storage(id);
    const Value key = archive.document().text(prefix + std::string(storage.key));
    renamed.emplace(key.text(), StorageBytes{archive.content(), archive.storage(storage)});
    set_storage_key(id, key);
  });
}

pickle::Values parameter_lists(Value value) {
  if (const Value* groups = pickle::find_item(value, "param_groups")) value = *groups;
  if (!value.is_sequence()) return {};
  if (value.items().empty() || pickle::mapping_items(value.items()[0]) == nullptr) return {value};
  pickle::Values lists;
  std::set<const pickle::Node*> seen;
  for (const Value& group : value.items()) {
    for (const char* name : {"params", "param_names"}) {
      const Value* list = pickle::find_item(group, name);
      if (list != nullptr && list->is_sequence() && seen.insert(&list->node()).second) {
        lists.push_back(*list);
      }
    }
  }
  return lists;
}

std::vector<std::string> list_parameter_names(const Readable& record) {
  Archive archive(record);
  std::vector<std::string> names;
  for (const Value& list : parameter_lists(archive.root())) {
    for (const Value& item : list.items()) {
      if (!item.is(Kind::text)) continue;
      archive.budget().spend(item.text().size());
      names.emplace_back(item.text());
    }
  }
  return names;
}

std::shared_ptr<const Readable> rename_parameters(
    const std::shared_ptr<const Readable>& record,
    const std::map<std::string, std::string, std::less<>>& new_names) {
  Archive archive(*record);
  bool is_changed = false;
  for (const Value& list : parameter_lists(archive.root())) {
    for (Value& item : list.items()) {
      const auto found = item.is(Kind::text) ? new_names.find(item.text()) : new_names.end();
      if (found == new_names.end()) continue;
      item = archive.document().text(found->second);
      is_changed = true;
    }
  }
  return is_changed ? pack_again(archive, record, {}) : nullptr;
}

std::shared_ptr<const Readable> blank_unviewed_bytes(
    const std::shared_ptr<const Readable>& record) {
  Archive archive(*record);
  const ViewedBytes viewed(archive.root(), archive.budget());
  OtherStorages blanked;
  for (const auto& [key, storage] : storages_of(archive)) {
    const Checksummed data = archive.storage(storage);
    if (const auto bytes = viewed.blanked(storage, record, data.bytes)) {
      const uint32_t crc = crc_of_blanked(*bytes, *record, data);
      blanked.emplace(key, StorageBytes{bytes, {{0, data.bytes.length}, crc}});
    }
  }
  return blanked.empty() ? nullptr : pack_again(archive, record, blanked);
}

}  // namespace shardkit::torch_save
