#include "formats/models/lora/tied_tensors.hpp"

#include <algorithm>

#include "formats/models/architecture.hpp"
#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"

namespace shardkit::models {
namespace {

constexpr const char* kTiesEmbeddings = "tie_word_embeddings";

/// A config may tie for itself, or for the text model in it.
Json with_ties_off(Json config) {
  config[kTiesEmbeddings] = false;
  for (Json& nested : config) {
    if (nested.is_object() && nested.contains(kTiesEmbeddings)) nested[kTiesEmbeddings] = false;
  }
  return config;
}

TiedNames ties_of_class(const Architecture& tied, const Json& config,
                        const TensorsByName& tensors) {
  std::vector<std::string> copies = Architecture::of(with_ties_off(config)).value_or(tied).untied();
  // Some classes tie whatever the config says.
  copies.push_back(std::string(kOutputLayer) + ".weight");
  for (const auto& tensor : tensors) copies.push_back(tensor.first);
  // A classifier has the config of a language model, but not its head.
  const bool has_usual_head = tied.knows_class() || config.value("architectures", Json()).empty();
  const BodyPrefix bare{.removed = tied.body_prefix() + "."};
  TiedNames ties;
  for (const std::string& copy : copies) {
    const std::optional<std::string> original = tied.tied_to(copy);
    if (!original || (!has_usual_head && !tensors.contains(copy))) continue;
    const std::string name = bare.name_in(tensors, *original);
    if (tensors.contains(name)) {
      ties.emplace(copy, name);
    } else if (tensors.contains(copy)) {
      ties.emplace(copy, *original);
    }
  }
  return ties;
}

/// Where the class is unknown, the embedding is the one other matrix with a row for each token.
TiedNames tie_of_output_layer(const Json& config, const TensorsByName& tensors) {
  if (with_defaults(config).value(kTiesEmbeddings, Json()) != true) return {};
  const std::string head = std::string(kOutputLayer) + ".weight";
  const Json tokens = config.value("vocab_size", Json());
  std::vector<std::string> tables;
  for (const auto& [name, entry] : tensors) {
    if (name != head && entry.shape.size() == 2 && tokens == entry.shape[0]) tables.push_back(name);
  }
  if (tables.size() > 1) {
    std::erase_if(tables,
                  [](const std::string& name) { return std::ranges::any_of(name, is_digit); });
  }
  if (tables.size() != 1) return {};
  return {{head, tables[0]}};
}

}  // namespace

TiedNames find_ties(const Json& config, const TensorsByName& tensors) {
  const std::optional<Architecture> architecture = Architecture::of(config);
  return architecture ? ties_of_class(*architecture, config, tensors)
                      : tie_of_output_layer(config, tensors);
}

Json without_tie(Json config, const TiedNames& ties, const std::string& copy) {
  // In T5 and its like, the tie also scales the decoder's outputs.
  if (ties.size() > 1 || with_defaults(config).value("is_encoder_decoder", Json()) == true) {
    throw_cannot_run(
        "the adapter makes {} differ from {}, and this model cannot undo only that tie; leave out "
        "--model to export the adapter",
        quote(copy), quote(ties.at(copy)));
  }
  return with_ties_off(std::move(config));
}

}  // namespace shardkit::models
