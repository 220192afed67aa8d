/// Which of a source's other files belong in the model folder that is made of it.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "formats/hugging_face/names.hpp"
#include "lib/state_dict/state_dict.hpp"

namespace shardkit::hugging_face {

/// By the names that they would have in a model folder.
using SourceFiles = std::map<std::string, DataFile>;

/// Gives a part's side files the names that they would have in a model folder.
[[nodiscard]] SourceFiles as_in_model_folder(std::span<const DataFile> side_files);

/// All of `files` but training state and other copies of the weights, which `library` loads.
[[nodiscard]] std::vector<DataFile> files_that_go_along(const StateDict& source,
                                                        const SourceFiles& files, Library library);

}  // namespace shardkit::hugging_face
