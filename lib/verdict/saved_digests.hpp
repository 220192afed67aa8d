/// The document that `inspect --digest --json` prints, read back as one side of a comparison.
#pragma once

#include <map>
#include <optional>
#include <unordered_map>

#include "lib/compare/digest_comparison.hpp"
#include "lib/inventory/checkpoint.hpp"
#include "shardkit/inspect.hpp"

namespace shardkit {

class SavedDigests {
 public:
  /// The saved values of one part, by their keys in the document.
  using Values = std::unordered_map<std::string, SavedValue>;

  std::string path;  ///< The path of the document.
  /// The parts and their keys, as the options show them. The entries have no records, the parts
  /// have no Format, and the inventory has no folder. A part that has no digests has a refusal.
  std::unique_ptr<const Checkpoint> checkpoint;
  std::map<std::string, Values> values_by_part;
  /// Absent in a document of release 0.2, which covers only the part with the weights.
  std::optional<std::vector<OtherFile>> other_files;
  /// The files that such an earlier document knew to hold more than it covers.
  std::vector<std::string> uncovered_files;
  /// The globs that the document was made with.
  std::vector<std::string> include;
  std::vector<std::string> exclude;
};

/// See open_digests().
[[nodiscard]] std::shared_ptr<const SavedDigests> read_saved_digests(const std::string& path,
                                                                     const OpenOptions& options);

}  // namespace shardkit
