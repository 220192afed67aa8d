/// Undoing a training framework's names by a family's rules.
///
/// Each dialect of each framework in the family is tried against the keys. The best fit must be
/// exact: no tensor of the model is missing, and only a writer may lose a weight that is left over.
#pragma once

#include <optional>
#include <vector>

#include "formats/models/accounting.hpp"
#include "formats/models/scope.hpp"
#include "formats/models/weights.hpp"

namespace shardkit::models {

struct DialectFit {
  const Framework* framework = nullptr;
  const Dialect* dialect = nullptr;
  Correspondence correspondence;
  Fit fit;
};

/// The model's tensors as the family's rules give them. Empty if no framework has a rule for each.
[[nodiscard]] std::vector<NamedTensor> tensors_of_family(const Mapping& mapping,
                                                         const ModelSettings& settings);

/// The dialect that the weights are most likely in. Nothing unless it explains more of them than
/// transformers' own names do, which fit as `by_own_names`.
[[nodiscard]] std::optional<DialectFit> find_dialect(std::span<const Weight> weights,
                                                     const Mapping& mapping,
                                                     const ModelSettings& settings,
                                                     size_t tensor_count, const Fit& by_own_names);

/// The model in `source`, under the names that the rules give. Throws Error, whose message starts
/// with `subject`, if it does not fit.
[[nodiscard]] StateDict undo_dialect(const StateDict& source, DialectFit found,
                                     const Mapping& mapping, const ModelSettings& settings,
                                     const std::string& subject, Accounts& accounts,
                                     const Runtime& runtime);

}  // namespace shardkit::models
