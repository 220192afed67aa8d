/// The names under which a model's library will look for what is written.
#pragma once

#include <string>

#include "formats/hugging_face/other_files.hpp"

namespace shardkit::hugging_face {

struct OutputNames {
  Library library = Library::transformers;
  /// The index, or the one file where the loader takes no index.
  std::string weights;
  /// The file that the loader needs beside the weights; empty if it needs none.
  std::string config;
};

[[nodiscard]] OutputNames choose_output_names(const StateDict& source, const SourceFiles& files);

}  // namespace shardkit::hugging_face
