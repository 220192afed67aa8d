#include "formats/torch_save/dict_attributes.hpp"

#include <unordered_map>
#include <unordered_set>

#include "formats/pickle/access.hpp"

namespace shardkit::torch_save {
namespace {

using pickle::Kind;
using pickle::Value;

/// unshare_containers() may have copied a dict or list, so those need not be the same node.
bool repeats_item(Value attribute, Value item) {
  if (attribute.kind() != item.kind()) return false;
  return !item.has_node() || &attribute.node() == &item.node() || item.is(Kind::list) ||
         items_of(item) != nullptr;
}

/// Whether `root` reaches a storage by nodes that are not in `seen`, to which it adds them.
bool reaches_new_storage(Value root, std::unordered_set<const pickle::Node*>& seen) {
  bool found = false;
  std::vector<Value> pending{root};
  while (!pending.empty()) {
    const Value value = pending.back();
    pending.pop_back();
    if (!value.has_node() || !seen.insert(&value.node()).second) continue;
    found = found || value.is(Kind::persistent);
    pending.insert(pending.end(), value.items().begin(), value.items().end());
  }
  return found;
}

}  // namespace

pickle::Values* attribute_items(Value dict) {
  Value state = dict.part(pickle::ObjectPart::state);
  // A class with slots has a pair of dicts.
  if (state.is(Kind::tuple) && !state.items().empty()) state = state.items()[0];
  return state.is(Kind::dict) && &state.items() != items_of(dict) ? &state.items() : nullptr;
}

pickle::Values own_attributes(Value dict) {
  const pickle::Values* attributes = attribute_items(dict);
  if (attributes == nullptr) return {};
  const pickle::Values* items = items_of(dict);
  const bool has_only_versions = attributes->size() == 2 && module_versions_of(dict) != nullptr;
  if (items == nullptr || has_only_versions) return *attributes;
  std::unordered_map<std::string_view, Value> by_name;
  for (size_t i = 0; i < items->size(); i += 2) {
    if ((*items)[i].is(Kind::text)) by_name.emplace((*items)[i].text(), (*items)[i + 1]);
  }
  pickle::Values own;
  for (size_t i = 0; i < attributes->size(); i += 2) {
    const Value name = (*attributes)[i];
    const Value value = (*attributes)[i + 1];
    const auto item = name.is(Kind::text) ? by_name.find(name.text()) : by_name.end();
    // A UserDict keeps its items in an attribute.
    const bool holds_items = pickle::mapping_items(value) == items;
    if (item != by_name.end() && !holds_items && repeats_item(value, item->second)) continue;
    own.insert(own.end(), {name, value});
  }
  return own;
}

pickle::Values* module_versions_of(Value dict) {
  if (attribute_items(dict) == nullptr) return nullptr;
  const Value* versions = pickle::find_attribute(dict, kModuleVersions);
  return versions != nullptr ? pickle::mapping_items(*versions) : nullptr;
}

std::string name_of_attributes(const NestingPath& path) {
  return path.empty() ? "__dict__" : join_path(path) + ".__dict__";
}

std::vector<std::pair<std::string, Value>> find_keyless_attributes(
    Archive& archive, std::span<const DictOfClass> dicts, std::span<const Leaf> leaves) {
  std::vector<std::pair<std::string, Value>> found;
  std::unordered_set<const pickle::Node*> seen;
  for (const DictOfClass& dict : dicts) {
    const pickle::Values* attributes = attribute_items(dict.value);
    if (attributes == nullptr) continue;
    archive.budget().spend(attributes->size());
    if (attributes->size() == 2 && module_versions_of(dict.value) != nullptr) continue;
    if (seen.empty()) {
      for (const DictOfClass& other : dicts) seen.insert(&other.value.node());
      for (const Leaf& leaf : leaves) {
        if (leaf.value.has_node()) seen.insert(&leaf.value.node());
      }
    }
    pickle::Values keyless;
    for (size_t i = 0; i < attributes->size(); i += 2) {
      if (!reaches_new_storage((*attributes)[i + 1], seen)) continue;
      keyless.insert(keyless.end(), {(*attributes)[i], (*attributes)[i + 1]});
    }
    if (keyless.empty()) continue;
    found.emplace_back(name_of_attributes(dict.path),
                       archive.document().make(Kind::dict, std::move(keyless)));
  }
  return found;
}

}  // namespace shardkit::torch_save
