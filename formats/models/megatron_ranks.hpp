/// Which rank of a Megatron job saved each of its legacy files, `mp_rank_TT[_PPP][_EEE]`.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "lib/base/json.hpp"
#include "lib/format/joiner.hpp"

namespace shardkit::models {

/// The numbers in the name of a legacy file's folder; empty for any other file.
[[nodiscard]] std::vector<int64_t> numbers_of_legacy_file(const std::string& file);

struct ParallelSizes {
  /// Takes them from the job's `args`. Throws Error if one is no size.
  explicit ParallelSizes(const Json& args);

  int64_t tensor = 1;
  int64_t pipeline = 1;
  int64_t expert = 1;
  int64_t expert_tensor = 1;  ///< The number of ranks that each expert is cut over.
};

struct ParallelRank {
  int64_t tensor = 0;
  int64_t pipeline = 0;
  int64_t expert = 0;
};

/// The rank of each piece. Throws DamagedError if a job of these sizes saves a file that is not
/// among the pieces, and Error if it could not have saved one that is.
[[nodiscard]] std::vector<ParallelRank> ranks_of_pieces(std::span<const ModelPiece> pieces,
                                                        const ParallelSizes& sizes);

}  // namespace shardkit::models
