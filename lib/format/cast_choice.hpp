/// Which entries --dtype casts: a model's weights and its ordinary buffers. The others would change
/// what the model or its optimizer computes by far more than a weight's rounding does.
#pragma once

#include <optional>

#include "lib/state_dict/state_dict.hpp"
#include "shardkit/plan.hpp"

namespace shardkit {

/// Why an entry keeps its dtype unless the user allows `narrowed-state`.
enum class Spared : std::uint8_t { no, optimizer_state, training_state, scale, float32 };

struct Cast {
  std::optional<DType> dtype = {};  ///< Absent if nothing is to be cast.
  bool includes_spared = false;

  /// Whether any cast can reach the entry. None reaches an integer, a scalar or a counter.
  [[nodiscard]] static bool can_reach(const Entry& entry);

  /// Requires can_reach(). The answer does not depend on `includes_spared`.
  [[nodiscard]] Spared reason_to_spare(const Entry& entry) const;

  /// The dtype that the entry has after the cast.
  [[nodiscard]] DType dtype_of(const Entry& entry) const;

  /// Whether the cast gives any entry another dtype.
  [[nodiscard]] bool changes(const StateDict& state_dict) const;

  /// Whether any entry is a weight that has the cast's dtype afterwards, even if it had it before.
  [[nodiscard]] bool reaches_weights_of(const StateDict& state_dict) const;
};

/// The cast that the options ask for.
[[nodiscard]] Cast cast_of(const WriteOptions& options);

}  // namespace shardkit
