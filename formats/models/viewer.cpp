#include "formats/models/viewer.hpp"

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "formats/models/architecture.hpp"
#include "formats/models/base_modules.hpp"
#include "formats/models/config_fit.hpp"
#include "formats/models/conversion.hpp"
#include "formats/models/dequantize.hpp"
#include "formats/models/dialects.hpp"
#include "formats/models/expression.hpp"
#include "formats/models/misfit_causes.hpp"
#include "formats/models/own_names.hpp"
#include "formats/models/ties.hpp"
#include "formats/models/transfer.hpp"
#include "formats/models/value_checks.hpp"
#include "formats/models/vocabulary.hpp"
#include "lib/base/keys.hpp"
#include "lib/base/name.hpp"
#include "lib/base/text.hpp"
#include "lib/io/paths.hpp"
#include "lib/numeric/cast.hpp"

namespace shardkit::models {
namespace {

using hugging_face::BaseModel;

bool has_packed_matrices(const StateDict& state_dict) {
  return std::ranges::any_of(state_dict.entries(), [](const Entry& entry) {
    return entry.is_tensor && entry.shape.size() > 1 && !is_castable(entry.dtype) &&
           entry.dtype != DType::int64 && entry.role != EntryRole::optimizer_state;
  });
}

/// The base's weights, dequantized. Nothing if it has none that could be of a kind with `source`.
std::optional<StateDict> plain_weights_of(const BaseModel& base, const StateDict& source) {
  if (!base.weights) return std::nullopt;
  StateDict plain = dequantize(*base.weights, base.config_of_weights, {}).value_or(*base.weights);
  if (base.config_of_weights.contains("quantization_config") && has_packed_matrices(plain) &&
      !has_packed_matrices(source)) {
    return std::nullopt;
  }
  return plain;
}

/// The steps are those of run(). Each makes a state dict of views, and tells `accounts` what it
/// leaves out.
class ModelViewer {
 public:
  ModelViewer(const StateDict& source, const ViewExtras& extras, ModelSettings settings,
              Accounts& accounts, const Runtime& runtime)
      : source_(source),
        mapping_(extras.mapping),
        base_(*extras.base),
        config_(base_.config),
        settings_(std::move(settings)),
        architecture_(Architecture::of(config_)),
        ties_(settings_.config, architecture_),
        base_weights_(plain_weights_of(base_, source)),
        accounts_(accounts),
        runtime_(runtime) {
    if (mapping_) of_family_ = tensors_of_family(*mapping_, settings_);
    list_wanted(base_weights_ ? as_tensors(possible_weights(*base_weights_)) : of_family_);
  }

  StateDict run() && {
    StateDict model = find_model();
    const bool is_listed = !loading_.hf.empty();
    if (is_listed) {
      model = in_a_wanted_form(std::move(model));
      follow_vocabulary(model);
    }
    model = ties_.without_copies(
        model, [&](const std::string& name) { return is_wanted(name, is_listed); }, accounts_,
        runtime_);
    if (!is_listed) list_as_saved(model);
    model = in_saved_form(model);
    if (!base_weights_) forget_absent_mtp(model);
    require_fit_to_config(model);
    return finish(model);
  }

 private:
  void list_wanted(std::span<const NamedTensor> saved) {
    loading_ = conversion_on_load(config_, saved);
    index_wanted();
  }

  void index_wanted() {
    wanted_names_.clear();
    for (const NamedTensor& tensor : wanted()) wanted_names_.insert(tensor.names[0]);
  }

  /// The model's tensors, in the form that the job has them in.
  [[nodiscard]] const std::vector<NamedTensor>& wanted() const {
    return is_in_memory_ ? loading_.stored : loading_.hf;
  }

  [[nodiscard]] bool is_wanted(const std::string& name, bool is_listed) const {
    if (is_listed) return wanted_names_.contains(name);
    return architecture_ && architecture_->has_tensor(name) && !ties_.original_of(name);
  }

  [[nodiscard]] FoundModel search(std::span<const Weight> weights, bool is_likely_saved) const {
    return loading_.hf.empty()
               ? find_unlisted_model(weights, architecture_)
               : find_listed_model(weights, loading_, architecture_, is_likely_saved);
  }

  /// The weights that were found, under the names that they have in the model.
  StateDict take(const StateDict& from, const FoundModel& found) {
    require_one_model(found.fit);
    is_in_memory_ = found.is_in_memory;
    index_wanted();
    StateDictBuilder builder = start_with_weights_of(from, found.fit, runtime_);
    add_under_their_names(found.weights, builder);
    return std::move(builder).finish();
  }

