/// Values that each rank keeps for itself, such as its random state, in a file of sharded tensors.
/// Rank 0's has the plain key, and rank R's, if it differs, has the key "@R.KEY".
#pragma once

#include <map>
#include <optional>
#include <string>

#include "formats/torch_save/archive.hpp"
#include "formats/torch_save/flatten.hpp"

namespace shardkit::rank_files {

[[nodiscard]] NestingPath path_of_own_value(const NestingPath& path, int rank);

/// The KEY of "@R.KEY"; nothing for any other key.
[[nodiscard]] std::optional<std::string> plain_key_of_own_value(const std::string& key);

/// Tells a rank's own values from copies of rank 0's. It must see rank 0's file first.
class OwnValueFinder {
 public:
  /// The path that the leaf's entry is to have. The leaf holds no sharded tensor.
  [[nodiscard]] NestingPath path_for(torch_save::Archive& archive, const torch_save::Leaf& leaf,
                                     int rank);

 private:
  std::map<std::string, std::string> first_digests_;
};

}  // namespace shardkit::rank_files
