#include "formats/models/job_head.hpp"

#include <algorithm>
#include <set>

#include "formats/hugging_face/own_config.hpp"
#include "formats/models/architecture.hpp"
#include "formats/models/weights.hpp"
#include "lib/base/text.hpp"
#include "lib/transform/select.hpp"

namespace shardkit::models {
namespace {

/// Whether the adapter has a tensor in the outermost module around `name`.
bool touches_module_of(const StateDict& adapter, const std::string& name) {
  const std::string module = "." + name.substr(0, name.find('.')) + ".";
  return std::ranges::any_of(adapter.entries(), [&](const Entry& entry) {
    return ("." + entry.key + ".").find(module) != std::string::npos;
  });
}

/// One layer tells as much of a class as all do.
std::vector<Weight> one_of_each_series(const StateDict& model) {
  std::set<std::string> seen;
  std::vector<Weight> weights;
  for (const Weight& weight : possible_weights(model)) {
    std::string name = with_numbers_blanked(weight.name);
    if (seen.insert(name).second) weights.push_back({std::move(name), weight.entry});
  }
  return weights;
}

Json with_class(Json config, const std::string& name) {
  config["architectures"] = Json::array({name});
  return config;
}

class HeadFinder {
 public:
  HeadFinder(const StateDict& model, const StateDict& job, const hugging_face::BaseModel& base)
      : base_(base), weights_(one_of_each_series(model)), head_{.config = base.config} {
    for (const Weight& weight : weights_) {
      if (&model == &job || touches_module_of(job, weight.name)) trained_.insert(weight.entry);
    }
  }

  std::optional<OtherHead> run(const Architecture& named) && {
    follow_class(named);
    follow_labels();
    if (changes_.empty()) return std::nullopt;
    head_.message = join(changes_, "; ");
    return std::move(head_);
  }

 private:
  /// Higher is better: the trained weights that a class has, then the fewest tensors left unfilled.
  using Merit = std::pair<int64_t, int64_t>;

  [[nodiscard]] std::vector<Weight> known_to(const Architecture& architecture) const {
    std::vector<Weight> known = weights_with_known_names(
        weights_, [&](std::string_view name) { return architecture.loaded_as(name).has_value(); });
    for (Weight& weight : known) weight.name = architecture.loaded_as(weight.name).value_or("");
    return known;
  }

  [[nodiscard]] std::set<const Entry*> trained_among(std::span<const Weight> weights) const {
    std::set<const Entry*> trained;
    for (const Weight& weight : weights) {
      if (trained_.contains(weight.entry)) trained.insert(weight.entry);
    }
    return trained;
  }

  /// Nothing unless the job fills the class, and the class keeps all of `placed` and more. A head
  /// that the base has too is no news: published models keep those of their pretraining.
  [[nodiscard]] std::optional<Merit> merit_of(const Architecture& other,
                                              const std::set<const Entry*>& placed) const {
    const std::vector<Weight> known = known_to(other);
    const std::set<const Entry*> trained = trained_among(known);
    const auto is_filled = [&](const auto& tensor) {
      return std::ranges::count(known, tensor.first, &Weight::name) > 0;
    };
    const auto is_new = [&](const Weight& weight) {
      return trained.contains(weight.entry) && !placed.contains(weight.entry) &&
             !weight.name.starts_with(other.body_prefix() + ".") &&
             (!base_.weights || base_.weights->find(weight.name) == nullptr);
    };
    if (!std::ranges::includes(trained, placed) || std::ranges::none_of(known, is_new) ||
        !std::ranges::all_of(other.certain_tensors(), is_filled)) {
      return std::nullopt;
    }
    return Merit(std::ssize(trained), std::ssize(known) - other.tensor_count());
  }

  void follow_class(const Architecture& named) {
    const std::set<const Entry*> placed = trained_among(known_to(named));
    if (placed.size() == trained_.size()) return;
    std::optional<Merit> most;
    std::vector<std::string> best;
    for (const std::string& name : classes_with_heads(base_.config)) {
      const std::optional<Architecture> other = Architecture::of(with_class(base_.config, name));
      const std::optional<Merit> merit = other ? merit_of(*other, placed) : std::nullopt;
      if (!merit || merit < most) continue;
      if (merit > most) best.clear();
      most = merit;
      best.push_back(name);
    }
    if (best.empty()) return;
    head_.config = with_class(base_.config, best[0]);
    head_.is_one_of_several = best.size() > 1;
    changes_.push_back(fmt::format("the job has the tensors of {}, so the config names {}",
                                   join(best, " or "),
                                   head_.is_one_of_several ? "no class" : "that class"));
  }

  void follow_labels() {
    const std::optional<Architecture> architecture = Architecture::of(head_.config);
    if (!architecture) return;
    std::set<int64_t> counts;
    for (const Weight& weight : known_to(*architecture)) {
      if (!architecture->label_rows().contains(weight.name)) continue;
      if (weight.entry->shape.size() > 1) counts.insert(weight.entry->shape[0]);
    }
    if (counts.size() != 1) return;
    const int64_t count = *counts.begin();
    constexpr int64_t kMostLabels = 1 << 20;
    if (count == 0 || count > kMostLabels || count == hugging_face::count_labels(head_.config)) {
      return;
    }
    hugging_face::number_labels(head_.config, count);
    changes_.push_back(fmt::format("its head has {}, so id2label follows, without their names",
                                   count_of(count, "label")));
  }

  const hugging_face::BaseModel& base_;
  std::vector<Weight> weights_;
  std::set<const Entry*> trained_;
  OtherHead head_;
  std::vector<std::string> changes_;
};

}  // namespace

std::optional<OtherHead> find_other_head(const StateDict& model, const StateDict& job,
                                         const hugging_face::BaseModel& base) {
  const std::optional<Architecture> named = Architecture::of(base.config);
  if (!named || !named->holds_body()) return std::nullopt;
  return HeadFinder(model, job, base).run(*named);
}

StateDict without_heads_of_base(const StateDict& merged, const StateDict& adapter,
                                const Json& config) {
  const std::optional<Architecture> architecture = Architecture::of(config);
  return select_keys(merged, [&](const std::string& key) {
    return !architecture || architecture->loaded_as(key) ||
           !architecture->lacks_module(key.substr(0, key.find('.'))) ||
           touches_module_of(adapter, key);
  });
}

}  // namespace shardkit::models
