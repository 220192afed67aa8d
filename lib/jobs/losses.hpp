/// Warnings of what a rewrite loses, whatever format it writes.
#pragma once

#include <span>

#include "lib/format/write_job.hpp"

namespace shardkit {

/// Whether the entry's key suggests that it is an optimizer's state.
[[nodiscard]] bool is_optimizer_state(const Entry& entry);

/// Names what the output will lack, or will hold that no longer agrees with the rest.
void warn_of_planned_losses(const WriteJob& job);

/// `losses` are by item of `plan`.
void warn_of_cast_losses(const CopyPlan& plan, std::span<const CastLosses> losses,
                         Findings& warnings);

}  // namespace shardkit
