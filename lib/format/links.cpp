#include "lib/format/links.hpp"

#include <algorithm>

#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"
#include "lib/format/frameworks.hpp"
#include "lib/format/registry.hpp"
#include "lib/format/secrets.hpp"
#include "lib/io/paths.hpp"

namespace shardkit {
namespace {

/// A job may save its data loader's state under a name such as "data".
bool holds_state(const Folder& folder) {
  const Format* format =
      registry().best_by([&](const Format& one) { return one.recognize_folder(folder); });
  if (format != nullptr && !is_a_model(*format)) return true;
  return std::ranges::any_of(folder.listing(), [](const FileInfo& item) {
    return frameworks().says_training_state(item.name) != nullptr ||
           frameworks().rank_of_file(item.name);
  });
}

}  // namespace

std::vector<OutsideLink> outside_links(const Store& store, const std::string& top,
                                       const std::string& name) {
  std::vector<OutsideLink> links;
  for (size_t end = 0; end < name.size();) {
    end = std::min(name.find('/', end + 1), name.size());
    const std::string path = top + "/" + name.substr(0, end);
    if (!store.link_target(path)) continue;
    std::string target = resolve_target(path);
    if (!path_contains(top, target)) links.push_back({name.substr(0, end), std::move(target)});
  }
  return links;
}

std::string content_store_of(const std::string& path) {
  for (std::string above = parent_of(path); above.size() > 1; above = parent_of(above)) {
    if (frameworks().says(Named::content_store, above) != nullptr) return above;
  }
  return "";
}

bool leads_to_its_like(const OutsideLink& link) {
  const std::string name = name_of(link.name);
  const std::string target = name_of(link.target);
  if (target == name || !content_store_of(link.target).empty() ||
      target.find_first_not_of("0123456789abcdef") == std::string::npos) {
    return true;
  }
  if (is_hidden(target) || is_file_of_secrets(target)) return false;
  if (frameworks().says(Named::exported, target) != nullptr) return true;
  std::string stem = lower_case(name.substr(0, name.rfind('.')));
  std::ranges::replace_if(
      stem, [](char letter) { return !is_letter(letter); }, ' ');
  return std::ranges::any_of(split(stem, ' '), [&](const std::string& word) {
    return !word.empty() && Name(target).has_word(word);
  });
}

std::vector<ListedFolder> list_own_tree(const Folder& top, std::vector<std::string>* passed_over) {
  return list_tree(top, [&](const std::string& name) {
    const bool is_data = frameworks().says(Named::data_set, name) != nullptr;
    if (!is_data && frameworks().says(Named::log, name) == nullptr) return true;
    const std::vector<OutsideLink> links = outside_links(top.store(), top.path(), name);
    if (links.empty() || links.back().name != name) return true;
    if (is_data && holds_state(top.subfolder(name))) return true;
    if (passed_over != nullptr) passed_over->push_back(name);
    return false;
  });
}

}  // namespace shardkit