  StateDict find_model() {
    const std::vector<Weight> weights = possible_weights(source_);
    if (weights.empty())
      throw_cannot_run("{} has no weights of a model", printable(source_.path()));
    const FoundModel found = search(weights, /*is_likely_saved=*/false);
    std::optional<DialectFit> dialect;
    if (mapping_) {
      dialect = find_dialect(weights, *mapping_, settings_, of_family_.size(),
                             loading_.hf.empty() ? Fit() : found.fit);
    }
    if (dialect) {
      const StateDict mapped = undo_dialect(source_, std::move(*dialect), *mapping_, settings_,
                                            subject(), accounts_, runtime_);
      return take(mapped,
                  with_all_of(mapped, search(weights_of(mapped), /*is_likely_saved=*/true)));
    }
    StateDict model = take(source_, found);
    std::set<const Entry*> used;
    for (const Weight& weight : found.weights) used.insert(weight.entry);
    accounts_.sort_the_rest(source_, used, runtime_);
    return model;
  }

  static std::vector<Weight> weights_of(const StateDict& model) {
    std::vector<Weight> weights;
    for (const Entry& entry : model.entries()) weights.push_back({entry.key, &entry});
    return weights;
  }

  /// All that a family's rules have made is the model's, even if the base has no place for it.
  static FoundModel with_all_of(const StateDict& mapped, FoundModel found) {
    std::set<const Entry*> taken;
    for (const Weight& weight : found.weights) taken.insert(weight.entry);
    for (const Entry& entry : mapped.entries()) {
      if (!taken.contains(&entry)) found.weights.push_back({entry.key, &entry});
    }
    return found;
  }

  static size_t count_unfit(const StateDict& model, std::span<const NamedTensor> tensors) {
    return model.entries().size() - std::ranges::count_if(tensors, [&](const NamedTensor& tensor) {
             const Entry* entry = model.find(tensor.names[0]);
             return entry != nullptr && entry->shape == tensor.shape;
           });
  }

  /// transformers loads some models from several forms, and the job may have another than the base.
  StateDict in_a_wanted_form(StateDict model) {
    const size_t unfit = count_unfit(model, wanted());
    if (unfit == 0) return model;
    StateDict loaded = as_in_memory(model, config_, runtime_);
    if (count_unfit(loaded, loading_.stored) >= unfit) return model;
    is_in_memory_ = true;
    index_wanted();
    return loaded;
  }

  void follow_vocabulary(const StateDict& model) {
    const std::optional<int64_t> old_size =
        vocabulary_size_of(base_weights_ ? base_.config_of_weights : config_);
    if (!old_size) return;
    const std::optional<int64_t> size = find_new_vocabulary_size(model, wanted(), *old_size);
    if (!size) return;
    std::vector<NamedTensor> saved = loading_.hf;
    for (const Link& link : loading_.links) {
      const Entry* entry = model.find(wanted()[is_in_memory_ ? link.stored : link.hf].names[0]);
      Shape& shape = saved[link.hf].shape;
      if (entry == nullptr || shape.empty() || shape[0] != *old_size) continue;
      if (!entry->shape.empty() && entry->shape[0] == *size) shape[0] = *size;
    }
    list_wanted(saved);
    replaced_vocabulary_size_ = old_size;
    if (vocabulary_size_of(config_) == size) return;
    set_vocabulary_size(config_, *size);
    warn(fmt::format(
        "the job has {} where {} says {}, so vocab_size follows the job; the tokenizer must be the "
        "job's too",
        count_of(*size, "token"), printable(base_.config_path), *old_size));
  }

  /// With no list of the model's tensors, the job's own are taken for them.
  void list_as_saved(const StateDict& model) {
    std::vector<Weight> weights = weights_of(model);
    const auto is_known = [&](const Weight& one) { return architecture_->has_tensor(one.name); };
    if (architecture_ &&
        std::cmp_greater(2 * std::ranges::count_if(weights, is_known), weights.size())) {
      std::erase_if(weights, [&](const Weight& weight) { return is_outside_class(weight.name); });
    }
    if (!architecture_) {
      warn(fmt::format(
          "the checkpoint's names and shapes are taken as they are, since {} is of no known "
          "architecture, and comes without a whole set of weights",
          printable(base_.config_path)));
    }
    loading_ = conversion_on_save(config_, as_tensors(weights));
    is_in_memory_ = true;
  }

