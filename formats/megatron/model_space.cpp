#include "formats/megatron/model_space.hpp"

#include <algorithm>

#include "formats/megatron/state_views.hpp"
#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"

namespace shardkit::megatron {
namespace {

constexpr std::string_view kOldMasterSlot = "fp32_param";

struct StateKey {
  std::string_view slot;
  std::string_view weight;
};

std::optional<StateKey> parse_state_key(const Entry& entry) {
  constexpr std::string_view kBeforeSlot = "optimizer.state.";
  std::string_view key = entry.key;
  if (key.starts_with("chained_")) key.remove_prefix(key.find('.') + 1);
  if (!entry.is_tensor || !key.starts_with(kBeforeSlot)) return std::nullopt;
  key.remove_prefix(kBeforeSlot.size());
  const size_t dot = key.find('.');
  if (dot == key.npos) return std::nullopt;
  return StateKey{key.substr(0, dot), key.substr(dot + 1)};
}

}  // namespace

bool is_in_model_space(const StateDict& stored) {
  // The optimizer that is not distributed has the same keys, in the shapes of the weights.
  return std::ranges::any_of(stored.entries(), [&](const Entry& entry) {
    const std::optional<StateKey> key = parse_state_key(entry);
    const Entry* weight = key && key->slot == kOldMasterSlot ? stored.find(key->weight) : nullptr;
    return weight != nullptr && entry.shape.size() == weight->shape.size() + 1;
  });
}

void warn_of_model_space(StateDictBuilder& builder) {
  if (!is_in_model_space(builder.so_far())) return;
  builder.report(
      make_finding(Code::megatron_optimizer,
                   {.message = "the optimizer is in Megatron's fully_sharded_model_space form, "
                               "which Megatron-Core 0.19 cannot load; `reshard "
                               "--upgrade-optimizer` writes today's"}),
      {.keys = keys_where(builder.so_far(),
                          [](const Entry& entry) { return parse_state_key(entry).has_value(); })});
}

void upgrade_state(StateDictBuilder& builder) {
  std::vector<Entry> entries;
  for (const Entry& entry : builder.so_far().entries()) {
    const std::optional<StateKey> key = parse_state_key(entry);
    if (!key) {
      entries.push_back(entry);
      continue;
    }
    const Entry* weight = builder.so_far().find(key->weight);
    if (weight == nullptr || !weight->is_tensor) {
      throw_cannot_run("{} is the state of no weight", quote(entry.key));
    }
    builder.origin().replaced_keys.push_back(entry.key);
    entries.push_back(view_blocks(builder, entry, *weight,
                                  key->slot == kOldMasterSlot ? kMasterSlot : key->slot));
  }
  static_cast<void>(builder.take_entries());
  builder.add_entries(std::move(entries));
  builder.withdraw(Code::megatron_optimizer);
  pair_masters_with_weights(builder, /*may_lag=*/true);
}

}  // namespace shardkit::megatron
