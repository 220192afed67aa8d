/// Finding the parameters in the flat arrays that the ranks saved.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "formats/deepspeed/saved_job.hpp"
#include "lib/state_dict/builder.hpp"

namespace shardkit::deepspeed {

/// The master weights of one group, or one state of its optimizer.
struct FlatArray {
  struct Piece {
    int64_t length = 0;
    Chunk chunk;
  };

  std::string state;  ///< Empty for the master weights.
  DType dtype = DType::float32;
  /// By rank. A rank that lacks the array has an empty piece.
  std::vector<Piece> pieces;
  /// Some piece is not a tensor of one dim and of that dtype.
  bool is_irregular = false;
};

/// Adds an entry for each parameter of the group. If the lengths of the pieces fit no layout, it
/// adds none and returns false.
[[nodiscard]] bool place_array(StateDictBuilder& builder, const SavedJob& job,
                               const FlatGroup& group, const FlatArray& array, bool uses_muon);

}  // namespace shardkit::deepspeed
