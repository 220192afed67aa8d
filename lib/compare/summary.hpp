/// Digests and statistics of tensors.
#pragma once

#include <limits>
#include <span>
#include <string>
#include <vector>

#include "lib/model/findings.hpp"

namespace shardkit {

/// Over the numbers of a tensor; a complex element has two. Only finite ones enter the moments.
struct Statistics {
  int64_t finite = 0;
  int64_t nans = 0;
  int64_t infinities = 0;
  int64_t zeros = 0;
  double min = std::numeric_limits<double>::infinity();
  double max = -std::numeric_limits<double>::infinity();
  double mean = 0;
  double squared_deviations = 0;

  void add(std::span<const double> numbers);
  void merge(const Statistics& other);
  /// With Bessel's correction, as torch.std; NaN for fewer than two numbers.
  [[nodiscard]] double standard_deviation() const;
};

struct TensorSummary {
  /// Of the whole tensor's row-major bytes, so the same in every layout and format.
  std::optional<std::string> sha256;
  std::optional<Statistics> statistics;
};

/// By entry; empty for objects and, with a warning, for foreign tensors. Reads and checks every
/// tensor of a checkpoint that has passed check_index(). Throws DamagedError.
[[nodiscard]] std::vector<TensorSummary> summarize_tensors(const Checkpoint& checkpoint,
                                                           bool digests, bool statistics,
                                                           const Runtime& runtime,
                                                           Findings& warnings);

}  // namespace shardkit
