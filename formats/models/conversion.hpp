/// The two forms of a transformers model: the tensors that it has in memory, which a training job
/// saves, and those in its files. In each Correspondence here, `stored` is the form in memory.
#pragma once

#include "formats/models/correspondence.hpp"
#include "lib/state_dict/state_dict.hpp"

namespace shardkit::models {

/// What from_pretrained makes of the tensors of a folder. `hf` is all of `saved`, in its order. A
/// tensor that needs no conversion, or whose group lacks a member, is linked unchanged.
[[nodiscard]] Correspondence conversion_on_load(const Json& config,
                                                std::span<const NamedTensor> saved);

/// What save_pretrained writes for a new model. `stored` is all of `in_memory`, in its order. A
/// tensor that is in a saved form already is linked unchanged.
[[nodiscard]] Correspondence conversion_on_save(const Json& config,
                                                std::span<const NamedTensor> in_memory);

/// The tensors of `saved` in the form that they have in memory, as views.
[[nodiscard]] StateDict as_in_memory(const StateDict& saved, const Json& config,
                                     const Runtime& runtime);

}  // namespace shardkit::models
