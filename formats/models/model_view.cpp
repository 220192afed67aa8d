#include "formats/models/model_view.hpp"

#include <algorithm>

#include "formats/models/adapter.hpp"
#include "formats/models/architecture.hpp"
#include "formats/models/dequantize.hpp"
#include "formats/models/megatron.hpp"
#include "formats/models/viewer.hpp"
#include "formats/models/weights.hpp"
#include "lib/base/errors.hpp"
#include "lib/base/text.hpp"
#include "lib/check/index_check.hpp"
#include "lib/io/file.hpp"

namespace shardkit::models {
namespace {

using hugging_face::BaseModel;

/// The families are of language models. The same body under another head has other tensors.
bool is_language_model(const Json& config) {
  const Json names = config.value("architectures", Json());
  return !names.is_array() || names.empty() || !names[0].is_string() ||
         names[0].get<std::string>().ends_with("ForCausalLM");
}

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

}  // namespace

StateDict view_as_model(const StateDict& selected, const ModelRequest& request) {
  const auto& [options, stored, own_files, notes, runtime] = request;
  // Keys that were lost with a file would otherwise pass for a model that does not fit.
  if (selected.incomplete()) check_index(selected, runtime).require_no_errors();
  if (!selected.has_data()) {
    throw_cannot_run("{} is a plan, with no weights", printable(selected.path()));
  }
  require_scales_with_weights(selected, stored);
  auto extras = std::make_shared<ViewExtras>();
  extras->base = std::make_shared<BaseModel>(hugging_face::open_base_model(
      options.model.empty() ? stored.origin().folder.path() : options.model, runtime));
  extras->mapping = find_mapping(*extras->base, options.mapping);
  if (!extras->mapping && !extras->base->weights && model_type_of(extras->base->config).empty()) {
    throw_cannot_run("{} is no model's config: it has no model_type",
                     printable(extras->base->config_path));
  }

  ModelSettings settings = read_settings(extras->base->config, request);
  Accounts accounts(notes);
  std::optional<StateDict> plain = merge_adapter(selected, *extras->base, request, accounts);
  if (const BaseModel* untied = plain ? hugging_face::base_model_of(*plain) : nullptr) {
    extras->base = std::make_shared<BaseModel>(*untied);
    settings.config = untied->config;
  }
  if (!plain) plain = dequantize(selected, settings.config, options.dequantize_to);
  const StateDict& source = plain ? *plain : selected;
  if (!extras->mapping && (!settings.args.is_null() || has_framework_names(source))) {
    throw_cannot_run(
        "{} has a training framework's names, and no built-in mapping is for the model_type {}; "
        "write one, and pass it with --mapping",
        printable(source.path()), quote(model_type_of(settings.config)));
  }
  StateDict mapped =
      fit_to_model(source, std::move(extras), std::move(settings), accounts, runtime);
  accounts.list_as_mapped(selected);
  accounts.report_to_writer();
  return mapped;
}

std::optional<StateDict> view_for_export(const StateDict& selected, const ModelRequest& request) {
  return view_as_adapter(selected, request);
}

}  // namespace shardkit::models
