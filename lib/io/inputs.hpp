/// Keeps what this process reads from being cleared or moved as a dead run's leftovers.
///
/// The record is the whole process's, since a job's inputs are read by many calls, some of them
/// before its target is known. It holds only paths beneath a hidden name, so it is nearly always
/// empty.
#pragma once

#include <string>
#include <string_view>

namespace shardkit {

/// Every staging folder and every backup has this in its name.
inline constexpr std::string_view kHiddenMark = ".shardkit-";

[[nodiscard]] inline bool is_staging_or_backup(std::string_view name) {
  return name.starts_with('.') && name.find(kHiddenMark) != std::string_view::npos;
}

/// Call it for each local file that is opened to be read. May be called from any thread.
void note_input(const std::string& path);

/// Whether `hidden`, a staging folder, a backup or a path in one, is or holds such a file.
[[nodiscard]] bool holds_input(const std::string& hidden);

}  // namespace shardkit
