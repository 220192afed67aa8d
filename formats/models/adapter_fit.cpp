#include "formats/models/adapter_fit.hpp"

#include <map>

#include "formats/models/config_fit.hpp"
#include "formats/models/loaded_tensors.hpp"
#include "formats/models/lora/adapter_keys.hpp"
#include "formats/models/lora/adapter_targets.hpp"
#include "formats/models/weights.hpp"
#include "lib/base/codes.hpp"
#include "lib/base/text.hpp"

namespace shardkit::models {
namespace {

struct StoredFactors {
  const Entry* a = nullptr;
  const Entry* b = nullptr;
};

Finding adapter_misfit(std::string message) {
  return make_finding(Code::misfit, {.message = std::move(message)});
}

std::optional<Finding> judge_factors(const std::string& module, const StoredFactors& factors,
                                     const AdapterConfig& config) {
  if (factors.a == nullptr || factors.b == nullptr) {
    return adapter_misfit(
        fmt::format("{} has no {} to go with it, so PEFT would give that its initial values; {}",
                    quote((factors.a != nullptr ? factors.a : factors.b)->key),
                    factors.a != nullptr ? "B" : "A", kExportTheShards));
  }
  const Shape& a = factors.a->shape;
  const Shape& b = factors.b->shape;
  const std::string shapes = fmt::format("the factors of {} are {} and {}", quote(module),
                                         format_shape(a), format_shape(b));
  // A grouped convolution, or a B that is block-diagonal, has only a share of the rank.
  const bool has_plain_b = b.size() == 2 && config.setting("use_bdlora").is_null();
  if (a.size() < 2 || b.size() < 2 || (has_plain_b && a[0] != b[1])) {
    return adapter_misfit(fmt::format(
        "{}, which cannot be multiplied. They are one rank's shards, saved without gathering; {}",
        shapes, kExportTheShards));
  }
  // The factors of packed experts lie end to end, and their patterns name parameters.
  if (!config.setting("target_parameters").empty()) return std::nullopt;
  const int64_t rank = config.rank_of(module);
  if (a[0] == rank) return std::nullopt;
  return adapter_misfit(
      fmt::format("{}, and the config gives them the rank {}, so PEFT refuses them. The config is "
                  "of another job; correct its r or its rank_pattern",
                  shapes, rank));
}

/// Why PEFT may pass over a factor, which depends on the model and on who loads it.
std::optional<std::string> doubt_about(const Weight& factor, const std::string& module,
                                       const AdapterTargets& targets) {
  const std::string& key = factor.entry->key;
  // Such names load into a base that is wrapped in the same way.
  const Unwrapped plain = unwrap_key(without_base_layers(module));
  if (!plain.library.empty()) {
    return fmt::format(
        "keys such as {} have the wrapper of {} in them, so PEFT would pass over them on a plain "
        "base; remove it with `shardkit convert {}`",
        quote(key), plain.library, factor.name != key ? "--to hf" : "--rename");
  }
  // transformers' load_adapter does without the prefix.
  if (!key.starts_with(kPeftPrefix)) {
    return fmt::format(
        "keys such as {} lack the prefix {}, so PeftModel.from_pretrained may pass over them; "
        "`shardkit convert --to hf` adds it",
        quote(key), quote(kPeftPrefix));
  }
  if (!targets.lacks_module(module)) return std::nullopt;
  return fmt::format(
      "the config does not target {}, so PEFT would pass over its factors. The config is of "
      "another job; correct its target_modules",
      quote(module));
}

/// PEFT ignores a listed module that the model lacks.
std::optional<std::string> doubt_about_saved(const StateDict& adapter,
                                             const AdapterConfig& config) {
  std::vector<std::string> keys;
  for (const Entry& entry : adapter.entries()) keys.push_back(entry.key);
  const std::vector<std::string> unsaved = config.unsaved_modules(keys);
  if (unsaved.empty()) return std::nullopt;
  return fmt::format(
      "it has no tensor of {}, which is in modules_to_save, so PEFT refuses it if the model has "
      "that module. The save kept only the factors; {}",
      quote(unsaved[0]), kExportTheShards);
}

}  // namespace

std::optional<Finding> judge_adapter(const StateDict& adapter, const AdapterConfig& config) {
  if (std::optional<Finding> placeholders = find_placeholders(adapter)) return placeholders;
  if (!config.is_lora()) return std::nullopt;
  if (adapter.entries().empty()) {
    return adapter_misfit(fmt::format(
        "it has no tensors, so PEFT would keep its initial values. The save filtered the keys "
        "twice, or ran on a rank that had not gathered them; {}",
        kExportTheShards));
  }
  std::map<std::string, StoredFactors> modules;
  const AdapterTargets targets(config);
  std::optional<std::string> doubt;
  for (const Weight& weight : possible_weights(adapter)) {
    const Entry& entry = *weight.entry;
    const bool has_prefix = entry.key.starts_with(kPeftPrefix);
    const LoraKey key = parse_lora_key(entry.key.substr(has_prefix ? kPeftPrefix.size() : 0));
    if (!key.is_factor()) continue;
    if (!key.adapter.empty() || (!has_prefix && entry.key.find(kPeftPrefix) != std::string::npos)) {
      return adapter_misfit(fmt::format(
          "PEFT would pass over keys such as {}, and keep its initial values. The job's state "
          "dict was saved as it is; `shardkit convert --to hf` writes the names that PEFT loads",
          quote(entry.key)));
    }
    if (!doubt) doubt = doubt_about(weight, key.module, targets);
    StoredFactors& factors = modules[key.module];
    (key.tensor == LoraTensor::a ? factors.a : factors.b) = &entry;
  }
  for (const auto& [module, factors] : modules) {
    if (std::optional<Finding> misfit = judge_factors(module, factors, config)) return misfit;
  }
  if (!doubt) doubt = doubt_about_saved(adapter, config);
  if (!doubt) return std::nullopt;
  return as_warning(adapter_misfit(std::move(*doubt)));
}

}  // namespace shardkit::models
