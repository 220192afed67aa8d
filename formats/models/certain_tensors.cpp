#include "formats/models/certain_tensors.hpp"

#include <algorithm>

#include "lib/base/errors.hpp"
#include "lib/base/text.hpp"
#include "lib/format/frameworks.hpp"

namespace shardkit::models {
namespace {

/// The layers that have a tensor, by their names with the numbers blanked.
using LayersByPattern = std::map<std::string, std::set<std::string>, std::less<>>;

/// The last layer of a list may be one for multi-token prediction, which has other tensors.
bool is_own_layer(const std::string& layer, const Architecture& architecture,
                  const LoadedTensors& loaded) {
  if (architecture.layer_counts().contains(layer.substr(0, layer.rfind('.')))) {
    return !architecture.lacks_module(layer);
  }
  return !loaded.has_others_in(layer);
}

LayersByPattern find_stored_layers(const Architecture& architecture, const LoadedTensors& loaded) {
  LayersByPattern layers;
  for (const auto& tensor : loaded.known) {
    const std::string& name = tensor.first;
    for (size_t dot = name.find('.'); dot != name.npos; dot = name.find('.', dot + 1)) {
      if (dot == 0 || !is_digit(name[dot - 1])) continue;
      const std::string module = name.substr(0, dot);
      const std::string pattern = with_numbers_blanked(module);
      if (!pattern.ends_with('#') || layers[pattern].contains(module)) continue;
      if (!is_own_layer(module, architecture, loaded)) break;
      layers[pattern].insert(module);
    }
  }
  return layers;
}

}  // namespace

StatedShapes tensors_by_constructors(const Architecture& architecture,
                                     const LoadedTensors& loaded) {
  LayersByPattern layers = find_stored_layers(architecture, loaded);
  StatedShapes wanted;
  for (const auto& [pattern, dims] : architecture.certain_tensors()) {
    const size_t number = pattern.rfind('#');
    if (number == pattern.npos) {
      wanted.emplace(pattern, dims);
      continue;
    }
    for (const std::string& layer : layers[pattern.substr(0, number + 1)]) {
      wanted.emplace(layer + pattern.substr(number + 1), dims);
    }
  }
  return wanted;
}

ShapesByName tensors_by_family_rules(const Json& config, const Architecture& architecture) {
  // Parsing the mappings takes longer than all the rest of the check.
  const std::string type = dump_json(model_type_of(config));
  const auto mentions_type = [&](const BuiltInFile& file) {
    return file.text.find(type) != file.text.npos;
  };
  if (std::ranges::none_of(built_in_mappings(), mentions_type)) return {};
  const ModelSettings settings{.config = with_defaults(config)};
  for (const Mapping& mapping : built_in_families()) {
    if (std::ranges::count(mapping.model_types, model_type_of(config)) == 0) continue;
    for (const Framework& framework : mapping.frameworks) {
      if (framework.keeps_the_rest || framework.dialects.empty()) continue;
      const Dialect& dialect = framework.dialects.back();
      Scope scope(mapping, framework, dialect, settings);
      std::vector<NamedTensor> tensors;
      if (refusal_of([&] { tensors = apply_config(framework, dialect, scope).hf; })) continue;
      return LoadedTensors(tensors, config, architecture).known;
    }
  }
  return {};
}

}  // namespace shardkit::models
