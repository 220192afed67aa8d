/// Averaging state dicts.
///
/// The average is one state dict. It adopts the storage of all its sources, and each of its tensors
/// is a computed record with an input from each source. So the engine, the sinks and MPI need
/// nothing special for it. The inputs are read a few at a time, so their number costs no memory.
#pragma once

#include <set>
#include <span>
#include <string_view>

#include "lib/format/cast_choice.hpp"
#include "lib/state_dict/state_dict.hpp"

namespace shardkit {

struct WeightedSource {
  const StateDict* state_dict = nullptr;
  double weight = 0;  ///< Not negative. The weights of all sources add up to 1.
};

/// Whether the entry is a tensor of floats that has elements.
[[nodiscard]] bool has_a_mean(const EntryInfo& entry);

/// The entries of a state dict that an average computes: the floats of the model, and what an
/// optimizer keeps for them. It has the last source's value for the others.
class AveragedEntries {
 public:
  /// `state_dict` must outlive this.
  explicit AveragedEntries(const StateDict& state_dict);

  [[nodiscard]] bool has(const Entry& entry) const;

 private:
  [[nodiscard]] bool is_state_of_a_scalar(const Entry& entry) const;

  std::set<std::string_view> learned_scalars_;  ///< The last names of their keys.
};

/// Returns the last source, with the weighted mean of all sources in the place of each of its
/// AveragedEntries. Nothing is read yet. Each source has passed check_index(). Throws Error if the
/// others lack one of those tensors, or if it cannot be averaged.
///
/// A tensor that the writer will cast gets a dtype from which that cast is the only rounding.
[[nodiscard]] StateDict averaged(std::span<const WeightedSource> sources, const Cast& cast);

}  // namespace shardkit
