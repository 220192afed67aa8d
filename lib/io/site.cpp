#include "lib/io/site.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>

#include "lib/base/crc.hpp"
#include "lib/base/text.hpp"
#include "lib/io/inputs.hpp"
#include "lib/io/mounts.hpp"
#include "lib/io/paths.hpp"
#include "lib/io/permissions.hpp"
#include "lib/io/store.hpp"

namespace shardkit {
namespace {

namespace fs = std::filesystem;

std::string hidden_sibling(const std::string& target, std::string_view role) {
  // The result must still fit the 255 bytes of a file name.
  constexpr size_t kLongestName = 200;
  std::string name = name_of(target);
  if (name.size() > kLongestName) {
    name = fmt::format("{}{:x}", name.substr(0, kLongestName), crc_of(name));
  }
  return fs::path(parent_of(target)) / fmt::format(".{}{}{}", name, kHiddenMark, role);
}

/// If it returns false, errno tells why.
bool can_write_in(const std::string& folder) {
  return faccessat(AT_FDCWD, folder.c_str(), W_OK | X_OK, AT_EACCESS) == 0;
}

bool must_fill_in_place(const Posix& posix, const std::string& target) {
  std::error_code error;
  if (!fs::is_directory(target, error)) return false;
  if (posix.is_mount_point(target.c_str()) || !can_write_in(parent_of(target))) return true;
  if (!is_vacant(target) || !can_write_in(target)) return false;
  // A new folder in place of the working folder would leave the user's shell in a deleted one.
  if (fs::equivalent(target, ".", error)) return true;
  const bool has_entries_that_stay = !fs::is_empty(target);
  const std::optional<Ownership> ownership = Ownership::of(target);
  return has_entries_that_stay || (ownership && !ownership->can_be_given());
}

}  // namespace

Site make_site(const std::string& target, bool in_place) {
  return {.target = target,
          .staging = in_place ? fmt::format("{}/{}", target, kInnerStaging)
                              : hidden_sibling(target, "staging"),
          .backup = hidden_sibling(target, "backup"),
          .fills_in_place = in_place};
}

Site choose_site(const Posix& posix, const std::string& target) {
  return make_site(target, must_fill_in_place(posix, target));
}

bool is_vacant(const std::string& folder) {
  const std::vector<std::string> names = list_names(folder);
  // A new volume has a lost+found, which is the file system's and not the user's.
  return std::all_of(names.begin(), names.end(), [](const std::string& name) {
    return name == kInnerStaging || name == "lost+found";
  });
}

void require_usable(const Posix& posix, const Site& site, bool replaces) {
  const std::string folder = nearest_existing(parent_of(site.staging));
  if (!can_write_in(folder)) throw_errno("write in", folder);
  if (writes_only_in_order(posix, folder)) {
    throw_cannot_run(
        "cannot write {}: its file system takes no writes at offsets; write to a local folder and "
        "copy that",
        printable(site.target));
  }
  if (!replaces) return;
  const bool is_mount_point = posix.is_mount_point(site.target.c_str());
  if (site.fills_in_place || is_mount_point) {
    throw_cannot_run(
        "{} cannot be replaced in one step, since {}; empty it or write somewhere else",
        printable(site.target),
        is_mount_point ? "it is a mount point" : "its parent cannot be written");
  }
  // Moving a folder to another parent changes its entry for "..".
  if (fs::is_directory(site.target) && !can_write_in(site.target)) {
    throw_errno("replace", site.target);
  }
}

}  // namespace shardkit
