#include "formats/models/config_fit.hpp"

#include <algorithm>

#include "formats/models/conversion.hpp"
#include "formats/models/loaded_tensors.hpp"
#include "formats/models/value_checks.hpp"
#include "lib/base/codes.hpp"
#include "lib/base/errors.hpp"
#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"
#include "lib/numeric/cast.hpp"

namespace shardkit::models {
namespace {

/// Packed weights have names and shapes of their own. Some tools say nothing of them in the config.
bool looks_quantized(const StateDict& weights, const Json& config) {
  const std::string text = dump_json(config);
  const auto is_stated = [&](std::string_view member) {
    return text.find(fmt::format("\"{}\":{{", member)) != text.npos;
  };
  if (is_stated("quantization_config") || is_stated("compression_config")) return true;
  return std::ranges::any_of(weights.entries(), [](const Entry& entry) {
    return entry.is_tensor && entry.key.ends_with("weight") &&
           (!is_castable(entry.dtype) || element_bytes(entry.dtype) == 1);
  });
}

/// The tensors that a built-in family's rules give for the config. Empty if there are no such
/// rules, or if they cannot be applied to it.
std::vector<NamedTensor> tensors_by_family_rules(const Json& config) {
  const ModelSettings settings{.config = with_defaults(config)};
  for (const Mapping& mapping : built_in_families()) {
    if (std::ranges::count(mapping.model_types, model_type_of(config)) == 0) continue;
    for (const Framework& framework : mapping.frameworks) {
      if (framework.keeps_the_rest || framework.dialects.empty()) continue;
      const Dialect& dialect = framework.dialects.back();
      Scope scope(mapping, framework, dialect, settings);
      std::vector<NamedTensor> tensors;
      if (!refusal_of([&] { tensors = apply_config(framework, dialect, scope).hf; })) return tensors;
    }
  }
  return {};
}

/// The checks go from causes to symptoms, and the first that finds something ends them.
class FitJudge {
 public:
  FitJudge(const StateDict& weights, const Json& config, const Architecture& architecture)
      : config_(config),
        architecture_(architecture),
        loaded_(named_tensors_of(weights), config, architecture),
        is_quantized_(looks_quantized(weights, config)) {}

  std::vector<Finding> run() && {
    check_wrappers();
    if (!found_.empty() || !architecture_.holds_body()) return std::move(found_);
    if (loaded_.layers.empty()) check_that_names_load();
    if (!found_.empty() || loaded_.known.empty()) return std::move(found_);
    check_for_flat_tensors();
    if (found_.empty()) check_layer_counts();
    if (found_.empty() && !is_quantized_) check_vocabulary();
    if (found_.empty() && !is_quantized_ && !loaded_.layers.empty()) check_by_family_rules();
    check_for_towers();
    return std::move(found_);
  }

 private:
  void fault(std::string message) {
    found_.push_back(make_finding(Code::misfit, {.message = std::move(message)}));
  }

  void warn(std::string message) {
    fault(std::move(message));
    found_.back() = as_warning(found_.back());
  }

  void check_wrappers() {
    for (const std::string& name : loaded_.others) {
      const Unwrapped plain = unwrap_key(name);
      if (plain.library.empty()) continue;
      const std::optional<std::string> own = architecture_.loaded_as(plain.key);
      if (!own || loaded_.known.contains(*own)) continue;
      return fault(fmt::format(
          "from_pretrained would pass over keys such as {}, and leave those weights random. The "
          "model was saved inside the wrapper of {}; `shardkit convert --to hf` writes it under "
          "its own names",
          quote(name), plain.library));
    }
  }

  void check_that_names_load() {
    const SurplusPrefix prefix = find_surplus_prefix(loaded_.others, architecture_);
    if (prefix.count > loaded_.known.size()) {
      fault(fmt::format(
          "from_pretrained would pass over the keys that start with {}, and leave those weights "
          "random. A module that holds the model was saved in its place; `shardkit convert --to "
          "hf` takes the model out",
          quote(prefix.text)));
    } else if (architecture_.knows_class() && loaded_.known.empty() && !loaded_.others.empty()) {
      fault(fmt::format(
          "a model of the model_type {} has none of these names, such as {}, so from_pretrained "
          "would leave it random. They are a training framework's, which `shardkit convert --to "
          "hf` maps, or the config is of another model",
          quote(model_type_of(config_)), quote(loaded_.others[0])));
    }
  }

