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

/// A record of the archive's value as it is now. Its storages are those of `record`, unless
/// `blanked` has another under the same key.
std::shared_ptr<const Readable> pack_again(
    Archive& archive, const std::shared_ptr<const Readable>& record,
    const std::map<std::string_view, std::shared_ptr<const Readable>>& blanked) {
  const auto packed = std::make_shared<Splice>();
  zip::Layout zip;
  packed->append(zip.add_preamble(pickle::encode(archive.root(), archive.budget())));
  for (const auto& [key, storage] : storages_of(archive)) {
    Checksummed data = archive.storage(storage);
    std::shared_ptr<const Readable> content = record;
    if (const auto found = blanked.find(key); found != blanked.end()) {
      content = found->second;
      data = {{0, data.bytes.length}, crc_of_blanked(*content, *record, data)};
    }
    packed->append(
        zip.header(zip.add(storage.member_name(), data.bytes.length, data.crc), data.crc));
    packed->append(content, data.bytes);
  }
  packed->append(zip.directory());
  return packed;
}

}  // namespace

std::vector<Value> parameter_lists(Value value) {
  if (const Value* groups = pickle::find_item(value, "param_groups")) value = *groups;
  if (!value.is_sequence()) return {};
  if (value.items().empty() || pickle::mapping_items(value.items()[0]) == nullptr) return {value};
  std::vector<Value> lists;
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
  std::map<std::string_view, std::shared_ptr<const Readable>> blanked;
  for (const auto& [key, storage] : storages_of(archive)) {
    if (auto bytes = viewed.blanked(storage, record, archive.storage(storage).bytes)) {
      blanked.emplace(key, std::move(bytes));
    }
  }
  return blanked.empty() ? nullptr : pack_again(archive, record, blanked);
}

}  // namespace shardkit::torch_save
