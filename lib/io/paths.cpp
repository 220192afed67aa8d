#include "lib/io/paths.hpp"

#include <dirent.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <filesystem>

#include "lib/base/text.hpp"
#include "lib/io/store.hpp"

namespace shardkit {

namespace fs = std::filesystem;

std::string resolve_target(const std::string& target) {
  if (is_s3_url(target)) {
    throw_cannot_run("cannot write to {}: only checkpoints go to S3; write to a local file",
                     printable(target));
  }
  if (target.empty()) throw_cannot_run("the target path is empty");
  std::error_code error;
  if (fs::exists(target, error)) return fs::canonical(target);

  // Making the missing folders of "gs://bucket/step" would leave the output on the local disk.
  const size_t scheme_end = target.find("://");
  if (scheme_end != std::string::npos && target.find('/') > scheme_end) {
    throw_cannot_run("cannot write to {}: it is a URL; write to a local folder and upload it",
                     printable(target));
  }

  const std::vector<std::string> to_make = missing_folders(target);
  const std::string existing = to_make.empty() ? target : parent_of(to_make.front());
  fs::path resolved = fs::canonical(existing, error);
  if (error && fs::is_symlink(fs::path(parent_of(existing)) / name_of(existing))) {
    throw_cannot_run("{} is a broken link", printable(existing));
  }
  if (!error && !fs::is_directory(resolved)) error = make_error_code(std::errc::not_a_directory);
  if (error) throw_cannot_run("cannot write in {}: {}", printable(existing), error.message());
  for (const std::string& missing : to_make) {
    const std::string name = name_of(missing);
    if (name == "..") {
      throw_cannot_run("cannot write in {}: it does not exist", printable(parent_of(missing)));
    }
    if (name != ".") resolved /= name;
  }
  // A trailing slash hides a broken link from the search above.
  if (target.ends_with('/') && fs::is_symlink(fs::symlink_status(resolved, error))) {
    throw_cannot_run("{} is a broken link", printable(target));
  }
  return resolved;
}

std::string resolve_in_existing_folder(const std::string& target) {
  std::string resolved = resolve_target(target);
  if (!path_exists(parent_of(resolved))) throw_errno("write in", parent_of(target));
  return resolved;
}

std::string nearest_existing(const std::string& path) {
  const std::vector<std::string> missing = missing_folders(path);
  return missing.empty() ? path : parent_of(missing.front());
}

std::vector<std::string> missing_folders(const std::string& folder) {
  std::vector<std::string> missing;
  for (std::string path = folder; !path_exists(path) && path != parent_of(path);
       path = parent_of(path)) {
    missing.push_back(path);
  }
  std::reverse(missing.begin(), missing.end());
  return missing;
}

std::vector<std::string> list_names(const std::string& folder) {
  const std::unique_ptr<DIR, int (*)(DIR*)> stream(opendir(folder.c_str()), closedir);
  if (!stream) throw_errno("list", folder);
  std::vector<std::string> names;
  while (true) {
    // readdir() returns null both at the end and on an error; only errno tells them apart.
    errno = 0;
    const dirent* item = readdir(stream.get());
    if (item == nullptr) break;
    const std::string_view name = item->d_name;
    if (name != "." && name != "..") names.emplace_back(name);
  }
  if (errno != 0) throw_errno("list", folder);
  std::sort(names.begin(), names.end());
  return names;
}

bool remove_tree(const std::string& path) {
  // A file or an empty folder takes no look, which would be one more request.
  if (::unlink(path.c_str()) == 0 || errno == ENOENT || ::rmdir(path.c_str()) == 0) return true;
  struct stat status {};
  if (lstat(path.c_str(), &status) != 0) return errno == ENOENT;
  if (!S_ISDIR(status.st_mode)) return false;
  if ((status.st_mode & S_IRWXU) != S_IRWXU) ::chmod(path.c_str(), S_IRWXU);
  try {
    for (const std::string& name : list_names(path)) {
      static_cast<void>(remove_tree(fmt::format("{}/{}", path, name)));
    }
  } catch (const Error&) {
    // A folder that cannot be listed may still be empty.
  }
  return ::rmdir(path.c_str()) == 0;
}

std::optional<FileIdentity> identity_of(const std::string& path) {
  struct stat status {};
  if (::stat(path.c_str(), &status) != 0) return std::nullopt;
  return FileIdentity(status.st_dev, status.st_ino);
}

std::string real_path(const std::string& path) {
  std::error_code error;
  return fs::weakly_canonical(fs::absolute(path), error);
}

std::set<FileIdentity> identities_up_from(std::string path) {
  std::set<FileIdentity> identities;
  while (!path.empty()) {
    if (const std::optional<FileIdentity> one = identity_of(path)) identities.insert(*one);
    if (path == parent_of(path)) break;
    path = parent_of(path);
  }
  return identities;
}

bool path_contains(const std::string& outer, const std::string& inner) {
  const std::optional<FileIdentity> identity = identity_of(outer);
  return identity && identities_up_from(real_path(inner)).contains(*identity);
}

bool path_exists(const std::string& path) {
  struct stat status {};
  return lstat(path.c_str(), &status) == 0;
}

std::string PinnedLinks::resolve(const std::string& path) {
  const size_t slash = path.rfind('/');
  if (slash == std::string::npos) return path;
  return resolve_folder(path.substr(0, slash)) + path.substr(slash);
}

std::string PinnedLinks::resolve_folder(const std::string& folder) {
  std::unique_lock lock(mutex_);
  if (const auto known = folders_.find(folder); known != folders_.end()) return known->second;
  lock.unlock();
  const size_t slash = folder.rfind('/');
  std::string resolved = folder;
  if (slash != std::string::npos) {
    resolved = resolve_folder(folder.substr(0, slash)) + folder.substr(slash);
  }

  std::error_code error;
  if (std::filesystem::is_symlink(resolved, error)) {
    const std::filesystem::path target = std::filesystem::canonical(resolved, error);
    if (!error) resolved = target.string();
  }
  lock.lock();
  return folders_.try_emplace(folder, std::move(resolved)).first->second;
}

}  // namespace shardkit
