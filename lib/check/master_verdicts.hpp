/// What it means that some master weights do not round to their working copies.
#pragma once

#include <span>

#include "lib/state_dict/findings.hpp"

namespace shardkit {

/// A box within one chunk of a master weight.
struct MasterTask {
  ChunkRef master;
  const Entry* working = nullptr;
  Box box;
};

enum class Rounds : std::uint8_t {
  /// The working copy is equal, but all one value. Zeros and ones are alike in any two saves.
  trivially,
  exactly,
  otherwise,
};

/// For working copies that lie in one file of their own. If some ranks' master weights round to
/// them exactly, it gives a `mixed-saves` for the file of each rank whose weights do not, and one
/// for the working copies' file if only some of such a rank's do not. Any other difference is one
/// `unlike-master`.
[[nodiscard]] Findings judge_masters_by_rank(const StateDict& pairs,
                                             std::span<const MasterTask> tasks,
                                             std::span<const Rounds> results);

/// For working copies that prove a placement, and lie in any files. A wrong placement shows in all
/// of a parameter and its like in the other layers, and weights that lag show everywhere: those are
/// one `unlike-master`. What shows in only some chunks is a `mixed-saves` for the files that they
/// have in common.
[[nodiscard]] Findings judge_placed_masters(const StateDict& pairs,
                                            std::span<const MasterTask> tasks,
                                            std::span<const Rounds> results, bool may_lag);

}  // namespace shardkit
