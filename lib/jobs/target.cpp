#include "lib/jobs/target.hpp"

#include <algorithm>
#include <filesystem>
#include <set>

#include "lib/format/registry.hpp"
#include "lib/io/local_store.hpp"
#include "lib/io/paths.hpp"
#include "lib/read/side_files.hpp"
#include "lib/text/format.hpp"

namespace shardkit {
namespace {

namespace fs = std::filesystem;

void require_only_checkpoint(const std::string& target, const std::string& shown,
                             std::span<const OutputFile> files) {
  std::set<std::string> expected;
  for (const OutputFile& file : files) {
    for (std::string name = file.name; name != "."; name = parent_of(name)) expected.insert(name);
  }
  for (const fs::directory_entry& item : fs::recursive_directory_iterator(target)) {
    const std::string name = item.path().lexically_relative(target);
    if (!expected.contains(name) && (item.is_directory() || !registry().owns_file(name))) {
      throw_cannot_run(
          "{} holds {}, which is no checkpoint data; --force replaces only checkpoints",
          printable(shown), quote(name));
    }
  }
}

/// An empty file counts too, since nothing is lost with it.
bool looks_like_checkpoint(const std::string& file) {
  const std::shared_ptr<const Readable> content = make_local_store(system_posix())->open(file);
  if (!content) return false;
  const std::string head = read_head(*content, Format::kHeadSize);
  const auto& formats = registry().formats;
  return head.empty() || std::any_of(formats.begin(), formats.end(), [&](const auto& format) {
           return format->starts_like_output(head);
         });
}

/// The names of all the real files that one origin of `source` has.
std::vector<std::string> file_names_of(const Checkpoint& source, size_t origin) {
  std::vector<std::string> names = source.origins()[origin].index_files;
  for (const DataFile& file : list_files(source.origins()[origin], FileKind::side))
    names.push_back(file.name);
  for (uint32_t number = 0; number < source.file_count(); ++number) {
    const DataFile& file = source.file(number);
    if (file.origin == origin && !file.synthetic && is_safe_path(file.name))
      names.push_back(file.name);
  }
  return names;
}

bool overlaps_origin(const std::string& target, const Checkpoint& source, size_t number) {
  const Origin& origin = source.origins()[number];
  if (origin.folder.store().is_remote()) return false;
  if (path_contains(origin.path, target) || path_contains(target, origin.path)) return true;
  if (!fs::exists(target)) return false;
  // The source may be a folder of links to files that lie in the target.
  const std::vector<std::string> names = file_names_of(source, number);
  return std::any_of(names.begin(), names.end(), [&](const std::string& name) {
    const std::string path = origin.folder.path_of(name);
    return fs::exists(path) && path_contains(target, path);
  });
}

}  // namespace

void require_apart(const Checkpoint& source, const std::string& target, const std::string& shown) {
  for (size_t origin = 0; origin < source.origins().size(); ++origin) {
    if (!overlaps_origin(target, source, origin)) continue;
    throw_cannot_run("{} overlaps the source {}; write somewhere else", printable(shown),
                     printable(source.origins()[origin].path));
  }
}

bool must_replace(const std::string& target, const std::string& shown,
                  std::span<const OutputFile> files, bool force) {
  if (!fs::exists(target)) return false;
  const bool writes_folder = files.empty() || !files[0].name.empty();
  if (fs::is_directory(target) != writes_folder) {
    throw_cannot_run("{} is {}, but the output is a {}", printable(shown),
                     writes_folder ? "no folder" : "a folder", writes_folder ? "folder" : "file");
  }
  if (writes_folder && fs::is_empty(target)) return false;
  if (!force) throw_cannot_run("{} exists; pass --force to replace it", printable(shown));
  if (writes_folder) {
    require_only_checkpoint(target, shown, files);
  } else if (!looks_like_checkpoint(target)) {
    throw_cannot_run("{} is no checkpoint; --force replaces only checkpoints", printable(shown));
  }
  return true;
}

}  // namespace shardkit
