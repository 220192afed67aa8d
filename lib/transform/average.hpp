/// Averaging state dicts.
///
/// The average is one state dict. It adopts the storage of all its sources, and each of its tensors
/// is a computed record with an input from each source. So the engine, the sinks and MPI need
/// nothing special for it. The inputs are read a few at a time, so their number costs no memory.
#pragma once

#include <optional>
#include <span>

#include "lib/state_dict/state_dict.hpp"

namespace shardkit {

struct WeightedSource {
  const StateDict* state_dict = nullptr;
  double weight = 0;  ///< Not negative. The weights of all sources add up to 1.
};

/// Whether an average computes the entry. If not, the average has the last source's value.
[[nodiscard]] bool is_averaged(const EntryInfo& entry);

/// Returns the last source, with the weighted mean of all sources in the place of each of its
/// floating tensors. Nothing is read yet. Each source has passed check_index(). Throws Error if the
/// others lack one of those tensors, or if it cannot be averaged.
///
/// If the output will be cast to `output_dtype`, the tensors get a dtype from which that cast is
/// the only rounding.
[[nodiscard]] StateDict averaged(std::span<const WeightedSource> sources,
                                 std::optional<DType> output_dtype);

}  // namespace shardkit
