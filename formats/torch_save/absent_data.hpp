/// Tensors whose values are not in the file that names them.
#pragma once

#include <span>

#include "formats/torch_save/importer.hpp"

namespace shardkit::torch_save {

/// Adds one `no-data` warning, whose scope is the leaves that are or hold meta tensors.
void report_meta_tensors(StateDictBuilder& builder, Importer& importer,
                         std::span<const Leaf> leaves);

/// Whether `value` is a DTensor or ShardedTensor, or has one anywhere inside it.
[[nodiscard]] bool holds_sharded_tensor(Archive& archive, pickle::Value value);

/// For a file that is read without those of other ranks: adds a `gap` for each leaf that is or
/// holds a DTensor or ShardedTensor of which the file has only a part.
void report_partial_tensors(StateDictBuilder& builder, Importer& importer,
                            std::span<const Leaf> leaves);

}  // namespace shardkit::torch_save
