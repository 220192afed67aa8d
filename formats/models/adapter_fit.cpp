#include "formats/models/adapter_fit.hpp"

#include <map>

#include "formats/models/config_fit.hpp"
#include "formats/models/loaded_tensors.hpp"
#include "formats/models/lora/adapter_keys.hpp"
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
  std::optional<Finding> doubt;
  for (const Entry& entry : adapter.entries()) {
    const bool has_prefix = entry.key.starts_with(kPeftPrefix);
    const LoraKey key = parse_lora_key(entry.key.substr(has_prefix ? kPeftPrefix.size() : 0));
    if (!entry.is_tensor || !key.is_factor()) continue;
    if (!key.adapter.empty() || (!has_prefix && entry.key.find(kPeftPrefix) != std::string::npos)) {
      return adapter_misfit(fmt::format(
          "PEFT would pass over keys such as {}, and keep its initial values. The job's state "
          "dict was saved as it is; `shardkit convert --to hf` writes the names that PEFT loads",
          quote(entry.key)));
    }
    // Such names load into a base that is wrapped in the same way, and a layer of PEFT's own may
    // hold another.
    const Unwrapped plain = unwrap_key(key.module);
    if (!doubt && !plain.library.empty() && key.module.find("base_layer") == std::string::npos) {
      doubt = as_warning(adapter_misfit(fmt::format(
          "keys such as {} have the wrapper of {} in them, so PEFT would pass over them on a "
          "plain base; remove it with `shardkit convert --rename`",
          quote(entry.key), plain.library)));
    }
    StoredFactors& factors = modules[key.module];
    (key.tensor == LoraTensor::a ? factors.a : factors.b) = &entry;
  }
  for (const auto& [module, factors] : modules) {
    if (std::optional<Finding> misfit = judge_factors(module, factors, config)) return misfit;
  }
  return doubt;
}

}  // namespace shardkit::models
