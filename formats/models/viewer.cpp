#include "formats/models/viewer.hpp"

#include <algorithm>
#include <limits>
#include <set>
#include <utility>

#include "formats/models/architecture.hpp"
#include "formats/models/dequantize.hpp"
#include "formats/models/expression.hpp"
#include "formats/models/megatron.hpp"
#include "formats/models/settings_check.hpp"
#include "formats/models/transfer.hpp"
#include "formats/models/value_checks.hpp"
#include "formats/models/weights.hpp"
#include "lib/base/errors.hpp"
#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"
#include "lib/check/index_check.hpp"
#include "lib/io/file.hpp"
#include "lib/io/paths.hpp"
#include "lib/transform/select.hpp"

namespace shardkit::models {
namespace {

using hugging_face::BaseModel;

constexpr std::string_view kHead = "lm_head.weight";

/// Whether `name` is the output layer, and the config ties that to the embedding.
bool is_tied_head(std::string_view name, const Json& config) {
  return name == kHead && is_true(config.value("tie_word_embeddings", Json()));
}

/// Leaves a tied output layer out. Throws Error if it should be tied and equals no other weight.
StateDict without_tied_head(StateDict mapped, const Json& config, const Runtime& runtime) {
  const Entry* head = mapped.find(kHead);
  if (head == nullptr || !is_tied_head(kHead, config)) return mapped;
  std::vector<const Entry*> alike{head};
  for (const Entry& entry : mapped.entries()) {
    if (&entry == head || entry.shape != head->shape) continue;
    if (have_same_bits(mapped, entry, *head, runtime)) {
      return select_keys(mapped, [](const std::string& key) { return key != kHead; });
    }
    alike.push_back(&entry);
  }
  // For some models transformers 5 always writes a tie, and marks the untied ones in this way.
  if (config.value("scale_decoder_outputs", Json()) == false) return mapped;
  require_undamaged(mapped, alike, runtime);
  throw_cannot_run(
      "the config disagrees with the checkpoint: it sets tie_word_embeddings, and {} is tied to no "
      "other weight",
      kHead);
}

/// One way in which the state dict might hold the model.
struct Candidate {
  const Framework* framework = nullptr;  ///< Null if the keys are transformers' own names.
  const Dialect* dialect = nullptr;
  Correspondence correspondence;
  Fit fit;

  /// Lower is better. Misfits alone would favour a dialect that has few names, and finds none.
  [[nodiscard]] std::pair<int64_t, size_t> penalty() const {
    int64_t found = 0;
    for (const std::vector<const Entry*>& entries : fit.found) found += std::ssize(entries);
    return {fit.misfits() == 0 ? std::numeric_limits<int64_t>::min() : -found, fit.misfits()};
  }

  [[nodiscard]] bool has_hf_names() const {
    return framework == nullptr || framework->keeps_the_rest;
  }
};

class ModelViewer {
 public:
  ModelViewer(const StateDict& source, std::shared_ptr<const ViewExtras> extras,
              ModelSettings settings, Accounts& accounts, const Runtime& runtime)
      : source_(source),
        extras_(std::move(extras)),
        base_(*extras_->base),
        settings_(std::move(settings)),
        accounts_(accounts),
        runtime_(runtime),
        weights_(possible_weights(source)) {
    if (!base_.weights) return;
    const std::optional<StateDict> plain = dequantize(*base_.weights, base_.config, {});
    for (const Weight& weight : possible_weights(plain ? *plain : *base_.weights)) {
      base_tensors_.push_back({.names = {weight.name}, .shape = weight.entry->shape});
    }
  }

