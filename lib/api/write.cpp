#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"
#include "lib/check/index_check.hpp"
#include "lib/format/registry.hpp"
#include "lib/state_dict/findings.hpp"
#include "lib/write/write_plan.hpp"
#include "shardkit/reshard.hpp"

namespace shardkit {
namespace {

std::vector<double> normalized(std::vector<double> weights, size_t source_count) {
  if (weights.empty()) weights.assign(source_count, 1);
  if (weights.size() != source_count) {
    throw_cannot_run("--weights has {} for {}", count_of(std::ssize(weights), "number"),
                     count_of(static_cast<int64_t>(source_count), "source"));
  }
  const double sum = std::accumulate(weights.begin(), weights.end(), 0.0);
  if (std::ranges::min(weights) < 0 || !std::isfinite(sum) || sum == 0) {
    throw_cannot_run("--weights must be finite and not negative, and one must be above 0");
  }
  for (double& weight : weights) weight /= sum;
  return weights;
}

/// A key that belongs to one rank is excused, since the sources may have other numbers of ranks.
void require_keys_of(const StateDict& one, const StateDict& other) {
  const std::vector<std::string> lacking = keys_where(one, [&](const Entry& entry) {
    const Entry* match = other.find(entry.key);
    if (match == nullptr) return entry.role != EntryRole::per_rank_state || is_averaged(entry);
    if (match->shape != entry.shape || is_averaged(*match) != is_averaged(entry)) {
      throw_cannot_run("{} is {} in {}, but {} in {}", quote(entry.key), describe_entry(entry),
                       printable(one.path()), describe_entry(*match), printable(other.path()));
    }
    return false;
  });
  if (lacking.empty()) return;
  throw_cannot_run(
      "{} lacks these keys of {}: {}; choose the keys to average with --include or --exclude",
      printable(other.path()), printable(one.path()), summarize_keys(lacking));
}

/// The weights of one source of an average, which must be sound.
std::shared_ptr<const StateDict> weights_to_average(const Checkpoint& source) {
  if (source.inventory().cut_short) throw DamagedError({*source.inventory().cut_short});
  std::shared_ptr<const StateDict> weights = source.readable_view(source.weights()).shown;
  if (!weights->has_data()) {
    throw_cannot_run("{} is a plan: it holds no values", printable(step_path(source)));
  }
  with_path_context(*weights,
                    [&] { check_index(*weights, source.options().resources).require_no_errors(); });
  return weights;
}

/// An average has the format of its last source, where that can hold it.
const Format& format_of_average(const Checkpoint& last, const WriteOptions& options) {
  if (!options.format.empty()) return format_of_target(options.format);
  const bool needs_ranks = names_a_layout(options.layout) || options.zstd_level;
  for (const auto& format : registry().formats) {
    const std::optional<WriteTraits> writes = format->traits().writes;
    if (!writes || writes->holds_weights_twice) continue;
    if (needs_ranks && writes->sharding == Sharding::whole_tensors) continue;
    const bool fits = names_a_model(last.options())
                          ? writes->is_a_model
                          : format.get() == last.weights().location.format;
    if (fits) return *format;
  }
  return registry().default_target();
}

}  // namespace

WriteReport reshard(const Checkpoint& source, const std::string& target,
                    const WriteOptions& options, const Resources& resources) {
  return run_write(reshard_recipe(source, options), target, make_runtime(resources, options.team));
}

WriteReport convert(const Checkpoint& source, const std::string& target,
                    const WriteOptions& options, const Resources& resources) {
  return run_write(convert_recipe(source, options, options.format), target,
                   make_runtime(resources, options.team));
}

WriteReport average(const std::vector<std::string>& sources, const std::string& target,
                    const AverageOptions& options, const Resources& resources) {
  if (sources.empty()) throw_cannot_run("an average needs a source");
  const std::vector<double> shares = normalized(options.weights, sources.size());
  const Runtime runtime = make_runtime(resources, options.write.team);
  std::map<bool, std::shared_ptr<const Store>> stores;  // by whether it is remote
  std::vector<std::shared_ptr<const Checkpoint>> opened;
  std::vector<std::shared_ptr<const StateDict>> weights;
  for (const std::string& path : sources) {
    std::shared_ptr<const Store>& store = stores[is_s3_url(path)];
    if (!store) store = store_for(path, runtime);
    opened.push_back(open_checkpoint(path, options.open, runtime, store));
    weights.push_back(weights_to_average(*opened.back()));
  }

  const StateDict& last = *weights.back();
  Recipe recipe = weights_recipe(*opened.back(), options.write,
                                 format_of_average(*opened.back(), options.write));
  if (options.write.format.empty()) warn_if_format_changes(recipe);
  recipe.other_sources.assign(opened.begin(), opened.end() - 1);
  recipe.transforms.weight = shares.back();
  for (size_t i = 0; i + 1 < weights.size(); ++i) {
    require_keys_of(*weights[i], last);
    require_keys_of(last, *weights[i]);
    recipe.transforms.earlier_sources.push_back({weights[i].get(), shares[i]});
  }
  if (!last.entries().empty() && std::ranges::none_of(last.entries(), is_averaged)) {
    throw_cannot_run(
        "there is nothing to average: {} has no floating tensors but scalars, or none was selected",
        printable(last.path()));
  }
  recipe.warnings.warn_of_keys(Code::averaged_optimizer,
                               "optimizer state is averaged too, which no job would have had; to "
                               "average only the weights, use --include",
                               keys_where(last, [](const Entry& entry) {
                                 return is_averaged(entry) &&
                                        entry.role == EntryRole::optimizer_state;
                               }));
  return run_write(recipe, target, runtime);
}

}  // namespace shardkit
