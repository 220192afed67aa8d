#pragma once

#include <map>
#include <mutex>
#include <string>

namespace shardkit {

/// Remembers where each link to a folder led when it was first followed. A trainer moves its
/// `latest` link at every save, and a job that is reading through it must stay with one step.
class PinnedLinks {
 public:
  /// `path`, with each link to a folder on the way to it replaced by its first target.
  [[nodiscard]] std::string resolve(const std::string& path);

 private:
  std::string resolve_folder(const std::string& folder);

  std::mutex mutex_;
  std::map<std::string, std::string> folders_;
};

}  // namespace shardkit
