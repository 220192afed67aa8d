#include "formats/hugging_face/output_names.hpp"

#include <algorithm>

#include "formats/hugging_face/config.hpp"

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

OutputNames choose_output_names(const Checkpoint& source, const SourceFiles& files) {
  const std::vector<std::string>& read_through = source.origin().index_files;
  const std::string first_file = read_through.empty() ? "" : read_through[0];
  const Library by_name = library_of_file(first_file);
  const Library library = by_name != Library::unknown ? by_name : library_by_config(files);
  std::string stem = stem_of(library);
  if (library == Library::peft) return {library, stem + ".safetensors", kAdapterConfig};
  if (library == Library::diffusers_lora) return {library, stem + ".safetensors", ""};
  // sentence-transformers reads a static embedding by itself, from one file.
  if (mentions(content_of(files, kModuleList), "StaticEmbedding\""))
    return {library, stem + ".safetensors", ""};

  const std::optional<std::string> named = weights_named_by(content_of(files, kModelConfig));
  if (named) return {library, *named, kModelConfig};
  // An index under another stem shows that some loader looks for that stem. A lone file's name
  // does not.
  const WeightsName parsed = parse_weights_name(first_file).value_or(WeightsName());
  if (by_name == Library::unknown && parsed.part == WeightsPart::index) stem = parsed.stem;
  return {library, stem + ".safetensors.index.json", kModelConfig};
}

}  // namespace shardkit::hugging_face
