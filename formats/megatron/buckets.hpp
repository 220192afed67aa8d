/// The entries of a `dp_reshardable` optimizer, sorted by what their keys say.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "lib/state_dict/entry.hpp"

namespace shardkit::megatron {

/// The slot that holds the master weights.
constexpr const char* kMasterSlot = "param";
/// Each parameter starts at a multiple of so many elements of its bucket.
constexpr int64_t kAlignment = 64;

/// A flat array that a tensor of one dim holds.
struct FlatArray {
  const Entry* entry = nullptr;
  std::vector<uint32_t> chunks;  ///< Those that are not empty, in order.

  /// The position in `chunks` of the one that holds an element.
  [[nodiscard]] size_t chunk_at(int64_t element) const;
  [[nodiscard]] BoxView box(size_t position) const { return entry->boxes()[chunks[position]]; }
  [[nodiscard]] bool has_edge_at(int64_t element) const;
};

struct Bucket {
  int64_t length = 0;
  std::map<std::string, FlatArray> slots;  ///< The master weights, and each of their moments.
};

/// The parameters of one dtype and one virtual stage.
struct GradientBuffer {
  std::string dtype;  ///< As the keys spell it.
  std::vector<Bucket> buckets;

  [[nodiscard]] bool is_of(DType wanted) const;
};

/// What one model-parallel rank, with all of its data-parallel ranks, saved of one optimizer.
struct RankState {
  std::vector<GradientBuffer> buffers;
  std::map<std::string, const Entry*> objects;  ///< By their last names, such as "grad_scaler".
};

/// The ranks of one optimizer, by their numbers. Experts that are apart have a second optimizer.
using Optimizer = std::map<int64_t, RankState>;

[[nodiscard]] bool is_of_bucketed_optimizer(const Entry& entry);

/// Takes the entries that is_of_bucketed_optimizer() accepts, whose chunks must tile them. Throws
/// Error unless they are whole, of float32, and all understood.
[[nodiscard]] std::vector<Optimizer> sort_into_optimizers(std::span<const Entry> entries);

}  // namespace shardkit::megatron
