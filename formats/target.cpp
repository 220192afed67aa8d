#include "formats/target.hpp"

#include <filesystem>
#include <set>

#include "formats/recognize.hpp"
#include "formats/safetensors/header.hpp"
#include "lib/io/local_store.hpp"
#include "lib/io/paths.hpp"
#include "lib/model/side_files.hpp"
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
    if (!expected.contains(name) && (item.is_directory() || !is_checkpoint_part(name))) {
      throw_cannot_run(
          "{} holds {}, which is no checkpoint data; --force replaces only checkpoints",
          printable(shown), quote(name));
    }
  }
}

bool looks_like_checkpoint(const std::string& file) {
  const std::shared_ptr<const Readable> content = make_local_store(system_posix())->open(file);
  const std::string head = content ? read_head(*content, 256) : "?";
  const bool is_torch = head.starts_with(kZipMagic) && head.find("data.pkl") != std::string::npos;
  return head.empty() || is_torch || safetensors::starts_like_header(head);
}

}  // namespace

void require_apart(const Checkpoint& source, const std::string& target, const std::string& shown) {
  if (source.folder.store().is_remote()) return;
  bool overlaps = path_contains(source.path, target) || path_contains(target, source.path);
  // The source may be a folder of links to files elsewhere.
  if (fs::exists(target)) {
    std::vector<DataFile> files = list_side_files(source);
    files.insert(files.end(), source.files.begin(), source.files.end());
    files.push_back({.name = ".metadata"});
    for (const DataFile& file : files) {
      const std::string path = source.folder.path_of(file.name);
      overlaps = overlaps || (!file.synthetic && is_safe_path(file.name) && fs::exists(path) &&
                              path_contains(target, path));
    }
  }
  if (overlaps) {
    throw_cannot_run("{} overlaps the source {}; write somewhere else", printable(shown),
                     printable(source.path));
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
