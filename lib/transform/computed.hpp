/// Tensors whose elements are made from other tensors as they are read.
///
/// Each function adds a computed record to `builder`, which shares the storage of the inputs' state
/// dict. It returns an entry that has not been added, with the first input's key and path, and with
/// one chunk that has a view of its own. The entry is unusable if an input is. Inputs that do not
/// fit throw Error.
#pragma once

#include "lib/state_dict/builder.hpp"

namespace shardkit {

/// All of a record that the caller has set up.
[[nodiscard]] Entry in_place_of_first_input(StateDictBuilder& builder, ComputedRecord record);

/// The elements of `input` in a castable `dtype` that is at least as wide, and so holds them all.
[[nodiscard]] Entry widened(StateDictBuilder& builder, Entry input, DType dtype);

/// The elements of `input`, in row-major order, under another shape.
[[nodiscard]] Entry reshaped(StateDictBuilder& builder, Entry input, Shape shape);

/// The last two dims of the float8 `weights` are cut in blocks of `block`, of which the last may be
/// partial. `scales` has a factor for each, in float32, bfloat16, float16 or float8_e8m0fnu, whose
/// bits may be stored as uint8. The product is taken in float32, and rounded once to the castable
/// `dtype`.
[[nodiscard]] Entry dequantized_blocks(StateDictBuilder& builder, Entry weights, Entry scales,
                                       Shape block, DType dtype);

/// Decodes uint8 `blocks` [..., G, 16] and uint8 `scales` [..., G], as Mxfp4Decoder describes them,
/// to [..., G * 32] of the castable `dtype`.
[[nodiscard]] Entry dequantized_mxfp4(StateDictBuilder& builder, Entry blocks, Entry scales,
                                      DType dtype);

/// A tensor whose bytes are all zero. It has no nesting path.
[[nodiscard]] Entry zeros(StateDictBuilder& builder, EntryInfo info);

}  // namespace shardkit
