#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "lib/base/posix.hpp"

namespace shardkit {

using Append = std::function<void(std::string_view bytes)>;

/// Writes what `produce` appends to one file, whole or not at all, replacing any file there.
/// A pipe or a device is written in place. A new file gets `mode`, less the umask.
void write_whole_file(const Posix& posix, const std::string& path, mode_t mode,
                      const std::function<void(const Append&)>& produce);

/// Whether `path` is written in place.
[[nodiscard]] bool is_stream(const std::string& path);

/// The open descriptor that a path such as /dev/stdout stands for.
[[nodiscard]] std::optional<int> descriptor_named(const std::string& path);

}  // namespace shardkit
