#include "formats/models/viewer.hpp"

#include <algorithm>
#include <utility>

#include "formats/models/architecture.hpp"
#include "formats/models/base_modules.hpp"
#include "formats/models/config_fit.hpp"
#include "formats/models/conversion.hpp"
#include "formats/models/dequantize.hpp"
#include "formats/models/dialects.hpp"
#include "formats/models/own_names.hpp"
#include "formats/models/placement.hpp"
#include "formats/models/ties.hpp"
#include "formats/models/transfer.hpp"
#include "formats/models/vocabulary.hpp"
#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"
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

size_t count_unfit(const StateDict& model, std::span<const NamedTensor> tensors) {
  return model.entries().size() - std::ranges::count_if(tensors, [&](const NamedTensor& tensor) {
           const Entry* entry = model.find(tensor.names[0]);
           return entry != nullptr && entry->shape == tensor.shape;
         });
}

/// All that a family's rules have made is the model's, even if the base has no place for it.
FoundModel with_all_of(const StateDict& mapped, FoundModel found) {
  std::set<const Entry*> taken;
  for (const Weight& weight : found.weights) taken.insert(weight.entry);
  for (const Entry& entry : mapped.entries()) {
    if (!taken.contains(&entry)) found.weights.push_back({entry.key, &entry});
  }
  return found;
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
        names_no_class_(extras.names_no_class),
        settings_(std::move(settings)),
        target_{.base = base_,
                .config = base_.config,
                .architecture = Architecture::of(base_.config),
                .base_weights = plain_weights_of(base_, source)},
        accounts_(accounts),
        runtime_(runtime) {
    if (mapping_) target_.of_family = tensors_of_family(*mapping_, settings_);
    list_wanted(target_.base_weights ? as_tensors(weights_in(*target_.base_weights))
                                     : target_.of_family);
  }

  StateDict run() && {
    StateDict model = find_model();
    if (!target_.wanted.empty()) model = in_a_wanted_form(std::move(model));
    follow_vocabulary(model);
    model = without_tied_copies(model);
    if (target_.wanted.empty()) list_the_jobs_own(model);
    model = place_weights(model, target_, subject(), accounts_, runtime_);
    if (!target_.base_weights) forget_absent_mtp(model);
    require_fit_to_config(model);
    return finish(model);
  }

 private:
  [[nodiscard]] std::vector<Weight> weights_in(const StateDict& state_dict) const {
    return possible_weights(state_dict, [&](std::string_view name) { return is_known(name); });
  }

  void list_wanted(std::span<const NamedTensor> saved) {
    target_.wanted = {conversion_on_load(target_.config, saved), target_.wanted.form_of_job()};
  }

  [[nodiscard]] FoundModel search(std::span<const Weight> weights, ModelForm likely) const {
    const std::optional<Architecture>& architecture = target_.architecture;
    if (target_.wanted.empty()) {
      return find_unlisted_model(weights, target_.config, architecture, likely);
    }
    FoundModel listed = find_listed_model(weights, target_.wanted, architecture, likely);
    if (listed.fit.missing.empty() || !architecture) return listed;
    // The job may have a saved form that is not the base's.
    FoundModel other = find_unlisted_model(weights, target_.config, architecture, likely);
    const bool is_better = other.form == ModelForm::saved &&
                           used_entries(other.fit).size() > used_entries(listed.fit).size();
    return is_better ? std::move(other) : std::move(listed);
  }

  /// The weights that were found, under the names that they have in the model.
  StateDict take(const StateDict& from, const FoundModel& found) {
    require_one_model(found.fit);
    target_.wanted.set_form_of_job(found.form);
    StateDictBuilder builder = start_with_weights_of(from, found.fit, runtime_);
    add_under_their_names(found.weights, builder);
    return std::move(builder).finish();
  }

  StateDict find_model() {
    const std::vector<Weight> weights = weights_in(source_);
    if (weights.empty()) {
      throw_cannot_run("{} has no weights of a model", printable(source_.path()));
    }
    const FoundModel found = search(weights, ModelForm::in_memory);
    std::optional<DialectFit> dialect;
    if (mapping_) {
      dialect = find_dialect(weights, *mapping_, settings_, target_.of_family.size(),
                             target_.wanted.empty() ? Fit() : found.fit);
    }
    if (dialect) {
      const StateDict mapped = undo_dialect(source_, std::move(*dialect), *mapping_, settings_,
                                            subject(), accounts_, runtime_);
      return take(mapped, with_all_of(mapped, search(weights_of(mapped), ModelForm::saved)));
    }
    StateDict model = take(source_, found);
    std::set<const Entry*> used;
    for (const Weight& weight : found.weights) used.insert(weight.entry);
    accounts_.sort_the_rest(source_, used, runtime_);
    return model;
  }

  /// transformers loads some models from several forms, and the job may have another than the base.
  StateDict in_a_wanted_form(StateDict model) {
    WantedTensors& wanted = target_.wanted;
    const size_t unfit = count_unfit(model, wanted.in_job());
    if (unfit == 0) return model;
    StateDict loaded = as_in_memory(model, target_.config, runtime_);
    if (count_unfit(loaded, wanted.in_form(ModelForm::in_memory)) >= unfit) return model;
    wanted.set_form_of_job(ModelForm::in_memory);
    return loaded;
  }

  void follow_vocabulary(const StateDict& model) {
    const std::optional<int64_t> old_size =
        vocabulary_size_of(target_.base_weights ? base_.config_of_weights : target_.config);
    if (!old_size) return;
    std::optional<int64_t> size;
    if (!target_.wanted.empty()) {
      size = find_new_vocabulary_size(model, target_.wanted.in_job(), *old_size);
    } else if (target_.architecture) {
      const StateDict loaded = as_in_memory(model, target_.config, runtime_);
      size = find_new_vocabulary_size(
          loaded, tensors_with_token_rows(loaded, *target_.architecture), *old_size);
    }
    if (!size) return;
    require_no_bias_for(model, *old_size);
    list_wanted(with_shapes_of(model, target_.wanted));
    target_.replaced_vocabulary_size = old_size;
    if (vocabulary_size_of(target_.config) == size) return;
    set_vocabulary_size(target_.config, *size);
    warn(fmt::format(
        "the job has {} where {} says {}, so vocab_size follows the job; the tokenizer must be the "
        "job's too",
        count_of(*size, "token"), printable(base_.config_path), *old_size));
  }

  StateDict without_tied_copies(const StateDict& model) {
    const Ties ties(settings_.config, target_.architecture);
    const auto is_wanted = [&](const std::string& name) {
      if (!target_.wanted.empty()) return target_.wanted.has(name);
      if (ties.are_of_another_class() && model.find(name) == nullptr) return false;
      return is_known(name) && !ties.original_of(name);
    };
    return ties.without_copies(model, is_wanted, accounts_, runtime_);
  }

  [[nodiscard]] bool is_known(std::string_view name) const {
    return target_.architecture && target_.architecture->has_tensor(name);
  }

  /// With no list of the model's tensors, the job's own are taken for them.
  void list_the_jobs_own(const StateDict& model) {
    std::vector<Weight> weights = weights_of(model);
    if (!target_.architecture || !target_.architecture->holds_body()) {
      warn(fmt::format(
          "the checkpoint's names and shapes are taken as they are, since {} is of no known "
          "architecture, and comes without a whole set of weights",
          printable(base_.config_path)));
    }
    if (target_.wanted.form_of_job() == ModelForm::saved) {
      const Correspondence loading = conversion_on_load(target_.config, as_tensors(weights));
      std::set<std::string> outside;
      for (const Link& link : loading.links) {
        if (!is_outside_class(loading.stored[link.stored].names[0])) continue;
        outside.insert(loading.hf[link.hf].names[0]);
      }
      std::erase_if(weights, [&](const Weight& one) { return outside.contains(one.name); });
      return list_wanted(as_tensors(weights));
    }
    const auto known =
        std::ranges::count_if(weights, [&](const Weight& one) { return is_known(one.name); });
    if (2 * known > std::ssize(weights)) {
      std::erase_if(weights, [&](const Weight& one) { return is_outside_class(one.name); });
    }
    target_.wanted = {conversion_on_save(target_.config, as_tensors(weights)),
                      ModelForm::in_memory};
  }

  /// Whether from_pretrained would pass over the tensor, as it does a value head.
  [[nodiscard]] bool is_outside_class(const std::string& name) const {
    const std::optional<Architecture>& architecture = target_.architecture;
    const std::string module = name.substr(0, name.find('.'));
    return architecture && !is_of_mtp(name, target_.config) && architecture->lacks_module(module) &&
           architecture->lacks_module(architecture->body_prefix() + "." + module);
  }

  /// A server that is told of MTP layers looks for their weights.
  void forget_absent_mtp(const StateDict& model) {
    const auto is_mtp = [&](const Entry& entry) { return is_of_mtp(entry.key, target_.config); };
    if (std::ranges::any_of(model.entries(), is_mtp)) return;
    accounts_.list_as_added(
        "the config says 0, since the job has no MTP layer and no base gives one",
        remove_mtp_counts(target_.config));
  }

  /// A base's weights decide over its config, so the model may misfit that as the base does.
  void require_fit_to_config(const StateDict& model) const {
    const std::vector<std::string> misfits = find_misfits(model, target_.config);
    if (misfits.empty()) return;
    const std::optional<StateDict>& of_base = target_.base_weights;
    if (of_base && !find_misfits(*of_base, base_.config_of_weights).empty()) return;
    throw_cannot_run("{}: {}", subject(), join(misfits, "; "));
  }

  StateDict finish(const StateDict& model) {
    auto extras = std::make_shared<ViewExtras>();
    auto base = std::make_shared<BaseModel>(base_);
    base->config = target_.config;
    if (names_no_class_) base->config.erase("architectures");
    extras->base = std::move(base);
    extras->mapping = mapping_;
    StateDictBuilder builder = start_mapped_state_dict(model, std::move(extras));
    builder.first_origin().other_sources.push_back(base_.folder);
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
  bool names_no_class_;
  ModelSettings settings_;
  TargetModel target_;
  Accounts& accounts_;
  const Runtime& runtime_;
  std::vector<Finding> warnings_;
};

}  // namespace

StateDict fit_to_model(const StateDict& source, const ViewExtras& extras, ModelSettings settings,
                       Accounts& accounts, const Runtime& runtime) {
  return ModelViewer(source, extras, std::move(settings), accounts, runtime).run();
}

}  // namespace shardkit::models
