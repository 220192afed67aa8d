/// The config that a step saved for itself, and how it goes together with that of a base.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "formats/hugging_face/base_model.hpp"

namespace shardkit::hugging_face {

/// For some models transformers 5 always writes a tie, and marks the untied ones in another way.
[[nodiscard]] bool is_marked_untied(const Json& config);

[[nodiscard]] int64_t count_labels(const Json& config);

/// Gives the config that many labels, under the names that transformers gives unnamed ones.
void number_labels(Json& config, int64_t count);

/// Implements Models::describes_a_model(), which states the contract.
[[nodiscard]] bool describes_a_model(const DataFile& config);

/// The config among a step's own files, if transformers wrote it. It may be damaged.
[[nodiscard]] const DataFile* find_own_config(std::span<const DataFile> own_files);

/// The settings on which two configs disagree.
struct ConfigDifferences {
  /// Those that change what the model computes, each with both of its values.
  std::vector<std::string> shaping;
  /// The names of the others, and of those that only one config spells out.
  std::vector<std::string> bookkeeping;
  /// Whether the two models have tensors of other names or shapes, beyond a grown vocabulary.
  bool have_other_tensors = false;
};

/// Takes the spellings of transformers 4 and 5 for the same.
[[nodiscard]] ConfigDifferences compare_configs(const Json& own, const Json& of_base);

/// Gives `own` the base's count of multi-token prediction layers, if it has lost it. Those layers
/// come from the base.
void restore_counts_of_base(Json& own, const Json& of_base);

}  // namespace shardkit::hugging_face
