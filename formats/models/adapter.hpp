/// LoRA state, as an adapter that PEFT loads or merged into its base.
#pragma once

#include "formats/hugging_face/base_model.hpp"
#include "formats/models/accounting.hpp"

namespace shardkit::models {

/// The adapter in `selected`, under the names that PEFT saves. Nothing if it holds no adapter.
[[nodiscard]] std::optional<StateDict> view_as_adapter(const StateDict& selected,
                                                       const ModelRequest& request);

/// The whole model with the adapter in `selected` merged into it, under the names that it has in
/// memory. What `selected` lacks comes from `base`. Nothing if it holds no adapter. If the adapter
/// unties the output layer, base_model_of() the result has the config that says so.
[[nodiscard]] std::optional<StateDict> merge_adapter(const StateDict& selected,
                                                     const hugging_face::BaseModel& base,
                                                     const ModelRequest& request,
                                                     Accounts& accounts);

}  // namespace shardkit::models
