/// What a command wants written. `reshard`, `convert` and `average` differ only in their recipes.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "lib/inventory/checkpoint.hpp"

namespace shardkit {

/// A part that is written anew.
struct Rewrite {
  const Part* part = nullptr;
  const Format* format = nullptr;
  std::string folder;  ///< Where it goes in the output's step: nothing, or a path and a slash.
  /// The part has no ranks, and would be copied if the options did not change it. Its files keep
  /// their names, and no layout applies.
  bool is_in_place = false;
  /// For such a part, if its format writes one file: that file's name in `folder`.
  std::string file = {};
  /// For such a part: the transforms that it gets in place of the recipe's.
  TransformRequest transforms = {};
};

struct Recipe {
  const Checkpoint& source;
  const WriteOptions& options;
  TransformRequest transforms;
  std::vector<Rewrite> rewrites = {};  ///< The weights come first, if they are among them.
  /// The parts whose entries go into the same file as the weights.
  std::vector<const Part*> joined = {};
  /// The other files beneath this prefix of the step are copied, to the top of the output's step.
  std::optional<std::string> copied_folder = {};
  /// The output is a run, if the source is one.
  bool keeps_run = false;
  /// Flat parameters stay flat, and are padded for the new ranks.
  bool keeps_flat = false;
  /// The further sources of an average.
  std::vector<std::shared_ptr<const Checkpoint>> other_sources = {};
  Findings warnings = {};

  [[nodiscard]] bool selects_keys() const {
    return !transforms.keys.include.empty() || !transforms.keys.exclude.empty();
  }
  [[nodiscard]] bool changes_keys() const {
    return selects_keys() || !transforms.keys.rename.empty() || !transforms.keys.copy.empty();
  }
  [[nodiscard]] bool changes_contents() const {
    return changes_keys() || options.dtype || !options.set.empty();
  }
  /// Whether the weights are seen as a model's, or written for a framework.
  [[nodiscard]] bool maps_a_model() const {
    return names_a_model(transforms.keys) || !transforms.framework.empty();
  }
  /// Whether the file of the step, or the folder, is in the part of the step that is copied.
  [[nodiscard]] bool copies(const std::string& name) const {
    return copied_folder && name.starts_with(*copied_folder);
  }
};

// Each of these throws Error if the job cannot be done with this source. The arguments must outlive
// the recipe.

/// The output mirrors the source.
[[nodiscard]] Recipe reshard_recipe(const Checkpoint& source, const WriteOptions& options);

/// The output has the format that is named. If that takes any layout, it keeps all of the step.
[[nodiscard]] Recipe convert_recipe(const Checkpoint& source, const WriteOptions& options,
                                    const std::string& format_name);

/// The output has only the weights, and the files that their folder holds.
[[nodiscard]] Recipe weights_recipe(const Checkpoint& source, const WriteOptions& options,
                                    const Format& format);

/// Call it where the user named no format, and so may expect the weights to keep theirs.
void warn_if_format_changes(Recipe& recipe);

/// The format that a target in list_formats() is written in. Throws Error if there is no such
/// target. A framework may be followed by a colon and a dialect.
[[nodiscard]] const Format& format_of_target(const std::string& name);

/// Whether the part is divided among ranks in a way that a writer can change.
[[nodiscard]] bool has_ranks(const Part& part);

}  // namespace shardkit
