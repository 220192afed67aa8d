#include "formats/models/placement.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "formats/models/base_modules.hpp"
#include "formats/models/conversion.hpp"
#include "formats/models/expression.hpp"
#include "formats/models/misfit_causes.hpp"
#include "formats/models/ties.hpp"
#include "formats/models/transfer.hpp"
#include "formats/models/value_checks.hpp"
#include "lib/base/text.hpp"

namespace shardkit::models {
namespace {

bool lists_name(std::span<const NamedTensor> tensors, const std::string& name) {
  return std::ranges::any_of(tensors, [&](const NamedTensor& one) { return one.names[0] == name; });
}

class WeightPlacer {
 public:
  WeightPlacer(const StateDict& model, const TargetModel& target, Accounts& accounts,
               const Runtime& runtime)
      : model_(model),
        target_(target),
        wanted_(target.wanted),
        base_architecture_(Architecture::of(target.base.config_of_weights)),
        ties_(target.config, target.architecture),
        base_ties_(target.base.config_of_weights, base_architecture_),
        accounts_(accounts),
        runtime_(runtime) {}

  StateDict run(const std::string& subject) && {
    for (const NamedTensor& tensor : wanted_.in_job()) {
      const Entry* entry = model_.find(tensor.names[0]);
      fit_.found.push_back(entry != nullptr ? std::vector{entry} : std::vector<const Entry*>());
    }
    sort_the_absent();
    sort_the_unlisted();
    const bool would_config_help =
        target_.base_weights && std::ranges::none_of(fit_.missing, [&](const std::string& name) {
          return is_outside_layers_of_class(name);
        });
    require_exact_fit(fit_, subject, accounts_,
                      cause_of_missing(fit_, would_config_help ? target_.base.config_path : ""));

    StateDictBuilder builder = start_mapped_state_dict(model_, nullptr);
    transfer(model_, wanted_.from_job(), fit_, Direction::to_hf, accounts_, runtime_, builder);
    Fit of_unlisted;
    for (const Weight& weight : unlisted_) of_unlisted.found.push_back({weight.entry});
    transfer(model_, conversion_on_save(target_.config, as_tensors(unlisted_)), of_unlisted,
             Direction::to_hf, accounts_, runtime_, builder);
    if (target_.base_weights && !from_base_.empty()) fill_from(*target_.base_weights, builder);
    return std::move(builder).finish();
  }

 private:
  /// Of the wanted tensors that the job lacks, some come from the base, and the rest are missing.
  void sort_the_absent() {
    const Correspondence& loading = wanted_.loading();
    BaseModules modules(target_.base.config_of_weights, target_.architecture);
    std::vector<const Link*> absent;
    for (const Link& link : loading.links) {
      if (model_.find(wanted_.in_job(link).names[0]) == nullptr) {
        absent.push_back(&link);
      } else {
        modules.add_trained(loading.stored[link.stored].names[0]);
      }
    }
    std::set<std::string> missing;
    for (const Link* link : absent) {
      const std::string& in_memory = loading.stored[link->stored].names[0];
      if (is_spare_copy(in_memory)) continue;
      if (target_.base_weights && modules.may_fill(in_memory)) {
        from_base_.insert(loading.hf[link->hf].names[0]);
      } else {
        missing.insert(wanted_.in_job(*link).names[0]);
      }
    }
    fit_.missing.assign(missing.begin(), missing.end());
  }

  /// Whether the list has the tensor, and also the one that it is tied to.
  [[nodiscard]] bool is_spare_copy(const std::string& name) const {
    const std::optional<std::string> original = ties_.original_of(name);
    return original && (original->empty() || lists_name(wanted_.loading().stored, *original));
  }

  void sort_the_unlisted() {
    for (Weight& weight : weights_of(model_)) {
      if (wanted_.has(weight.name)) continue;
      const bool is_placed = has_place(weight.name);
      if (!is_placed && fit_.missing.empty() && is_copy_of_a_weight(*weight.entry)) {
        accounts_.leave_out(*weight.entry, kTiedCopies);
      } else if (is_placed || (target_.base_weights && is_outside_layers_of_class(weight.name))) {
        // A base may leave out what its class makes for itself, or needs only for training.
        unlisted_.push_back(std::move(weight));
      } else {
        fit_.extra.push_back(std::move(weight));
      }
    }
  }

  /// Whether the class has the tensor, and not in a numbered layer.
  [[nodiscard]] bool is_outside_layers_of_class(const std::string& name) const {
    return target_.architecture && target_.architecture->has_tensor(name) &&
           with_numbers_blanked(name) == name;
  }

  /// Whether the config gives a place to a tensor that the list of wanted ones does not have.
  [[nodiscard]] bool has_place(const std::string& name) const {
    // A tied weight that is still here has proved to be a weight of its own.
    if (ties_.original_of(name) || is_of_mtp(name, target_.config)) return true;
    // The job may have untied the head.
    if (target_.base_weights) return base_ties_.original_of(name).has_value();
    // A family's rules may lack the biases that a switch of the config adds.
    if (!name.ends_with(".bias") || !wanted_.has(name.substr(0, name.rfind('.')) + ".weight")) {
      return false;
    }
    for (const auto& item : target_.config.items()) {
      if (item.key().ends_with("_bias") && is_true(item.value())) return true;
    }
    return false;
  }

  /// A family's ties are all known. Vectors that were never trained are equal without any tie.
  [[nodiscard]] bool is_copy_of_a_weight(const Entry& entry) const {
    const std::optional<Architecture>& architecture = target_.architecture;
    const bool may_be_tied = entry.shape.size() > 1 || !architecture ||
                             !architecture->holds_body() || architecture->has_tensor(entry.key);
    if (!target_.of_family.empty() || !may_be_tied) return false;
    return std::ranges::any_of(fit_.found, [&](const std::vector<const Entry*>& found) {
      return !found.empty() && have_same_bits(model_, *found[0], entry, runtime_);
    });
  }

  void fill_from(const StateDict& base_weights, StateDictBuilder& builder) const {
    const AdoptedStorage storage = builder.adopt_storage_of(base_weights);
    const auto is_taken = [&](std::string_view name) { return from_base_.contains(name); };
    for (const Weight& weight : possible_weights(base_weights, is_taken)) {
      if (!is_taken(weight.name)) continue;
      Entry entry = storage.renumbered(*weight.entry);
      if (entry.shape.size() == 2 && entry.shape[0] == target_.replaced_vocabulary_size) {
        throw_cannot_run(
            "{} would come from the base, and has a row for each of the base's tokens; --model {} "
            "leaves out what the job never had",
            quote(weight.name), printable(target_.base.config_path));
      }
      entry.set_made_from("the base");
      add_under_their_names(std::array{Weight{weight.name, &entry}}, builder);
    }
    accounts_.list_as_added("the job never had them, so they come from the base",
                            {from_base_.begin(), from_base_.end()});
  }

  const StateDict& model_;
  const TargetModel& target_;
  const WantedTensors& wanted_;
  std::optional<Architecture> base_architecture_;
  Ties ties_;
  Ties base_ties_;
  Accounts& accounts_;
  const Runtime& runtime_;

  Fit fit_;
  std::vector<Weight> unlisted_;  ///< Those that have a place all the same.
  std::set<std::string, std::less<>> from_base_;
};

}  // namespace

StateDict place_weights(const StateDict& model, const TargetModel& target,
                        const std::string& subject, Accounts& accounts, const Runtime& runtime) {
  return WeightPlacer(model, target, accounts, runtime).run(subject);
}

}  // namespace shardkit::models
