#include "formats/models/model_view.hpp"

#include <algorithm>

#include "formats/hugging_face/output_config.hpp"
#include "formats/hugging_face/own_config.hpp"
#include "formats/models/adapter.hpp"
#include "formats/models/architecture.hpp"
#include "formats/models/dequantize.hpp"
#include "formats/models/job_head.hpp"
#include "formats/models/megatron.hpp"
#include "formats/models/model_choice.hpp"
#include "formats/models/viewer.hpp"
#include "formats/models/weights.hpp"
#include "lib/base/errors.hpp"
#include "lib/base/text.hpp"
#include "lib/check/index_check.hpp"
#include "lib/io/file.hpp"
#include "lib/transform/unflatten.hpp"

namespace shardkit::models {
namespace {

using hugging_face::BaseModel;
using hugging_face::kQuantizationConfig;

/// The families are of language models. The same body under another head has other tensors.
bool is_language_model(const Json& config) {
  const Json names = config.value("architectures", Json());
  return !names.is_array() || names.empty() || !names[0].is_string() ||
         names[0].get<std::string>().ends_with("ForCausalLM");
}

/// The weights of `selected` as those of the chosen model. With `keeps_quantized` they stay as they
/// are stored, so no rule of a family can tell their names and shapes.
StateDict view_as_chosen(const StateDict& selected, ModelChoice choice, bool keeps_quantized,
                         const ModelRequest& request, Accounts& accounts) {
  require_scales_with_weights(selected, request.stored);
  const auto base = std::make_shared<BaseModel>(std::move(choice.model));
  ViewExtras extras;
  extras.base = base;
  if (request.options.mapping.empty() && !base->weights && model_type_of(base->config).empty()) {
    throw_cannot_run("{} is no model's config: it has no model_type", printable(base->config_path));
  }

  std::optional<StateDict> plain = merge_adapter(selected, *base, request, accounts);
  if (const BaseModel* untied = plain ? hugging_face::base_model_of(*plain) : nullptr) {
    *base = *untied;
  }
  base->has_merged_adapter = plain.has_value();
  std::optional<OtherHead> head;
  if (request.options.mapping.empty()) {
    head = find_other_head(plain ? *plain : selected, selected, *base);
  }
  if (head) {
    base->config = std::move(head->config);
    accounts.report(make_finding(Code::unverified, {.message = std::move(head->message)}));
    extras.names_no_class = head->is_one_of_several;
  }
  if (head || choice.has_other_tensors) {
    base->weights.reset();
    if (plain) plain = without_heads_of_base(*plain, selected, base->config);
  }
  if (!keeps_quantized) extras.mapping = find_mapping(*base, request.options.mapping);
  if (!plain && !keeps_quantized) {
    const bool tells_blocks = base->config.contains(kQuantizationConfig);
    plain = dequantize(selected, tells_blocks ? base->config : base->config_of_weights,
                       request.options.dequantize_to);
  }
  ModelSettings settings = read_settings(base->config, request);
  const StateDict& source = plain ? *plain : selected;
  if (!extras.mapping && (!settings.args.is_null() || has_framework_names(source))) {
    throw_cannot_run(
        "{} has a training framework's names, and no built-in mapping is for the model_type {}; "
        "write one, and pass it with --mapping",
        printable(source.path()), quote(model_type_of(settings.config)));
  }
  StateDict mapped = fit_to_model(source, extras, std::move(settings), accounts, request.runtime);
  accounts.list_as_mapped(selected);
  accounts.report_to_writer();
  return mapped;
}

bool is_flat_weight(const Entry& entry) {
  return is_flat(entry) && entry.role != EntryRole::optimizer_state;
}

/// The model of the step's own config, if transformers is to load the export by it. The writer has
/// its own words for a source that is damaged, flat or empty, and for a config that does not parse.
std::optional<BaseModel> own_model_of(const StateDict& selected, const ModelRequest& request) {
  const DataFile* config = hugging_face::find_own_config(request.own_files);
  if (config == nullptr || selected.incomplete() || !selected.has_data() ||
      selected.entries().empty() || std::ranges::any_of(selected.entries(), is_flat_weight) ||
      find_json_fault(hugging_face::text_of(*config))) {
    return std::nullopt;
  }
  const hugging_face::OutputNames names =
      hugging_face::choose_output_names(selected, hugging_face::by_name(request.own_files));
  if (names.library != hugging_face::Library::transformers) return std::nullopt;
  return hugging_face::model_of_config(*config->content);
}

}  // namespace

std::shared_ptr<const Mapping> find_mapping(const BaseModel& base, const std::string& file) {
  const std::string type = model_type_of(base.config);
  if (!file.empty()) {
    auto own = std::make_shared<Mapping>(parse_mapping(file, read_text_file(file)));
    if (!own->model_types.empty() && std::ranges::count(own->model_types, type) == 0) {
      throw_cannot_run("{} is for {}, and the model_type of {} is {}", printable(file),
                       printable(join(own->model_types, " and ")), printable(base.config_path),
                       quote(type));
    }
    return own;
  }
  for (const Mapping& family : built_in_families()) {
    if (std::ranges::count(family.model_types, type) > 0 && is_language_model(base.config)) {
      // The built-in families last as long as the program, so this pointer owns nothing.
      return {std::shared_ptr<void>(), &family};
    }
  }
  return nullptr;
}

StateDict view_as_model(const StateDict& selected, const ModelRequest& request) {
  // Keys that were lost with a file would otherwise pass for a model that does not fit.
  if (selected.incomplete()) check_index(selected, request.runtime).require_no_errors();
  if (!selected.has_data()) {
    throw_cannot_run("{} is a plan, with no weights", printable(selected.path()));
  }
  Accounts accounts(request.notes);
  return view_as_chosen(selected, choose_model(request, accounts), /*keeps_quantized=*/false,
                        request, accounts);
}

std::optional<StateDict> view_for_export(const StateDict& selected, const ModelRequest& request) {
  if (std::optional<StateDict> adapter = view_as_adapter(selected, request)) return adapter;
  std::optional<BaseModel> own = own_model_of(selected, request);
  if (!own || is_whole_model(selected, *own)) return std::nullopt;
  const bool keeps_quantized = own->config.contains(kQuantizationConfig) &&
                               hugging_face::has_quantized_weights(selected) &&
                               !has_framework_names(selected);
  Accounts accounts(request.notes);
  return view_as_chosen(selected, {std::move(*own)}, keeps_quantized, request, accounts);
}

}  // namespace shardkit::models
