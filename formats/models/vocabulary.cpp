#include "formats/models/vocabulary.hpp"

#include <algorithm>

namespace shardkit::models {
namespace {

constexpr const char* kVocabularySize = "vocab_size";

}  // namespace

std::optional<int64_t> vocabulary_size_of(const Json& config) {
  if (config.contains("text_config")) {
    if (const std::optional<int64_t> size = vocabulary_size_of(config["text_config"])) return size;
  }
  if (!config.contains(kVocabularySize) || !config[kVocabularySize].is_number_integer()) {
    return std::nullopt;
  }
  return config[kVocabularySize].get<int64_t>();
}

void set_vocabulary_size(Json& config, int64_t size) {
  const std::optional<int64_t> old_size = vocabulary_size_of(config);
  if (config.contains("text_config") && vocabulary_size_of(config["text_config"])) {
    config["text_config"][kVocabularySize] = size;
  }
  if (old_size && config.value(kVocabularySize, Json()) == *old_size)
    config[kVocabularySize] = size;
}

std::optional<int64_t> find_new_vocabulary_size(const StateDict& model,
                                                std::span<const NamedTensor> tensors,
                                                int64_t old_size) {
  std::optional<int64_t> size;
  for (const NamedTensor& tensor : tensors) {
    const Entry* entry = model.find(tensor.names[0]);
    if (entry == nullptr || entry->shape == tensor.shape) continue;
    const bool differs_only_in_rows =
        entry->shape.size() == tensor.shape.size() &&
        std::equal(tensor.shape.begin() + 1, tensor.shape.end(), entry->shape.begin() + 1);
    if (!differs_only_in_rows || tensor.shape[0] != old_size || entry->shape[0] == 0 ||
        entry->shape[0] != size.value_or(entry->shape[0])) {
      return std::nullopt;
    }
    size = entry->shape[0];
  }
  // A half or a quarter of the rows is what one tensor-parallel rank has.
  return size && old_size % *size == 0 ? std::nullopt : size;
}

}  // namespace shardkit::models
