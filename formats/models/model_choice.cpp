#include "formats/models/model_choice.hpp"

#include <algorithm>

#include "formats/hugging_face/own_config.hpp"
#include "formats/models/architecture.hpp"
#include "formats/models/config_fit.hpp"
#include "formats/models/conversion.hpp"
#include "formats/models/weights.hpp"
#include "lib/base/errors.hpp"
#include "lib/base/text.hpp"
#include "lib/format/training_state.hpp"

namespace shardkit::models {
namespace {

using hugging_face::BaseModel;

constexpr const char* kTextConfig = "text_config";

/// Whether `inner` is the config of the language model inside `outer`.
bool is_text_config_of(const Json& inner, const Json& outer) {
  const Json text = outer.value(kTextConfig, Json());
  return text.is_object() && model_type_of(text) == model_type_of(inner);
}

void report_differences(const hugging_face::ConfigDifferences& differences, const BaseModel& own,
                        const BaseModel& base, const ModelRequest& request, Accounts& accounts) {
  if (!differences.shaping.empty()) {
    accounts.report(make_finding(
        Code::own_config,
        {.message = fmt::format("{} disagrees with the base's config, and wins: {}; to take the "
                                "base's, pass --model {}",
                                printable(own.config_path), join(differences.shaping, "; "),
                                printable(base.config_path))}));
  }
  if (request.notes == nullptr) return;
  std::vector<std::string> keys;
  for (const std::string& name : differences.bookkeeping) {
    keys.push_back(fmt::format("{}: {}", hugging_face::kModelConfig, name));
  }
  request.notes->key_actions.add(FileAction::Kind::copy,
                                 "the step's own config differs from the base's in these",
                                 std::move(keys));
}

ModelChoice with_own_config(BaseModel base, BaseModel own, const ModelRequest& request,
                            Accounts& accounts) {
  const bool is_same_type = model_type_of(own.config) == model_type_of(base.config);
  const bool is_inner = !is_same_type && is_text_config_of(own.config, base.config);
  const bool is_outer = !is_same_type && is_text_config_of(base.config, own.config);
  if (!is_same_type && !is_inner && !is_outer) {
    throw_cannot_run(
        "{} has the model_type {}, and the base's is {}; name the model that the job started from, "
        "leave out --model, or override the step's config with --model {}",
        printable(own.config_path), quote(model_type_of(own.config)),
        quote(model_type_of(base.config)), printable(base.config_path));
  }
  const Json of_base = is_inner ? base.config[kTextConfig] : base.config;
  const hugging_face::ConfigDifferences differences = hugging_face::compare_configs(
      with_defaults(is_outer ? own.config[kTextConfig] : own.config), with_defaults(of_base));
  report_differences(differences, own, base, request, accounts);
  const bool has_other_tensors = !is_inner && (is_outer || differences.have_other_tensors);
  if (base.weights && !has_other_tensors) hugging_face::restore_counts_of_base(own.config, of_base);
  if (!is_inner) {
    hugging_face::replace_config(base, std::move(own));
  } else if (!differences.shaping.empty()) {
    own.config.erase("architectures");
    base.config[kTextConfig] = std::move(own.config);
  }
  return {std::move(base), has_other_tensors};
}

/// A config that --model names by itself is the way to overrule the step's, even a damaged one.
void report_overruled(const DataFile& own, const BaseModel& named, Accounts& accounts) {
  if (find_json_fault(hugging_face::text_of(own))) return;
  const BaseModel of_step = hugging_face::model_of_config(*own.content);
  const std::vector<std::string> settings =
      hugging_face::compare_configs(with_defaults(named.config), with_defaults(of_step.config))
          .shaping;
  if (settings.empty()) return;
  accounts.report(make_finding(
      Code::own_config,
      {.message = fmt::format("{} overrules the step's own config: {}; to keep the step's, give "
                              "--model a folder or leave it out",
                              printable(named.config_path), join(settings, "; "))}));
}

/// Whether the config lies in the very folder of the weights, as in a model's folder.
bool lies_with_weights(const std::string& config_path, const StateDict& weights) {
  return config_path == weights.origin().folder.path_of(hugging_face::kModelConfig);
}

bool has_training_tensors(const StateDict& state_dict) {
  TrainingState state;
  return std::ranges::any_of(state_dict.entries(), [&](const Entry& entry) {
    return entry.is_tensor && state.has(entry);
  });
}

/// Whether a wrapper, or a dict that the job put its model into, shows in the keys. The dicts of a
/// model that was saved module by module are part of its names.
bool has_wrapped_keys(const StateDict& selected) {
  const std::vector<Weight> weights = possible_weights(selected);
  const std::vector<NamedTensor> inner = tensors_of_largest_dict(weights);
  const auto is_stored = [&](const NamedTensor& tensor) {
    return selected.find(tensor.names[0]) != nullptr;
  };
  if (std::ranges::all_of(inner, is_stored)) return false;
  const auto may_be_of_model = [](const Weight& weight) {
    return names_primary_copy(weight.name) && !weight.entry->shape.empty();
  };
  return std::ranges::count_if(weights, may_be_of_model) <= std::ssize(inner) ||
         has_training_tensors(selected);
}

/// Whether save_pretrained would write just these tensors.
bool has_saved_form(const StateDict& selected, const Json& config,
                    const Architecture& architecture) {
  std::vector<NamedTensor> tensors;
  for (const Entry& entry : selected.entries()) {
    if (!entry.is_tensor) continue;
    if (architecture.tied_to(entry.key)) return false;
    tensors.push_back({.names = {entry.key}, .shape = entry.shape});
  }
  return std::ranges::all_of(conversion_on_save(config, tensors).hf, [&](const NamedTensor& saved) {
    const Entry* stored = selected.find(saved.names[0]);
    return stored != nullptr && stored->shape == saved.shape;
  });
}

}  // namespace

ModelChoice choose_model(const ModelRequest& request, Accounts& accounts) {
  const DataFile* own = hugging_face::find_own_config(request.own_files);
  if (request.options.model.empty()) {
    if (own != nullptr && !lies_with_weights(std::string(own->content->path()), request.stored)) {
      return {hugging_face::model_of_config(*own->content)};
    }
    return {hugging_face::open_base_model(request.stored.origin().folder.path(), request.runtime)};
  }
  BaseModel base = hugging_face::open_base_model(request.options.model, request.runtime);
  if (own != nullptr && !base.is_folder) report_overruled(*own, base, accounts);
  if (own == nullptr || !base.is_folder) return {std::move(base)};
  return with_own_config(std::move(base), hugging_face::model_of_config(*own->content), request,
                         accounts);
}

bool is_whole_model(const StateDict& selected, const BaseModel& own) {
  if (has_wrapped_keys(selected)) return false;
  const bool is_beside = lies_with_weights(own.config_path, selected);
  const std::vector<std::string>& read_through = selected.origin().index_files;
  const bool is_model_folder =
      is_beside && !read_through.empty() &&
      hugging_face::library_of_file(read_through[0]) == hugging_face::Library::transformers;
  const std::optional<Architecture> architecture = Architecture::of(own.config);
  if (!architecture) return is_model_folder || !has_framework_names(selected);
  if (!is_model_folder && has_training_tensors(selected)) return false;
  // A published model need not have the form that save_pretrained gives it.
  return find_misfits(selected, own.config).empty() &&
         (is_beside || has_saved_form(selected, own.config, *architecture));
}

}  // namespace shardkit::models
