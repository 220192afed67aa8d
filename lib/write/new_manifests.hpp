/// The manifests of an output. A job that saved one refuses to load without it, so one that gives
/// the digests of files is made anew for the new files.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "lib/inventory/inventory.hpp"
#include "lib/write/target.hpp"

namespace shardkit {

struct NewManifest {
  std::string name;             ///< Its name in the output.
  std::string old_text;         ///< What is not the list stays as it is here.
  std::set<std::string> files;  ///< What it lists, by the names in its own folder.

  /// Drops the files that are not among `outputs`, and lists those of `written` that lie beside it.
  void follow_output(const std::set<std::string>& outputs, const std::set<std::string>& written);
  [[nodiscard]] int64_t size() const;

  /// Collective. The manifest's text, once the target has all of its files.
  [[nodiscard]] std::string make(const Target& target) const;
};

/// Returns nothing unless `file` gives digests.
[[nodiscard]] std::optional<NewManifest> read_for_renewal(const Inventory& step,
                                                          const StepFile& file, std::string name);

}  // namespace shardkit
