/// The files of an export: what its weights are called, and which of the source's side files come
/// along.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "formats/hugging_face/file_names.hpp"
#include "formats/hugging_face/model_files.hpp"

namespace shardkit::hugging_face {

[[nodiscard]] SourceFiles by_name(std::span<const DataFile> files);

struct ExportedFiles {
  std::vector<DataFile> files;
  /// As CopyPlan::side_file_reasons.
  std::map<std::string, std::string> reasons;
  /// The files that stay behind though the model may need them, by their names.
  std::map<std::string, ForeignFile> missed;
  /// The secrets that were taken out, each as its file's name and its key.
  std::vector<std::string> secrets;
};

/// The side files that an export brings: those that the model is made of, without their secrets,
/// and no other copy of the weights. `library` is the one that will load the export.
[[nodiscard]] ExportedFiles files_that_go_along(const StateDict& source, const SourceFiles& files,
                                                Library library);

/// The names under which a model's library will look for the export.
struct OutputNames {
  Library library = Library::transformers;
  /// The index, or the one file where the loader takes no index.
  std::string weights;
  /// The file that the loader needs beside the weights; empty if it needs none.
  std::string config;
  /// The loader is known to ask for the index. Otherwise weights that fit into one file get none.
  bool needs_index = false;
};

/// The names that `library` looks for beside this config.
[[nodiscard]] OutputNames names_for_config(const Readable& config, Library library);

[[nodiscard]] OutputNames choose_output_names(const StateDict& source, const SourceFiles& files);

}  // namespace shardkit::hugging_face
