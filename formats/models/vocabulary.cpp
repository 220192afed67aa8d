#include "formats/models/vocabulary.hpp"

#include <array>

#include "lib/base/name.hpp"
#include "lib/base/text.hpp"

namespace shardkit::models {
namespace {

constexpr const char* kVocabularySize = "vocab_size";
/// The members in which a config may keep that of its language model.
constexpr std::array kTextParts = {"text_config", "decoder"};

}  // namespace

std::optional<int64_t> vocabulary_size_of(const Json& config) {
  for (const char* part : kTextParts) {
    if (!config.contains(part)) continue;
    if (const std::optional<int64_t> size = vocabulary_size_of(config[part])) return size;
  }
  if (!config.contains(kVocabularySize) || !config[kVocabularySize].is_number_integer()) {
    return std::nullopt;
  }
  return config[kVocabularySize].get<int64_t>();
}

void set_vocabulary_size(Json& config, int64_t size) {
  const std::optional<int64_t> old_size = vocabulary_size_of(config);
  for (const char* part : kTextParts) {
    if (config.contains(part) && vocabulary_size_of(config[part])) {
      config[part][kVocabularySize] = size;
    }
  }
  if (old_size && config.value(kVocabularySize, Json()) == *old_size) {
    config[kVocabularySize] = size;
  }
}

std::optional<int64_t> find_new_vocabulary_size(const StateDict& model,
                                                std::span<const NamedTensor> tensors,
                                                int64_t old_size) {
  std::optional<int64_t> size;
  for (const NamedTensor& tensor : tensors) {
    const Entry* entry = model.find(tensor.names[0]);
    if (entry == nullptr) continue;
    if (entry->shape.size() != tensor.shape.size()) return std::nullopt;
    for (size_t dim = 0; dim < tensor.shape.size(); ++dim) {
      const int64_t length = entry->shape[dim];
      if (length == tensor.shape[dim]) continue;
      if (tensor.shape[dim] != old_size || length == 0 || length != size.value_or(length)) {
        return std::nullopt;
      }
      size = length;
    }
  }
  // A half or a quarter of the rows is what one tensor-parallel rank has.
  return size && old_size % *size == 0 ? std::nullopt : size;
}

void require_no_bias_for(const StateDict& model, int64_t old_size) {
  std::vector<std::string> biases;
  for (const Entry& entry : model.entries()) {
    if (!entry.key.ends_with("bias") || volume(entry.shape) != old_size) continue;
    // The number is then also a width of the layers, and shows nothing.
    if (!Name(entry.key).numbers().empty()) return;
    biases.push_back(entry.key);
  }
  if (biases.empty()) return;
  throw_cannot_run(
      "the job has another number of tokens, but {} still has a value for each of the base's {}; "
      "give --model a base that was saved after resize_token_embeddings",
      quote(biases[0]), old_size);
}

std::vector<NamedTensor> tensors_with_token_rows(const StateDict& model,
                                                 const Architecture& architecture) {
  std::vector<NamedTensor> tensors;
  for (const auto& [name, rows] : architecture.vocabulary_rows()) {
    const Entry* entry = model.find(name);
    if (entry == nullptr || entry->shape.size() < 2) continue;
    tensors.push_back({.names = {name}, .shape = entry->shape});
    tensors.back().shape[0] = rows.size;
  }
  return tensors;
}

std::vector<NamedTensor> with_shapes_of(const StateDict& model, const WantedTensors& wanted) {
  std::vector<NamedTensor> saved = wanted.loading().hf;
  for (const Link& link : wanted.loading().links) {
    const NamedTensor& in_job = wanted.in_job(link);
    const Entry* entry = model.find(in_job.names[0]);
    if (entry != nullptr && saved[link.hf].shape == in_job.shape) {
      saved[link.hf].shape = entry->shape;
    }
  }
  return saved;
}

}  // namespace shardkit::models
