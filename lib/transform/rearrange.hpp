/// Making tensors of the elements of others. Each stored chunk is cut into strided views of its own
/// record, so the walk and the check of CRCs need to know nothing of the rearrangement.
#pragma once

#include <span>
#include <vector>

#include "lib/base/runtime.hpp"
#include "lib/state_dict/builder.hpp"

namespace shardkit {

/// Where the elements that some axes count lie in one tensor. The axes on one dim nest as the
/// digits of a number do, though there may be gaps between their runs.
struct AxisMap {
  struct Step {
    size_t dim = 0;
    int64_t length = 1;  ///< How far one step along the axis moves on that dim.

    friend bool operator==(const Step&, const Step&) = default;
  };

  Shape origin;             ///< The position of the element at which all axes are 0.
  std::vector<Step> steps;  ///< One for each axis.

  friend bool operator==(const AxisMap&, const AxisMap&) = default;
};

/// Elements that go from one tensor to another.
struct Move {
  const Entry* source = nullptr;
  Shape sizes;  ///< The length of each axis.
  AxisMap from;
  AxisMap to;
};

struct Rearrangement {
  EntryInfo info;
  TensorTraits traits;
  /// Together the moves fill the tensor. Their sources have its dtype, and have passed
  /// check_index().
  std::vector<Move> moves;
};

/// A stored chunk that would fall into more views than this is reshaped as it is read.
constexpr int64_t kMostViewsOfChunk = 256;

/// Adds an entry for each of `tensors` to `builder`, which shares the storage of `source`. It reads
/// the headers of the records that are cut. Throws DamagedError if one is damaged.
void add_rearranged(const StateDict& source, std::span<const Rearrangement> tensors,
                    const Runtime& runtime, StateDictBuilder& builder,
                    int64_t most_views = kMostViewsOfChunk);

}  // namespace shardkit
