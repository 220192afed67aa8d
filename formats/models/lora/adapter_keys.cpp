#include "formats/models/lora/adapter_keys.hpp"

#include <algorithm>

#include "lib/base/text.hpp"

namespace shardkit::models {
namespace {

using KeySteps = std::vector<std::string>;

/// PEFT keeps each of these in a dict that has the adapters' names as its keys.
bool holds_adapters_tensors(const std::string& step) {
  return step.starts_with("lora_") || step.starts_with("trainable_tokens_");
}

bool holds_models_tensors(const std::string& step) {
  return step == "base_layer" || step == "modules_to_save" || step == "original_module";
}

std::string join_without(KeySteps steps, KeySteps::difference_type first, int count) {
  steps.erase(steps.begin() + first, steps.begin() + first + count);
  return join(steps, ".");
}

void parse_tensor_of_adapter(const KeySteps& steps, KeySteps::const_iterator word, LoraKey& key) {
  std::span<const std::string> rest(word + 1, steps.end());
  if (!rest.empty() && rest[0] != "weight" && rest[0] != "bias") {
    key.adapter = rest[0];
    key.saved_key = join_without(steps, word + 1 - steps.begin(), 1);
    rest = rest.subspan(1);
  }
  const bool is_weight = rest.size() == 1 && rest[0] == "weight";
  key.is_of_embedding = *word == "lora_embedding_A" || *word == "lora_embedding_B";
  if (key.is_of_embedding ? rest.empty() : is_weight && (*word == "lora_A" || *word == "lora_B")) {
    key.tensor = word->ends_with('A') ? LoraTensor::a : LoraTensor::b;
  } else if (*word == "lora_magnitude_vector" && (is_weight || rest.empty())) {
    key.tensor = LoraTensor::magnitude;
    key.saved_key = key.module + "." + *word;
  } else {
    key.tensor = LoraTensor::other;
  }
}

void parse_tensor_of_model(const KeySteps& steps, KeySteps::const_iterator word, LoraKey& key) {
  const bool is_saved = *word == "modules_to_save" && steps.end() - word > 2;
  key.model_key = without_base_layers(join_without(steps, word - steps.begin(), is_saved ? 2 : 1));
  if (is_saved) {
    key.tensor = LoraTensor::saved;
    key.adapter = word[1];
    key.saved_key = key.model_key;
  } else {
    key.tensor = *word == "base_layer" ? LoraTensor::base_layer : LoraTensor::original;
  }
}

}  // namespace

LoraKey parse_lora_key(const std::string& key) {
  const KeySteps steps = split(key, '.');
  // What lies around the PEFT model may have any name, such as "lora_model".
  auto first = std::ranges::find(steps, "base_model");
  if (first == steps.end()) first = steps.begin();
  auto word = std::find_if(first, steps.end(), holds_adapters_tensors);
  const bool is_of_adapter = word != steps.end();
  if (!is_of_adapter) word = std::find_if(first, steps.end(), holds_models_tensors);
  if (word == steps.end()) return {.saved_key = key, .model_key = key};
  LoraKey parsed{.module = join(std::span(steps.begin(), word), "."), .saved_key = key};
  (is_of_adapter ? parse_tensor_of_adapter : parse_tensor_of_model)(steps, word, parsed);
  return parsed;
}

std::string without_base_layers(const std::string& name) {
  KeySteps steps = split(name, '.');
  std::erase(steps, "base_layer");
  return join(steps, ".");
}

}  // namespace shardkit::models
