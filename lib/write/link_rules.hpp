/// Which links out of a step a copy of that step follows. Its checkpoints and the files that a
/// framework or a model needs may lie anywhere, but a stray link must not bring a private file or a
/// data set into the output.
#pragma once

#include <optional>
#include <set>
#include <string>

#include "lib/format/links.hpp"
#include "lib/inventory/inventory.hpp"

namespace shardkit {

struct UnfollowedLink {
  std::string name;  ///< Its path in the step.
  /// False if its name shows that it is no part of the job's state. Otherwise leaving it out is a
  /// loss.
  bool may_be_state = false;
};

class LinkRules {
 public:
  /// `step` must outlive the rules.
  explicit LinkRules(const Inventory& step);

  /// The link on the way to the file that leaves the step and may not be followed, if there is one.
  [[nodiscard]] std::optional<UnfollowedLink> link_that_bars(const StepFile& file) const;

 private:
  [[nodiscard]] bool has_known_name(const std::string& path) const;
  [[nodiscard]] bool follows_to_file(const StepFile& file, const OutsideLink& link) const;
  [[nodiscard]] bool follows_to_folder(const StepFile& file, const OutsideLink& link) const;

  const Inventory& step_;
  /// Where the step really is, if it is a folder of links: the folders that its parts' files lie
  /// in, and the stores that keep those files under their digests.
  std::set<std::string> real_folders_;
  std::set<std::string> content_stores_;
};

}  // namespace shardkit
