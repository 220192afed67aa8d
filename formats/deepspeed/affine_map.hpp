/// How AutoTP cut each parameter. It saves that in `universal_checkpoint_info`, as blocks that each
/// have an offset and strides in the whole parameter and in one rank's share.
#pragma once

#include <map>
#include <span>
#include <string>

#include "formats/pickle/value.hpp"
#include "lib/format/joiner.hpp"

namespace shardkit::deepspeed {

class AffineMaps {
 public:
  /// `root` is a model file's, and must outlive this. Throws Error if it has no maps.
  explicit AffineMaps(pickle::Value root);

  [[nodiscard]] bool has(const std::string& parameter) const { return maps_.contains(parameter); }

  /// Sets the shape and the blocks of `joined` by the parameter's map. `shares` has an entry for
  /// each rank, whose number is that of its piece. Throws Error if the map does not describe them.
  void place(const std::string& parameter, std::span<const Entry* const> shares,
             JoinedEntry& joined) const;

 private:
  std::map<std::string, pickle::Value> maps_;
  std::map<std::string, pickle::Value> reasons_;  ///< Why AutoTP could give no map.
};

}  // namespace shardkit::deepspeed
