/// Lets a checkpoint be compared with its conversion, where that has the optimizer in another form.
#pragma once

#include <optional>

#include "lib/inventory/checkpoint.hpp"

namespace shardkit {

/// The part in its portable form, if it has one and `other` is in that form.
[[nodiscard]] std::optional<PartView> view_in_form_of(const Checkpoint& checkpoint,
                                                      const Part& part, const PartView& other,
                                                      const Runtime& runtime);

}  // namespace shardkit