  /// Whether from_pretrained would pass over the tensor, as it does a value head.
  [[nodiscard]] bool is_outside_class(const std::string& name) const {
    const std::string module = name.substr(0, name.find('.'));
    return architecture_ && !is_of_mtp(name, config_) && architecture_->lacks_module(module) &&
           architecture_->lacks_module(architecture_->body_prefix() + "." + module);
  }

  /// Whether the config gives a place to a tensor that the list of wanted ones does not have.
  [[nodiscard]] bool has_place(const std::string& name) const {
    const auto has_name = [&](const NamedTensor& tensor) { return tensor.names[0] == name; };
    // A tied weight that is still here has proved to be a weight of its own.
    if (ties_.original_of(name) || is_of_mtp(name, config_)) return true;
    if (base_weights_) {
      // The job may have untied the head.
      const std::optional<Architecture> of_base = Architecture::of(base_.config_of_weights);
      return Ties(base_.config_of_weights, of_base).original_of(name).has_value();
    }
    // A family's rules may lack the biases that a switch of the config adds.
    const bool is_bias = name.ends_with(".bias") &&
                         wanted_names_.contains(name.substr(0, name.rfind('.')) + ".weight");
    for (const auto& item : config_.items()) {
      if (is_bias && item.key().ends_with("_bias") && is_true(item.value())) return true;
    }
    return std::ranges::any_of(of_family_, has_name);
  }

  [[nodiscard]] bool is_copy_of_a_weight(const StateDict& model, const Entry& entry,
                                         const Fit& fit) const {
    return !mapping_ && std::ranges::any_of(fit.found, [&](const std::vector<const Entry*>& found) {
      return !found.empty() && have_same_bits(model, *found[0], entry, runtime_);
    });
  }

  /// Sorts the wanted tensors that the job lacks: some come from the base, and the rest are
  /// missing.
  std::vector<std::string> sort_the_absent(Fit& fit) const {
    BaseModules modules(base_.config_of_weights, architecture_);
    const auto is_found = [&](const Link& link) {
      return !fit.found[is_in_memory_ ? link.stored : link.hf].empty();
    };
    for (const Link& link : loading_.links) {
      if (is_found(link)) modules.add_trained(loading_.stored[link.stored].names[0]);
    }
    std::set<std::string> filled;
    std::set<std::string> missing;
    for (const Link& link : loading_.links) {
      const std::string& in_memory = loading_.stored[link.stored].names[0];
      if (is_found(link)) continue;
      if (base_weights_ && modules.may_fill(in_memory)) {
        filled.insert(loading_.hf[link.hf].names[0]);
      } else if (!is_spare_copy(in_memory)) {
        missing.insert(wanted()[is_in_memory_ ? link.stored : link.hf].names[0]);
      }
    }
    fit.missing.assign(missing.begin(), missing.end());
    return {filled.begin(), filled.end()};
  }

  /// Whether the list has the tensor, and also the one that it is tied to.
  [[nodiscard]] bool is_spare_copy(const std::string& name) const {
    const std::optional<std::string> original = ties_.original_of(name);
    const auto is_original = [&](const NamedTensor& one) { return one.names[0] == *original; };
    return original && (original->empty() || std::ranges::any_of(loading_.stored, is_original));
  }

  StateDict in_saved_form(const StateDict& model) {
    Fit fit;
    for (const NamedTensor& tensor : wanted()) {
      const Entry* entry = model.find(tensor.names[0]);
      fit.found.push_back(entry != nullptr ? std::vector{entry} : std::vector<const Entry*>());
    }
    filled_ = sort_the_absent(fit);
    const std::set<const Entry*> used = used_entries(fit);
    std::vector<Weight> placed;
    for (Weight& weight : weights_of(model)) {
      if (used.contains(weight.entry)) continue;
      if (has_place(weight.name)) {
        placed.push_back(std::move(weight));
      } else if (is_copy_of_a_weight(model, *weight.entry, fit)) {
        accounts_.leave_out(*weight.entry, kTiedCopies);
      } else {
        fit.extra.push_back(std::move(weight));
      }
    }
    require_exact_fit(fit, subject(), accounts_,
                      cause_of_missing(fit, base_weights_ ? base_.config_path : ""));

    StateDictBuilder builder = start_mapped_state_dict(model, nullptr);
    Correspondence unchanged;
    if (!is_in_memory_) unchanged.link_unchanged(loading_.hf);
    transfer(model, is_in_memory_ ? loading_ : unchanged, fit, Direction::to_hf, accounts_,
             runtime_, builder);
    Fit of_placed;
    for (const Weight& weight : placed) of_placed.found.push_back({weight.entry});
    transfer(model, conversion_on_save(config_, as_tensors(placed)), of_placed, Direction::to_hf,
             accounts_, runtime_, builder);
    fill_from_base(builder);
    return std::move(builder).finish();
  }

