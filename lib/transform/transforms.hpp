/// The one list of transforms, each of which makes a new state dict of a part's. None moves any
/// data: the result shares the files, records and views of its source.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "lib/format/format.hpp"
#include "lib/layout/flat_params.hpp"
#include "lib/transform/average.hpp"
#include "lib/transform/parameter_names.hpp"
#include "lib/transform/unmatched.hpp"

namespace shardkit {

/// A part as some transforms show it.
struct PartView {
  std::shared_ptr<const StateDict> stored;  ///< Null if the part cannot be read.
  std::shared_ptr<const StateDict> shown;
  std::string refusal;                  ///< Why it cannot be read.
  bool holds_one_ranks_shards = false;  ///< That is why, and the other ranks' files lie beside it.
  bool is_model = false;                ///< The weights are seen as a model's, under new keys.
  Unmatched unmatched;
  Edits edits;
  KeyActions key_actions;
  std::vector<std::string> filled;          ///< The keys that were added as zeros.
  Findings losses;                          ///< Empty unless the transforms are for a writer.
  std::vector<std::string> unjoined_state;  ///< For joined pieces: their keys of training state.
  std::vector<OptimizerDoubt> doubts;
  /// For a training framework: the folder that it loads `shown` from, and the files around that.
  std::string framework_folder;
  std::vector<DataFile> framework_files;
};

using Transform = std::function<void(PartView&, const Runtime&)>;
using Transforms = std::vector<Transform>;

/// What a job asks for. The transforms apply in the order of these fields.
struct TransformRequest {
  /// An optimizer that only its own framework loads is shown in the portable form.
  bool is_portable = false;
  /// Other parts, whose entries go into the same state dict.
  std::vector<std::shared_ptr<const StateDict>> joined_parts = {};
  /// The units of --flat-params, if there are any. They are unflattened, unless they are repadded.
  std::shared_ptr<const std::vector<FlatUnit>> flat_units = {};
  /// Selects, copies and renames keys, and names the model that the weights are seen as.
  OpenOptions keys = {};
  /// As ModelRequest::own_files. It is needed only where the weights are seen as a model.
  std::vector<DataFile> own_files = {};
  /// The output is a model's folder, so the step's own config says what the weights are called.
  bool is_export = false;
  FindWeights find_weights = {};  ///< An optimizer's names follow those of these weights.
  /// For a mean: the sources before this one, which must outlive the transforms, and its own
  /// weight.
  std::vector<WeightedSource> earlier_sources = {};
  std::optional<double> weight = {};
  std::string framework = {};  ///< A target for Models::for_framework().
  Cast cast = {};              ///< What the writer will cast.
  /// For a cast: the configs that lie with the part, which tell what its model keeps in float32.
  std::vector<DataFile> configs = {};
  std::vector<std::string> set = {};
  /// The number of shards that the flat parameters get the padding of.
  std::optional<int> repad_for = {};
  /// The part of --like. The optimizer state that only it has is added, as zeros.
  std::shared_ptr<const StateDict> filled_like = {};
  /// Weights that a model has no place for are then a loss, and else a warning.
  bool is_for_writer = false;
};

[[nodiscard]] inline bool names_a_model(const OpenOptions& options) {
  return !options.model.empty() || !options.mapping.empty();
}

/// The entries of `pattern` that the view lacks, though the options' globs select them. Per-rank
/// state is not among them, since each job has its own.
[[nodiscard]] std::vector<const Entry*> entries_lacking(const PartView& view,
                                                        const StateDict& pattern,
                                                        const OpenOptions& keys);

/// Throws Error if a rule is malformed.
[[nodiscard]] Transforms list_transforms(const TransformRequest& request);

/// Applies the transforms to `view.stored`, unless that is null. Throws Error if one does not fit.
[[nodiscard]] PartView apply_transforms(const Transforms& transforms, PartView view,
                                        const Runtime& runtime);

}  // namespace shardkit
