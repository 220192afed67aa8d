// Showing the buckets as each parameter's state, or saying why that cannot be done.
#include <algorithm>

#include "formats/megatron/groups.hpp"
#include "formats/megatron/model_space.hpp"
#include "formats/megatron/optimizer.hpp"
#include "formats/megatron/state_views.hpp"
#include "lib/base/text.hpp"
#include "lib/check/index_check.hpp"

namespace shardkit::megatron {
namespace {

/// All that changes once the buckets are placed.
struct Placed {
  StateOfBuckets state;
  std::vector<CounterCopy> steps;
  std::shared_ptr<const Readable> common_state;
  bool may_lag = true;  ///< As WorkingCopy::may_lag.
};

/// Adds only views to the builder. Throws Error with the reason why the buckets must stay.
Placed place_buckets(StateDictBuilder& builder, int threads) {
  const StateDict& stored = builder.so_far();
  check_structure(stored, {.threads = threads}).require_no_errors();
  if (stored.has_views()) throw_cannot_run("its records are not those that Megatron writes");
  CommonState common(stored);
  // A job whose common state does not name the form would look for buckets in any output too.
  if (stated_form(common) != kInBuckets) {
    throw_cannot_run("its content_metadata does not say {}", kInBuckets);
  }
  const std::vector<Optimizer> optimizers = sort_into_optimizers(stored.entries());
  std::vector<const Entry*> tensors;
  for (const Entry& entry : stored.entries()) {
    if (entry.is_tensor && !is_of_bucketed_optimizer(entry)) tensors.push_back(&entry);
  }
  if (tensors.empty()) throw_cannot_run("the weights are not in the same index");
  const Json settings = find_settings(common, stored.origin().folder);
  std::vector<Spot> spots = place_weights(tensors, optimizers, settings);
  std::vector<CounterCopy> steps = gather_groups(common, stored, optimizers, threads);
  return {view_buckets(builder, std::move(spots)), std::move(steps), common.pack(),
          settings.value("overlap_param_gather", Json()) != Json(false)};
}

void show_parameters(StateDictBuilder& builder, Placed placed) {
  std::vector<Entry> entries;
  for (Entry& entry : builder.take_entries()) {
    if (entry.key == kCommonKey) builder.add_unlisted(entry);
    if (!is_of_bucketed_optimizer(entry)) {
      entries.push_back(std::move(entry));
      continue;
    }
    builder.origin().replaced_keys.push_back(entry.key);
    if (!entry.is_tensor) builder.add_unlisted(std::move(entry));
  }
  std::ranges::move(placed.state.entries, std::back_inserter(entries));
  for (Entry& entry : entries) {
    if (entry.is_tensor) entry.keep_chunks();
  }
  builder.add_entries(std::move(entries));
  for (Entry& gap : placed.state.padding) builder.add_unlisted(std::move(gap));
  for (CounterCopy& step : placed.steps) builder.add_counter_copy(std::move(step));
  replace_common_state(builder, std::move(placed.common_state));
  pair_masters_with_weights(builder, placed.may_lag);
}

void keep_buckets(StateDictBuilder& builder, std::vector<std::string> keys,
                  const std::string& reason) {
  for (const std::string& key : keys) {
    Entry bucket = builder.so_far().entry(key);
    bucket.mark_padded_to(kAlignment);
    builder.replace_entry(std::move(bucket));
  }
  const Finding finding = make_finding(
      Code::megatron_optimizer,
      {.message = "Megatron's optimizer stays in buckets, which load only with the TP, PP and EP "
                  "that saved them, since " +
                  reason});
  builder.report(as_note(finding), {.keys = std::move(keys)});
}

}  // namespace

void read_optimizer(StateDictBuilder& builder, int threads) {
  warn_of_model_space(builder);
  std::vector<std::string> buckets = keys_where(builder.so_far(), [](const Entry& entry) {
    return entry.is_tensor && is_of_bucketed_optimizer(entry);
  });
  if (buckets.empty()) return;
  Placed placed;
  const std::optional<std::string> refusal = refusal_of([&] {
    try {
      placed = place_buckets(builder, threads);
    } catch (const DamagedError&) {
      // The checks meet the same damage, and report it.
      throw_cannot_run("the checkpoint is damaged, as `shardkit validate` shows");
    }
  });
  if (refusal) {
    keep_buckets(builder, std::move(buckets), *refusal);
  } else {
    show_parameters(builder, std::move(placed));
  }
}

}  // namespace shardkit::megatron
