#include "lib/io/paths.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <filesystem>

#include "lib/io/store.hpp"
#include "lib/text/format.hpp"

namespace shardkit {

namespace fs = std::filesystem;

std::string resolve_target(const std::string& target) {
  if (is_s3_url(target)) {
    throw_cannot_run(
        "cannot write to {}: S3 is read-only for now; write to a local folder and upload it",
        printable(target));
  }
  if (target.empty()) throw_cannot_run("the target path is empty");
  std::error_code error;
  if (fs::exists(target, error)) return fs::canonical(target);
  const fs::path folder = fs::canonical(parent_of(target), error);
  if (error) {
    throw_cannot_run("cannot write in {}: {}", printable(parent_of(target)), error.message());
  }
  std::string resolved = folder / name_of(target);
  if (path_exists(resolved)) throw_cannot_run("{} is a broken link", printable(target));
  return resolved;
}

bool path_contains(const std::string& outer, const std::string& inner) {
  std::error_code error;
  // By identity rather than by name, which also sees through bind mounts.
  fs::path path = fs::weakly_canonical(fs::absolute(inner), error);
  while (!fs::equivalent(path, outer, error)) {
    if (path == path.parent_path()) return false;
    path = path.parent_path();
  }
  return true;
}

bool path_exists(const std::string& path) {
  struct stat status {};
  return lstat(path.c_str(), &status) == 0;
}

}  // namespace shardkit
