/// Where local paths really lead.
#pragma once

#include <string>

namespace shardkit {

/// The absolute path of `target` with links resolved. Throws if its folder does not exist.
[[nodiscard]] std::string resolve_target(const std::string& target);

/// Whether `inner` is `outer` or lies beneath it, by whatever links either is reached.
[[nodiscard]] bool path_contains(const std::string& outer, const std::string& inner);

/// Whether anything has that name, even a broken link.
[[nodiscard]] bool path_exists(const std::string& path);

}  // namespace shardkit
