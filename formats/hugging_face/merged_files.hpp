/// The files of an export that has a base: the step's own win, and the base supplies the rest.
#pragma once

#include "formats/hugging_face/base_model.hpp"

namespace shardkit::hugging_face {

/// All files but the weights for a state dict that was mapped to `base`, with `config` as the text
/// of the config. `side_files` are the step's. An adapter's folder gets no file of a whole model,
/// a merged model none of its adapter, and no model an adapter that lies beside the base.
[[nodiscard]] ExportedFiles files_of_step_and_base(const StateDict& weights, const BaseModel& base,
                                                   std::span<const DataFile> side_files,
                                                   std::string config);

}  // namespace shardkit::hugging_face