  void check_for_flat_tensors() {
    const auto is_flat = [](const auto& tensor) { return tensor.second.size() < 2; };
    bool has_flat_ones = std::ranges::all_of(loaded_.known, is_flat) && !loaded_.layers.empty();
    for (const auto& counted : architecture_.vocabulary_rows()) {
      const auto tensor = loaded_.known.find(counted.first);
      has_flat_ones = has_flat_ones || (tensor != loaded_.known.end() && is_flat(*tensor));
    }
    if (!has_flat_ones || is_quantized_) return;
    fault(fmt::format("its matrices are flat. They are one rank's shards, saved under FSDP or "
                      "ZeRO-3 without gathering; {}",
                      kExportTheShards));
  }

  void check_layer_counts() {
    for (const auto& [list, numbers] : loaded_.layers) {
      const StatedSize& count = architecture_.layer_counts().at(list);
      const int64_t first_absent = first_hole(numbers).value_or(std::ssize(numbers));
      if (first_absent < count.size) {
        fault(fmt::format(
            "the config has {} = {}, and there is no tensor of {}.{}, which from_pretrained would "
            "leave random. Only one pipeline stage was saved, or the config is of a deeper model",
            count.member, count.size, list, first_absent));
      } else if (first_absent > count.size && is_plain_layer(list, count.size)) {
        warn(fmt::format(
            "the config has {} = {}, so from_pretrained would drop the last {} of {}. If they "
            "were trained with the rest, set it to {}",
            count.member, count.size, count_of(first_absent - count.size, "layer"), list,
            first_absent));
      }
    }
  }

  /// A layer for multi-token prediction follows the model's own, and has further tensors.
  [[nodiscard]] bool is_plain_layer(const std::string& list, int64_t number) const {
    const std::string end = fmt::format("{}.{}.", split(list, '.').back(), number);
    return std::ranges::none_of(loaded_.others,
                                [&](const std::string& name) { return name.find(end) != name.npos; });
  }

  /// Serving only the language model is a use too, so this is no damage.
  void check_for_towers() {
    if (!architecture_.knows_class() || loaded_.layers.empty()) return;
    for (const auto& [list, count] : architecture_.layer_counts()) {
      if (loaded_.layers.contains(list) || count.size <= 0) continue;
      warn(fmt::format(
          "there is no tensor of {}, which from_pretrained would leave random. If the job never "
          "had that part, `shardkit convert --to hf --model BASE` takes it from the base",
          list));
    }
  }

  /// A folder may well hold the body alone, or with a head of its own, under the base's config.
  [[nodiscard]] bool must_have_head() const {
    const std::string body = architecture_.body_prefix() + ".";
    return architecture_.knows_class() && !loaded_.is_body_alone &&
           std::ranges::all_of(loaded_.others,
                               [&](const std::string& name) { return name.starts_with(body); });
  }

  void check_vocabulary() {
    const std::string body = architecture_.body_prefix() + ".";
    for (const auto& [name, rows] : architecture_.vocabulary_rows()) {
      const auto tensor = loaded_.known.find(name);
      if (tensor == loaded_.known.end()) {
        if (std::ranges::count(architecture_.untied(), name) == 0 || !must_have_head()) continue;
        fault(fmt::format(
            "there is no {}, and the config does not tie it, so from_pretrained would leave it "
            "random. If the job tied it to the embedding, set tie_word_embeddings",
            name));
      } else if (tensor->second[0] != rows.size &&
                 (architecture_.knows_class() || name.starts_with(body))) {
        return fault(fmt::format(
            "{} has {} rows, and the config has {} = {}, so from_pretrained refuses it. {}", name,
            tensor->second[0], rows.member, rows.size,
            tensor->second[0] > rows.size
                ? "Tokens or padding were added; set that member to the number of rows"
                : "It is one rank's share, or the config is of another model"));
      }
    }
  }

