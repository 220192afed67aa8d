#include "formats/hugging_face/output_names.hpp"

#include <algorithm>

#include "formats/hugging_face/config.hpp"
#include "formats/safetensors/safetensors.hpp"

namespace shardkit::hugging_face {
namespace {

/// Null if there is no such file.
const Readable* content_of(const SourceFiles& files, const std::string& name) {
  const auto found = files.find(name);
  return found == files.end() ? nullptr : found->second.content.get();
}

/// For a source whose own name tells nothing, such as a model that was resharded to DCP.
Library library_by_config(const SourceFiles& files) {
  if (is_diffusers_config(content_of(files, kModelConfig))) return Library::diffusers;
  const bool has_adapter_file = std::any_of(files.begin(), files.end(), [](const auto& file) {
    return library_of_file(file.first) == Library::peft;
  });
  const bool is_adapter =
      files.contains(kAdapterConfig) && !files.contains(kModelConfig) && !has_adapter_file;
  return is_adapter ? Library::peft : Library::transformers;
}

}  // namespace

OutputNames choose_output_names(const StateDict& source, const SourceFiles& files) {
  const std::vector<std::string>& read_through = source.origin().index_files;
  const std::string first_file = read_through.empty() ? "" : read_through[0];
  const Library by_name = library_of_file(first_file);
  // Weights under transformers' name may be an earlier export of a model that diffusers must load.
  const bool is_misnamed =
      by_name == Library::transformers && is_diffusers_config(content_of(files, kModelConfig));
  const Library library =
      by_name == Library::unknown || is_misnamed ? library_by_config(files) : by_name;
  std::string stem = stem_of(library);
  if (library == Library::peft) return {library, stem + ".safetensors", kAdapterConfig};
  if (library == Library::diffusers_lora) return {library, stem + ".safetensors", ""};
  // sentence-transformers reads a static embedding by itself, from one file.
  if (mentions(content_of(files, kModuleList), "StaticEmbedding\"")) {
    return {library, stem + ".safetensors", ""};
  }

  const std::optional<std::string> named = weights_named_by(content_of(files, kModelConfig));
  if (named) return {library, *named, kModelConfig};
  // Another stem in a folder shows that some loader looks for it, unless there is a config whose
  // library would not. A file that was named by itself may be called anything.
  const WeightsName parsed = parse_weights_name(first_file).value_or(WeightsName());
  const bool is_folders_own = !source.origin().is_single_file && !parsed.stem.empty() &&
                              !safetensors::rank_of_shard(first_file);
  if (by_name == Library::unknown &&
      (parsed.part == WeightsPart::index || (is_folders_own && !files.contains(kModelConfig)))) {
    stem = parsed.stem;
  }
  return {library, stem + ".safetensors.index.json", kModelConfig};
}

}  // namespace shardkit::hugging_face