  StateDict run() && {
    if (extras_->mapping) {
      try_frameworks(*extras_->mapping);
    } else {
      try_without_rules();
    }
    if (!best_ || best_->correspondence.stored.empty()) {
      throw_cannot_run("{} has no weights of a model", printable(source_.path()));
    }
    if (best_->framework != nullptr) {
      for (Finding& finding :
           judge_settings(*extras_->mapping, *best_->framework, *best_->dialect, settings_)) {
        accounts_.report(std::move(finding));
      }
    }

    const StateDict model_weights = select_weights();
    check_index(model_weights, runtime_).require_no_errors();
    if (best_->has_hf_names() && best_->fit.missing.empty()) classify_extra_weights();
    require_exact_fit(best_->fit, subject(), accounts_);
    StateDictBuilder builder = start_mapped_state_dict(model_weights, extras_);
    transfer(source_, best_->correspondence, best_->fit, Direction::to_hf, accounts_, runtime_,
             builder);
    builder.origin().other_sources.push_back(parent_of(base_.config_path));
    for (Finding& warning : warnings_) builder.report(std::move(warning));
    account_for_padding();
    accounts_.sort_the_rest(source_, used_entries(best_->fit), runtime_);
    accounts_.report_to_reader(builder);
    StateDict mapped = without_tied_head(std::move(builder).finish(), base_.config, runtime_);
    if (mapped.find(kHead) == nullptr) leave_out_head();
    return mapped;
  }

 private:
  void warn(Code code, std::string message) {
    warnings_.push_back(make_finding(code, {.message = std::move(message)}));
  }

  void consider(Candidate candidate) {
    candidate.fit = fit_weights(weights_, candidate.correspondence.stored);
    if (!best_ || candidate.penalty() < best_->penalty()) best_ = std::move(candidate);
  }

  void try_hf_names(std::span<const NamedTensor> tensors) {
    Candidate candidate;
    candidate.correspondence.link_unchanged(tensors);
    consider(std::move(candidate));
  }

  void try_without_rules() {
    const std::vector<NamedTensor> guessed = tensors_of_largest_dict(weights_);
    if (!base_tensors_.empty()) {
      try_hf_names(base_tensors_);
      // For some models transformers 5 renames or splits tensors as it saves, and loads both forms.
      if (best_->fit.missing.empty() || count_elements(guessed) != count_elements(base_tensors_)) {
        return;
      }
      best_.reset();
    }
    try_hf_names(guessed);
    warn(
        Code::unverified,
        fmt::format("the checkpoint's names and shapes are taken as they are, since {} {}",
                    printable(base_.config_path),
                    base_tensors_.empty() ? "has no rules, and comes without a whole set of weights"
                                          : "has as many weights under other names"));
  }

  [[nodiscard]] int64_t count_elements(std::span<const NamedTensor> tensors) const {
    int64_t count = 0;
    for (const NamedTensor& tensor : tensors) {
      if (!is_tied_head(tensor.names[0], base_.config)) count += volume(tensor.shape);
    }
    return count;
  }

  void try_frameworks(const Mapping& mapping) {
    std::vector<NamedTensor> all;
    for (const bool keeps_the_rest : {false, true}) {
      for (const Framework& framework : mapping.frameworks) {
        if (framework.keeps_the_rest != keeps_the_rest) continue;
        for (const Dialect& dialect : framework.dialects) {
          if (best_ && best_->fit.misfits() == 0) return;
          try_dialect(mapping, framework, dialect, all);
        }
      }
    }
  }

  /// `all` holds the model's tensors, once an earlier dialect has listed them.
  void try_dialect(const Mapping& mapping, const Framework& framework, const Dialect& dialect,
                   std::vector<NamedTensor>& all) {
    Scope scope(mapping, framework, dialect, settings_);
    Candidate candidate{&framework, &dialect, apply_config(framework, dialect, scope)};
    Correspondence& correspondence = candidate.correspondence;
    if (framework.keeps_the_rest) {
      if (all.empty()) all = base_tensors_;
      correspondence.link_unchanged(all);
    } else if (all.empty()) {
      all = correspondence.hf;
      try_hf_names(all);
    }
    // A model cannot be saved in a dialect whose rules leave out some of its tensors.
    if (!correspondence.has_holes && correspondence.hf.size() >= all.size()) {
      consider(std::move(candidate));
    }
  }

