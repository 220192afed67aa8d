/// How the job that saved a part had divided its model.
#pragma once

#include <optional>
#include <set>

#include "formats/megatron/common_state.hpp"
#include "lib/base/json.hpp"

namespace shardkit::megatron {

struct Parallelism {
  int64_t tp = 1;
  int64_t pp = 1;
  int64_t virtual_pp = 1;
  int64_t ep = 1;
  int64_t expert_tp = 1;
  /// The stages without parameters. Stages count through the virtual ones, with PP fastest.
  std::set<int64_t> empty_stages;
};

/// The job's settings by their names: its `args`, or else the config that it saved in or above
/// `folder`. Throws Error if it has neither.
[[nodiscard]] Json find_settings(const CommonState& common, const Folder& folder);

/// Throws Error if a size is missing or wrong.
[[nodiscard]] Parallelism parallelism_of(const Json& settings);

/// The attributes of a namespace, as far as they are numbers, text, flags or lists of those. Any
/// other value gives null.
[[nodiscard]] Json plain_attributes(pickle::Value args);

}  // namespace shardkit::megatron