  void fill_from_base(StateDictBuilder& builder) const {
    if (filled_.empty() || !base_weights_) return;
    const AdoptedStorage storage = builder.adopt_storage_of(*base_weights_);
    const std::set<std::string_view> names(filled_.begin(), filled_.end());
    for (const Weight& weight : possible_weights(*base_weights_)) {
      if (!names.contains(weight.name)) continue;
      Entry entry = storage.renumbered(*weight.entry);
      if (entry.shape.size() == 2 && entry.shape[0] == replaced_vocabulary_size_) {
        throw_cannot_run(
            "{} would come from the base, and has a row for each of the base's tokens; --model {} "
            "leaves out what the job never had",
            quote(weight.name), printable(base_.config_path));
      }
      entry.set_made_from("the base");
      add_under_their_names(std::array{Weight{weight.name, &entry}}, builder);
    }
    accounts_.list_as_added("the job never had them, so they come from the base", filled_);
  }

  /// A server that is told of MTP layers looks for their weights.
  void forget_absent_mtp(const StateDict& model) {
    const auto is_mtp = [&](const Entry& entry) { return is_of_mtp(entry.key, config_); };
    if (std::ranges::any_of(model.entries(), is_mtp)) return;
    accounts_.list_as_added(
        "the config says 0, since the job has no MTP layer and no base gives one",
        remove_mtp_counts(config_));
  }

  /// A base's weights decide over its config, so the model may misfit that as the base does.
  void require_fit_to_config(const StateDict& model) const {
    const std::vector<std::string> misfits = find_misfits(model, config_);
    if (misfits.empty()) return;
    if (base_weights_ && !find_misfits(*base_weights_, base_.config_of_weights).empty()) return;
    throw_cannot_run("{}: {}", subject(), join(misfits, "; "));
  }

  StateDict finish(const StateDict& model) {
    auto extras = std::make_shared<ViewExtras>();
    auto base = std::make_shared<BaseModel>(base_);
    base->config = config_;
    extras->base = std::move(base);
    extras->mapping = mapping_;
    StateDictBuilder builder = start_mapped_state_dict(model, std::move(extras));
    builder.first_origin().other_sources.push_back(parent_of(base_.config_path));
    for (Finding& warning : warnings_) builder.report(std::move(warning));
    accounts_.report_to_reader(builder);
    // Layer by layer is the order in which a loader wants them.
    std::vector<Weight> weights = weights_of(model);
    std::ranges::sort(weights, natural_less, &Weight::name);
    add_under_their_names(weights, builder);
    return std::move(builder).finish();
  }

  void warn(std::string message) {
    warnings_.push_back(make_finding(Code::unverified, {.message = std::move(message)}));
  }

  [[nodiscard]] std::string subject() const {
    return fmt::format("{} does not fit the model of {}", printable(source_.path()),
                       printable(base_.config_path));
  }

  const StateDict& source_;
  std::shared_ptr<const Mapping> mapping_;
  const BaseModel& base_;
  Json config_;  ///< The output's.
  ModelSettings settings_;
  std::optional<Architecture> architecture_;
  Ties ties_;
  std::optional<StateDict> base_weights_;
  Accounts& accounts_;
  const Runtime& runtime_;

  std::vector<NamedTensor> of_family_;
  /// The tensors that the output is to have, which are its `hf` side, and their form in memory.
  Correspondence loading_;
  bool is_in_memory_ = true;
  std::set<std::string> wanted_names_;
  std::optional<int64_t> replaced_vocabulary_size_;
  std::vector<std::string> filled_;
  std::vector<Finding> warnings_;
};

}  // namespace

StateDict fit_to_model(const StateDict& source, std::shared_ptr<const ViewExtras> extras,
                       ModelSettings settings, Accounts& accounts, const Runtime& runtime) {
  return ModelViewer(source, *extras, std::move(settings), accounts, runtime).run();
}

}  // namespace shardkit::models