  /// A state dict with transformers' names may hold more than the rules know. This keeps the extra
  /// weights that have a place, such as biases, and drops the copies of tied weights.
  void classify_extra_weights() {
    Fit& fit = best_->fit;
    std::set<std::string> known;
    for (const NamedTensor& tensor : best_->correspondence.hf) known.insert(tensor.names[0]);
    const auto is_bias = [&](const std::string& name) {
      return name.ends_with(".bias") && known.contains(name.substr(0, name.rfind('.')) + ".weight");
    };
    std::vector<NamedTensor> kept;
    for (Weight& weight : std::exchange(fit.extra, {})) {
      // Whether a head is tied is judged last, in one way for all.
      const bool has_place = is_in_base_model(weight) || is_tied_head(weight.name, base_.config) ||
                             (is_bias(weight.name) && may_have_any_bias());
      if (has_place && known.insert(weight.name).second) {
        kept.push_back({.names = {weight.name}, .shape = weight.entry->shape});
        fit.found.push_back({weight.entry});
      } else if (!extras_->mapping && is_copy_of_a_weight(*weight.entry)) {
        accounts_.leave_out(*weight.entry, kTiedCopies);
      } else {
        fit.extra.push_back(std::move(weight));
      }
    }
    best_->correspondence.link_unchanged(kept);
    for (const NamedTensor& tensor : base_tensors_) {
      const std::string& name = tensor.names[0];
      if (is_bias(name) && !known.contains(name)) fit.missing.push_back(name);
    }
  }

  [[nodiscard]] bool is_in_base_model(const Weight& weight) const {
    return std::ranges::any_of(base_tensors_, [&](const NamedTensor& tensor) {
      return tensor.names[0] == weight.name && tensor.shape == weight.entry->shape;
    });
  }

  /// Without the base model's weights, only the config's switches tell whether it has biases.
  [[nodiscard]] bool may_have_any_bias() const {
    if (!extras_->mapping || !base_tensors_.empty()) return false;
    for (const auto& item : base_.config.items()) {
      if (item.key().ends_with("_bias") && is_true(item.value())) return true;
    }
    return false;
  }

  [[nodiscard]] bool is_copy_of_a_weight(const Entry& entry) const {
    return std::ranges::any_of(best_->fit.found, [&](const std::vector<const Entry*>& found) {
      return have_same_bits(source_, *found[0], entry, runtime_);
    });
  }

  [[nodiscard]] StateDict select_weights() const {
    std::set<std::string_view> keys;
    for (const std::vector<const Entry*>& found : best_->fit.found) {
      for (const Entry* entry : found) keys.insert(entry->key);
    }
    for (const Weight& weight : best_->fit.extra) keys.insert(weight.entry->key);
    return select_keys(source_, [&](const std::string& key) { return keys.contains(key); });
  }

  void account_for_padding() {
    const Candidate& best = best_.value();
    // A user's own mapping may be for a framework that pads in any way.
    const bool is_built_in = std::ranges::any_of(
        built_in_families(), [&](const Mapping& one) { return &one == extras_->mapping.get(); });
    for (size_t i = 0; i < best.fit.found.size(); ++i) {
      if (best.fit.found[i].empty()) continue;
      accounts_.cut_rows(*best.fit.found[i][0], best.correspondence.stored[i], is_built_in);
    }
  }

  void leave_out_head() {
    const Candidate& best = best_.value();
    for (const Link& link : best.correspondence.links) {
      if (best.correspondence.hf[link.hf].names[0] != kHead) continue;
      accounts_.leave_out(*best.fit.found[link.stored][0], kTiedCopies);
    }
  }

  [[nodiscard]] std::string subject() const {
    std::string text = fmt::format("{} does not fit the model of {}", printable(source_.path()),
                                   printable(base_.config_path));
    if (best_->framework != nullptr) {
      text += fmt::format(" as {} saves it", printable(best_->framework->name));
    } else if (!extras_->mapping) {
      text += fmt::format(", whose model_type {} has no built-in mapping",
                          quote(model_type_of(base_.config)));
    }
    return text;
  }

  const StateDict& source_;
  std::shared_ptr<const ViewExtras> extras_;
  const BaseModel& base_;
  ModelSettings settings_;
  Accounts& accounts_;
  const Runtime& runtime_;
  std::vector<Weight> weights_;
  std::vector<NamedTensor> base_tensors_;  ///< The weights in the base model's folder.
  std::optional<Candidate> best_;
  std::vector<Finding> warnings_;
};

}  // namespace

StateDict fit_to_model(const StateDict& source, std::shared_ptr<const ViewExtras> extras,
                       ModelSettings settings, Accounts& accounts, const Runtime& runtime) {
  return ModelViewer(source, std::move(extras), std::move(settings), accounts, runtime).run();
}

}  // namespace shardkit::models
