/// Takes one rank's pickled state apart for compare_ranks(). It goes deeper than flatten(), into
/// tuples and objects too, so that a random state is told from a position that lies beside it.
#pragma once

#include <set>

#include "formats/torch_save/nesting.hpp"
#include "lib/format/per_rank_state.hpp"

namespace shardkit::torch_save {

/// Adds `value`, which is of the archive, or else its parts under longer keys. Throws Fault.
void list_own_values(Archive& archive, const std::string& key, pickle::Value value,
                     OwnValues& values);

/// The same for each of the archive's leaves that has one of `keys`.
void list_own_values(Archive& archive, std::span<const Leaf> leaves,
                     const std::set<std::string>& keys, OwnValues& values);

/// The values of a whole torch.save file or plain pickle; nothing for any other file.
[[nodiscard]] std::optional<OwnValues> decode_own_values(
    const std::shared_ptr<const Readable>& file);

}  // namespace shardkit::torch_save
