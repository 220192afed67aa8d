#include "lib/io/pinned_links.hpp"

#include <filesystem>

namespace shardkit {

std::string PinnedLinks::resolve(const std::string& path) {
  const size_t slash = path.rfind('/');
  if (slash == std::string::npos) return path;
  const std::lock_guard lock(mutex_);
  return resolve_folder(path.substr(0, slash)) + path.substr(slash);
}

std::string PinnedLinks::resolve_folder(const std::string& folder) {
  if (const auto known = folders_.find(folder); known != folders_.end()) return known->second;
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
  folders_.emplace(folder, resolved);
  return resolved;
}

}  // namespace shardkit