  void check_by_family_rules() {
    const LoadedTensors wanted(tensors_by_family_rules(config_), config_, architecture_);
    const std::string body = architecture_.body_prefix() + ".";
    std::vector<std::string> missing;
    std::vector<std::string> reshaped;
    for (const auto& [name, shape] : wanted.known) {
      const auto tensor = loaded_.known.find(name);
      if (tensor != loaded_.known.end()) {
        const bool is_judged = architecture_.knows_class() || name.starts_with(body);
        if (is_judged && tensor->second != shape) reshaped.push_back(name);
      } else if (must_be_stored(name)) {
        missing.push_back(name);
      }
    }
    if (!missing.empty()) {
      fault(fmt::format(
          "it lacks {}, which from_pretrained would leave random. The save dropped them as shared "
          "or frozen, or the config is of another model; {}",
          summarize_keys(missing), kExportTheShards));
    }
    if (!reshaped.empty()) {
      fault(fmt::format(
          "{} is {}, and the config makes it {}, so from_pretrained refuses it ({} in all). The "
          "config is of another model, or the tensors are one rank's shares",
          reshaped[0], format_shape(loaded_.known.at(reshaped[0])),
          format_shape(wanted.known.at(reshaped[0])), count_of(std::ssize(reshaped), "tensor")));
    }
  }

  /// The rules do not follow the switches for biases, and check_vocabulary() has judged the head.
  [[nodiscard]] bool must_be_stored(const std::string& name) const {
    if (name.ends_with(".bias") || architecture_.tied_to(name) ||
        std::ranges::count(architecture_.untied(), name) > 0) {
      return false;
    }
    // Either of two tied tensors may be the one that was saved.
    return std::ranges::none_of(architecture_.vocabulary_rows(), [&](const auto& other) {
      return architecture_.tied_to(other.first) == name && loaded_.known.contains(other.first);
    });
  }

  const Json& config_;
  const Architecture& architecture_;
  LoadedTensors loaded_;
  bool is_quantized_;
  std::vector<Finding> found_;
};

}  // namespace

std::optional<Finding> find_placeholders(const StateDict& weights) {
  std::vector<std::string> keys;
  for (const Entry& entry : weights.entries()) {
    // A matrix that truly has no rows keeps its other dim.
    if (entry.is_tensor && entry.shape == Shape{0} && entry.key.ends_with(".weight")) {
      keys.push_back(entry.key);
    }
  }
  if (keys.empty()) return std::nullopt;
  return make_finding(Code::misfit,
                      {.message = fmt::format("it has empty placeholders for {}. It was saved "
                                              "under ZeRO-3 or FSDP without gathering; {}",
                                              summarize_keys(keys), kExportTheShards)});
}

std::vector<Finding> judge_fit(const StateDict& weights, const Json& config) {
  if (model_type_of(config).empty()) return {};
  Json without_code = config;
  without_code.erase("auto_map");
  const std::optional<Architecture> architecture = Architecture::of(without_code);
  std::vector<Finding> findings;
  if (std::optional<Finding> placeholders = find_placeholders(weights)) {
    findings.push_back(std::move(*placeholders));
  } else if (architecture) {
    findings = FitJudge(weights, config, *architecture).run();
  }
  if (!findings.empty() && !Architecture::of(config)) {
    for (Finding& finding : findings) finding = as_warning(finding);
  }
  return findings;
}

std::vector<std::string> find_misfits(const StateDict& weights, const Json& config) {
  if (!Architecture::of(config)) return {};
  std::vector<std::string> messages;
  for (Finding& finding : judge_fit(weights, config)) messages.push_back(std::move(finding.message));
  return messages;
}

std::vector<Finding> judge_ties(const StateDict& weights, const Json& config,
                                const Runtime& runtime) {
  const std::optional<Architecture> architecture = Architecture::of(config);
  if (!architecture || !architecture->has_optional_ties()) return {};
  const StateDict model = as_in_memory(weights, config, runtime);
  std::vector<Finding> findings;
  for (const Entry& copy : model.entries()) {
    const std::optional<std::string> name = architecture->tied_to(copy.key);
    const Entry* source = name ? model.find(*name) : nullptr;
    if (source == nullptr || source->dtype != copy.dtype || source->shape != copy.shape ||
        !copy.is_tensor || !source->is_tensor || have_same_bits(model, *source, copy, runtime)) {
      continue;
    }
    // transformers unties the two as it loads, so the folder is of use.
    findings.push_back(as_warning(make_finding(
        Code::misfit,
        {.message = fmt::format("the config ties {} to {}, and their values differ. Loaders that "
                                "trust the config, such as vLLM, drop the first; if the job "
                                "trained them apart, set tie_word_embeddings to false",
                                copy.key, *name)})));
  }
  return findings;
}

}  // namespace shardkit::models
