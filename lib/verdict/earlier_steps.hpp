/// What a step lacks, as the steps just before it in its run show.
#pragma once

#include <optional>
#include <set>
#include <span>

#include "lib/inventory/inventory.hpp"

namespace shardkit {

/// What is kept of a step that is sound by itself, to hold the later ones to.
struct KnownStep {
  Inventory inventory;
  bool has_floating_weights = false;
  bool has_optimizer = false;
  bool has_rank_hole = false;
  std::set<std::string> parts_with_parameters;
};

struct Lack {
  enum class Weight : std::uint8_t {
    sure,
    in_doubt,  ///< A job that has changed, or a file that no job needs, would explain it as well.
    remark,    ///< It is most likely an export, or the work of another job.
  };

  Finding finding;
  Weight weight = Weight::sure;
};

/// The weightiest thing that `step` lacks. `earlier` has the nearest step first. An optimizer's
/// state and an end marker are needed if any of those steps has them. People add files to steps, so
/// all else is needed only if the nearest two whole steps have it.
[[nodiscard]] std::optional<Lack> find_lack(const KnownStep& step,
                                            std::span<const KnownStep* const> earlier);

/// The index of the earlier step that may take the place of one that `step` has lost, as a path.
/// It can only fit if the data files have the same names and sizes.
[[nodiscard]] std::optional<std::string> find_index_that_may_fit(const Inventory& step,
                                                                 const std::string& lost_index,
                                                                 const Inventory& earlier);

}  // namespace shardkit
