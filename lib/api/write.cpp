#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include "lib/base/text.hpp"
#include "lib/check/index_check.hpp"
#include "lib/format/registry.hpp"
#include "lib/inventory/own_files.hpp"
#include "lib/state_dict/findings.hpp"
#include "lib/verdict/step_order.hpp"
#include "lib/write/average_checks.hpp"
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

/// With unequal weights and steps that are out of order, the user may have meant the weights for
/// either order.
void require_order_for_weights(std::span<const std::string> sources, std::span<const size_t> order,
                               std::span<const double> shares) {
  std::vector<std::string> in_order;
  bool moves_a_weight = false;
  for (size_t place = 0; place < order.size(); ++place) {
    in_order.push_back(printable(sources[order[place]]));
    moves_a_weight = moves_a_weight || shares[order[place]] != shares[place];
  }
  if (!moves_a_weight) return;
  throw_cannot_run(
      "the steps are out of order, so --weights may not go to the ones that you meant; list the "
      "sources and their weights oldest first: {}",
      join(in_order, " "));
}

/// The weights of one source of an average, which must be sound. What the model of --model has no
/// place for goes into `losses`. `of_last` is the request for the last source, whose own files
/// supply those that this one lacks.
std::shared_ptr<const StateDict> weights_to_average(const Checkpoint& source,
                                                    const TransformRequest& of_last,
                                                    const Runtime& runtime, Findings& losses) {
  if (source.inventory().cut_short) throw DamagedError({*source.inventory().cut_short});
  TransformRequest request = source.request();
  request.is_for_writer = true;
  request.is_export = of_last.is_export;
  if (request.is_export || names_a_model(request.keys)) {
    request.own_files = own_files_of(source.inventory(), source.weights());
    for (const DataFile& file : of_last.own_files) {
      if (std::ranges::count(request.own_files, file.name, &DataFile::name) > 0) continue;
      request.own_files.push_back(file);
    }
  }
  const PartView view =
      apply_transforms(list_transforms(request), source.stored(source.weights()), runtime);
  if (!view.shown) throw Error(cannot_read(source.weights(), view));
  for (Finding loss : view.losses.listed()) {
    loss.message = fmt::format("in {}, {}", printable(step_path(source)), loss.message);
    losses.add(std::move(loss));
  }
  std::shared_ptr<const StateDict> weights = view.shown;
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
  return run_write(reshard_recipe(source, options), target,
                   runtime_for(source, resources, options.team));
}

WriteReport convert(const Checkpoint& source, const std::string& target,
                    const WriteOptions& options, const Resources& resources) {
  return run_write(convert_recipe(source, options, options.format), target,
                   runtime_for(source, resources, options.team));
}

WriteReport average(const std::vector<std::string>& sources, const std::string& target,
                    const AverageOptions& options, const Resources& resources) {
  if (sources.empty()) throw_cannot_run("an average needs a source");
  const std::vector<double> shares = normalized(options.weights, sources.size());
  const Runtime runtime = make_runtime(resources, options.write.team);
  std::map<bool, std::shared_ptr<const Store>> stores;  // by whether it is remote
  std::vector<std::shared_ptr<const Checkpoint>> listed;
  for (const std::string& path : sources) {
    std::shared_ptr<const Store>& store = stores[is_s3_url(path)];
    if (!store) store = store_for(path, runtime);
    listed.push_back(open_checkpoint(path, options.open, runtime, store));
  }
  const std::vector<size_t> order = in_step_order(listed, runtime);
  require_order_for_weights(sources, order, shares);
  const Checkpoint& last = *listed[order.back()];
  Recipe recipe = weights_recipe(last, options.write, format_of_average(last, options.write));
  std::vector<std::shared_ptr<const Checkpoint>> opened;
  std::vector<std::shared_ptr<const StateDict>> weights;
  Findings of_earlier;
  Findings of_last;  // The plan finds these again.
  for (const size_t position : order) {
    opened.push_back(listed[position]);
    weights.push_back(weights_to_average(*opened.back(), recipe.transforms, runtime,
                                         position == order.back() ? of_last : of_earlier));
  }

  recipe.warnings.add(of_earlier);
  if (options.write.format.empty()) warn_if_format_changes(recipe);
  recipe.other_sources.assign(opened.begin(), opened.end() - 1);
  recipe.transforms.weight = shares.back();
  for (size_t i = 0; i + 1 < weights.size(); ++i) {
    recipe.transforms.earlier_sources.push_back({weights[i].get(), shares[i]});
  }
  require_averageable(recipe.transforms.earlier_sources, *weights.back());
  Latency latency = Latency::memory;
  for (const auto& one : listed) {
    latency = std::max(latency, one->inventory().folder.requests().latency);
  }
  return run_write(recipe, target, with_latency(runtime, latency));
}

}  // namespace shardkit
