#include "formats/models/tied_head.hpp"

#include "formats/models/expression.hpp"
#include "formats/models/values.hpp"
#include "lib/base/errors.hpp"
#include "lib/transform/select.hpp"

namespace shardkit::models {
namespace {

constexpr std::string_view kHead = "lm_head.weight";

}  // namespace

bool is_tied_head(std::string_view name, const Json& config) {
  return name == kHead && is_true(config.value("tie_word_embeddings", Json()));
}

StateDict without_tied_head(StateDict model, const Json& config, const Runtime& runtime) {
  const Entry* head = model.find(kHead);
  if (head == nullptr || !is_tied_head(kHead, config)) return model;
  std::vector<const Entry*> alike{head};
  for (const Entry& entry : model.entries()) {
    if (&entry == head || entry.shape != head->shape) continue;
    if (have_same_bits(model, entry, *head, runtime)) {
      return select_keys(model, [](const std::string& key) { return key != kHead; });
    }
    alike.push_back(&entry);
  }
  // For some models transformers 5 always writes a tie, and marks the untied ones in this way.
  if (config.value("scale_decoder_outputs", Json()) == false) return model;
  require_undamaged(model, alike, runtime);
  throw_cannot_run(
      "the config disagrees with the checkpoint: it sets tie_word_embeddings, and {} is tied to no "
      "other weight",
      kHead);
}

}  // namespace shardkit::models
