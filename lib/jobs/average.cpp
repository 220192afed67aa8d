#include "shardkit/average.hpp"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"
#include "lib/check/index_check.hpp"
#include "lib/format/registry.hpp"
#include "lib/jobs/convert.hpp"
#include "lib/jobs/losses.hpp"
#include "lib/jobs/open.hpp"
#include "lib/jobs/rank_keys.hpp"
#include "lib/jobs/step_writer.hpp"
#include "lib/transform/average.hpp"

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
  const KeyRanks ranks = ranks_in_keys(one.entries());
  const std::vector<std::string> lacking = keys_where(one, [&](const Entry& entry) {
    const Entry* match = other.find(entry.key);
    if (match == nullptr) return !ranks[one.position_of(entry)] || is_averaged(entry);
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

/// Empty where the format is the one that reshard() writes.
std::string default_format(const Part& last, const AverageOptions& options) {
  if (names_a_layout(options.write.layout) || options.write.zstd_level) return "";
  for (const auto& format : registry().formats) {
    const FormatTraits traits = format->traits();
    if (!traits.writes || traits.writes->sharding != Sharding::whole_tensors) continue;
    const bool fits = names_a_model(options.open) ? traits.writes->is_a_model
                                                  : format.get() == last.location.format;
    if (fits) return std::string(traits.name);
  }
  return "";
}

class Averaging {
 public:
  Averaging(const std::string& target, const AverageOptions& options, const Runtime& runtime)
      : target_(target), options_(options), runtime_(runtime) {}

  void add_source(const std::string& path) {
    // The sources share their stores, and so their connections.
    std::shared_ptr<const Store>& store = stores_[is_s3_url(path)];
    if (!store) store = store_for(path, runtime_);
    last_step_ = open_step_at(locate_step(store, path), options_.open, runtime_);
    protect_training_state(last_step_, *make_output(target_, options_.write.force, runtime_));
    last_ = choose_weights_part(last_step_, runtime_);
    const StateDict& source = *sources_.emplace_back(last_.state_dict);
    if (!source.has_data()) throw_cannot_run("{} is a plan: it holds no values", printable(path));
    naming_checkpoint(source, [&] { check_index(source, runtime_).require_no_errors(); });
  }

  ConvertReport write(std::span<const double> weights) {
    std::vector<WeightedSource> weighted;
    for (size_t i = 0; i < sources_.size(); ++i) {
      require_keys_of(*sources_[i], *last_.state_dict);
      require_keys_of(*last_.state_dict, *sources_[i]);
      weighted.push_back({sources_[i].get(), weights[i]});
    }
    ConvertOptions options = options_.write;
    if (options.format.empty()) options.format = default_format(*last_.part, options_);
    const ChosenPart mean{last_.part,
                          std::make_shared<StateDict>(averaged(weighted, options.dtype))};
    return explaining_failures(last_step_, [&] {
      return write_part(last_step_, mean, warnings(), target_, options, runtime_);
    });
  }

 private:
  [[nodiscard]] Findings warnings() const {
    const StateDict& last = *last_.state_dict;
    if (!last.entries().empty() && std::ranges::none_of(last.entries(), is_averaged)) {
      throw_cannot_run(
          "there is nothing to average: {} has no floating tensors but scalars, or none was "
          "selected",
          printable(last.path()));
    }
    Findings found;
    found.warn_of_keys(Code::averaged_optimizer,
                       "optimizer state is averaged too, which no job would have had; to average "
                       "only the weights, use --include",
                       keys_where(last, [](const Entry& entry) {
                         return is_averaged(entry) && is_optimizer_state(entry);
                       }));
    return found;
  }

  const std::string& target_;
  const AverageOptions& options_;
  const Runtime& runtime_;
  std::map<bool, std::shared_ptr<const Store>> stores_;  ///< By whether it is remote.
  std::vector<std::shared_ptr<const StateDict>> sources_;
  Step last_step_;
  ChosenPart last_;
};

}  // namespace

ConvertReport average(const std::vector<std::string>& sources, const std::string& target,
                      const AverageOptions& options, const Resources& resources) {
  if (sources.empty()) throw_cannot_run("an average needs a source");
  const std::vector<double> weights = normalized(options.weights, sources.size());
  const Runtime runtime = make_runtime(resources, options.write.team);
  Averaging averaging(target, options, runtime);
  for (const std::string& path : sources) averaging.add_source(path);
  return averaging.write(weights);
}

}  // namespace shardkit
