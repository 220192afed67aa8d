#include "formats/torch_save/module_versions.hpp"

#include <algorithm>

#include "formats/pickle/access.hpp"
#include "formats/torch_save/dict_attributes.hpp"

namespace shardkit::torch_save {
namespace {

/// All but the last name. The outermost module has the empty name.
std::string_view enclosing_module(std::string_view name) {
  const size_t dot = name.rfind('.');
  return name.substr(0, dot == std::string_view::npos ? 0 : dot);
}

std::string_view name_within(std::string_view name, std::string_view module) {
  return name.substr(module.empty() ? 0 : module.size() + 1);
}

/// Learns from the keys of one state dict what the key flags did to its modules.
class ModuleMoves {
 public:
  /// Notes a key of the state dict, with its new name there, or with nothing if it is gone.
  void add(std::string_view key, std::optional<std::string_view> new_key);

  /// The keys and values of `_metadata` under the modules' new names, without the modules that are
  /// gone.
  [[nodiscard]] pickle::Values follow(const pickle::Values& versions,
                                      pickle::Document& document) const;

 private:
  struct Module {
    bool has_keys_left = false;
    std::optional<std::string> new_name;
  };

  /// Returns nothing for a module that is gone.
  [[nodiscard]] std::optional<std::string> new_name_of(std::string_view name) const;

  std::map<std::string, Module, std::less<>> modules_;  ///< Those that had keys.
};

void ModuleMoves::add(std::string_view key, std::optional<std::string_view> new_key) {
  const std::string_view owner = enclosing_module(key);
  for (std::string_view name = owner;; name = enclosing_module(name)) {
    Module& module = modules_[std::string(name)];
    const std::string_view rest = name_within(key, name);
    if (new_key) {
      module.has_keys_left = true;
      // A module's own keys tell best where it went.
      if (name == owner) {
        module.new_name = enclosing_module(*new_key);
      } else if (!module.new_name && *new_key == rest) {
        module.new_name = "";
      } else if (!module.new_name && new_key->ends_with("." + std::string(rest))) {
        module.new_name = new_key->substr(0, new_key->size() - rest.size() - 1);
      }
    }
    if (name.empty()) return;
  }
}

/// A module whose keys tell nothing, such as an activation, moves with the one that it lies in.
std::optional<std::string> ModuleMoves::new_name_of(std::string_view name) const {
  for (std::string_view outer = name;; outer = enclosing_module(outer)) {
    if (const auto found = modules_.find(outer); found != modules_.end()) {
      if (!found->second.has_keys_left) return std::nullopt;
      if (const std::optional<std::string>& moved = found->second.new_name) {
        if (outer == name) return moved;
        return (moved->empty() ? "" : *moved + ".").append(name_within(name, outer));
      }
    }
    if (outer.empty()) return std::string(name);
  }
}

pickle::Values ModuleMoves::follow(const pickle::Values& versions,
                                   pickle::Document& document) const {
  std::map<std::string, size_t> places;
  pickle::Values followed;
  for (size_t i = 0; i < versions.size(); i += 2) {
    if (!versions[i].is(pickle::Kind::text)) continue;
    const std::optional<std::string> name = new_name_of(versions[i].text());
    if (!name) continue;
    const auto [place, is_new] = places.try_emplace(*name, followed.size());
    if (is_new) followed.insert(followed.end(), {document.text(*name), versions[i + 1]});
    // A module that moves out of a wrapper takes the wrapper's name, and keeps its own version.
    if (*name != versions[i].text()) followed[place->second + 1] = versions[i + 1];
  }
  return followed;
}

}  // namespace

void follow_modules(const DictOfClass& dict, std::span<const Leaf> leaves,
                    const NestingPath& new_path, pickle::Document& document,
                    const NewPathOf& new_path_of) {
  const pickle::Values* versions = module_versions_of(dict.value);
  if (versions == nullptr) return;
  ModuleMoves moves;
  for (const Leaf& leaf : leaves.subspan(dict.first_leaf, dict.leaf_count)) {
    const NestingPath path = new_path_of(leaf).value_or(NestingPath());
    const bool stays =
        path.size() > new_path.size() && std::equal(new_path.begin(), new_path.end(), path.begin());
    moves.add(leaf.path[dict.path.size()].text(),
              stays ? std::optional<std::string_view>(path[new_path.size()].text()) : std::nullopt);
  }
  // Another state dict may share the versions, so this one gets a copy.
  const pickle::Value items = document.make(pickle::Kind::dict, moves.follow(*versions, document));
  pickle::Value& attribute = *pickle::find_attribute(dict.value, kModuleVersions);
  attribute = attribute.is_object() ? document.copy(attribute) : items;
  if (attribute.is_object()) attribute.set_part(pickle::ObjectPart::dict_items, items);
}

void follow_modules(Archive& archive, const NestingPath& prefix, const NewPathOf& new_path_of) {
  WorkBudget budget = archive.budget();
  std::vector<DictOfClass> dicts;
  const std::vector<Leaf> leaves = flatten(archive.root(), prefix, budget, nullptr, &dicts);
  for (const DictOfClass& dict : dicts) {
    follow_modules(dict, leaves, dict.path, archive.document(), new_path_of);
  }
}

}  // namespace shardkit::torch_save
