/// Finding where each chunk of each weight lies in the buckets, by their structure alone.
///
/// A buffer holds its stage's parameters in reverse order, and each starts and ends where a chunk
/// of its bucket does. A placement counts only if that holds for every buffer of every rank.
#pragma once

#include "formats/megatron/buckets.hpp"
#include "formats/megatron/parallelism.hpp"

namespace shardkit::megatron {

/// Where a bucket holds the state of one chunk of a weight, flattened.
struct Spot {
  const Entry* weight = nullptr;
  uint32_t chunk = 0;
  const Bucket* bucket = nullptr;
  int64_t begin = 0;

  friend bool operator==(const Spot&, const Spot&) = default;
};

/// A chunk that several ranks have gets a spot for each, and the first is that of the lowest stage
/// and TP rank. Throws Error unless the settings or the buckets leave just one placement.
[[nodiscard]] std::vector<Spot> place_weights(std::span<const Entry* const> tensors,
                                              std::span<const Optimizer> optimizers,
                                              const Json& settings);

}  // namespace shardkit::megatron
