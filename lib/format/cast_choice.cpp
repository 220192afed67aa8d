#include "lib/format/cast_choice.hpp"

#include <algorithm>

#include "lib/format/entry_roles.hpp"
#include "lib/numeric/cast.hpp"

namespace shardkit {

bool Cast::can_reach(const Entry& entry) {
  // A count, such as Adam's step, would stop growing in a narrower type.
  return entry.is_tensor && is_castable(entry.dtype) && !entry.shape.empty() &&
         !tells_progress(entry);
}

Spared Cast::reason_to_spare(const Entry& entry) const {
  switch (role_apart_from_rank(entry)) {
    case EntryRole::optimizer_state: return Spared::optimizer_state;
    case EntryRole::training_state: return Spared::training_state;
    case EntryRole::scale: return Spared::scale;
    default: return entry.traits().is_kept_in_float32 ? Spared::float32 : Spared::no;
  }
}

DType Cast::dtype_of(const Entry& entry) const {
  if (!dtype || !can_reach(entry)) return entry.dtype;
  return includes_spared || reason_to_spare(entry) == Spared::no ? *dtype : entry.dtype;
}

bool Cast::changes(const StateDict& state_dict) const {
  return std::ranges::any_of(state_dict.entries(),
                             [&](const Entry& entry) { return dtype_of(entry) != entry.dtype; });
}

bool Cast::reaches_weights_of(const StateDict& state_dict) const {
  return dtype && std::ranges::any_of(state_dict.entries(), [&](const Entry& entry) {
           return can_reach(entry) && reason_to_spare(entry) == Spared::no;
         });
}

Cast cast_of(const WriteOptions& options) {
  return {options.dtype, options.dtype && allows(options, "narrowed-state")};
}

}  // namespace shardkit
