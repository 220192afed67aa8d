#include "lib/format/links.hpp"

#include <algorithm>
#include <filesystem>

#include "lib/format/frameworks.hpp"
#include "lib/format/registry.hpp"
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

std::vector<OutsideLink> outside_links(const std::string& top, const std::string& name) {
  std::vector<OutsideLink> links;
  if (is_s3_url(top)) return links;
  for (size_t end = 0; end < name.size();) {
    end = std::min(name.find('/', end + 1), name.size());
    const std::string path = top + "/" + name.substr(0, end);
    std::error_code error;
    if (!std::filesystem::is_symlink(path, error)) continue;
    std::string target = resolve_target(path);
    if (!path_contains(top, target)) links.push_back({name.substr(0, end), std::move(target)});
  }
  return links;
}

std::vector<ListedFolder> list_own_tree(const Folder& top, std::vector<std::string>* passed_over) {
  return list_tree(top, [&](const std::string& name) {
    const bool is_data = frameworks().says(Named::data_set, name) != nullptr;
    if (!is_data && frameworks().says(Named::log, name) == nullptr) return true;
    const std::vector<OutsideLink> links = outside_links(top.path(), name);
    if (links.empty() || links.back().name != name) return true;
    if (is_data && holds_state(top.subfolder(name))) {
      return true;
    }
    if (passed_over != nullptr) passed_over->push_back(name);
    return false;
  });
}

}  // namespace shardkit
