/// DCP spells every dict key as text. Its own loader does not mind, but an optimizer that gets its
/// state from a torch.save file silently ignores what lies under "0" in place of 0.
#pragma once

#include "formats/torch_save/nesting.hpp"
#include "lib/format/format.hpp"

namespace shardkit::torch_save {

/// Gives the keys in `nest`, which holds all of the job's entries, their numbers back wherever it
/// is known that they were numbers. Those of which nothing is known are the loss `text-keys`.
void restore_number_keys(const WriteJob& job, Nest& nest, pickle::Document& document);

}  // namespace shardkit::torch_save
