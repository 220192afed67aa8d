/// A look into a file, to learn what it belongs with. Damage is left for the reader to report.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "formats/rank_files/saver.hpp"
#include "lib/io/store.hpp"

namespace shardkit::rank_files {

/// Judges by the start of the file alone, which does not count as opening it. It is true of a
/// damaged file too, unless that plainly holds no sharded tensor.
[[nodiscard]] bool may_hold_shards(const Store& store, const std::string& path);

struct Probe {
  std::optional<Saver> saver;
  /// Each key, and whether its value is a sharded tensor. Empty unless the file holds a state dict.
  std::map<std::string, bool> keys;
  bool has_flat_state = false;
  /// Equal for files that hold the same values. Empty if the file has no CRCs to tell that by.
  std::string digest;
};

/// Nothing unless it is a torch.save file that can be read.
[[nodiscard]] std::optional<Probe> probe_file(const Folder& folder, const std::string& name);

}  // namespace shardkit::rank_files
