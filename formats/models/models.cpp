#include <algorithm>
#include <array>

#include "formats/common/formats.hpp"
#include "formats/hugging_face/config.hpp"
#include "formats/hugging_face/output_config.hpp"
#include "formats/hugging_face/own_config.hpp"
#include "formats/models/dequantize.hpp"
#include "formats/models/float32.hpp"
#include "formats/models/folder_fit.hpp"
#include "formats/models/megatron.hpp"
#include "formats/models/model_view.hpp"
#include "formats/models/settings_check.hpp"
#include "formats/models/transfer.hpp"
#include "formats/models/weights.hpp"
#include "lib/base/text.hpp"

namespace shardkit::models {
namespace {

struct Target {
  std::string_view name;
  std::string_view title;
  std::string_view description;
  /// Adds what the framework needs besides tensors. Null if it needs nothing.
  decltype(&complete_for_megatron) complete = nullptr;
};

constexpr std::array kTargets = {
    Target{"megatron", "Megatron",
           "megatron is a folder for Megatron's --load, made from a transformers model.",
           complete_for_megatron},
    Target{"torchtitan", "torchtitan",
           "torchtitan is one for its initial_load_path, of the newest version unless told."},
};

/// The first dialect that can hold the model, or the one that is asked for.
std::pair<const Dialect*, Correspondence> choose_dialect(const Mapping& mapping,
                                                         const Framework& framework,
                                                         const std::string& wanted,
                                                         const ModelSettings& settings) {
  std::vector<std::string> names;
  for (const Dialect& dialect : framework.dialects) {
    names.push_back(dialect.name);
    if (!wanted.empty() && dialect.name != wanted) continue;
    Scope scope(mapping, framework, dialect, settings);
    scope.run_checks();
    Correspondence correspondence = apply_config(framework, dialect, scope);
    if (!correspondence.has_holes) return {&dialect, std::move(correspondence)};
  }
  if (!wanted.empty() && std::ranges::count(names, wanted) == 0) {
    throw_cannot_run("{} has no {} for {}; it has {}", printable(mapping.file), quote(wanted),
                     framework.name, printable(join(names, ", ")));
  }
  throw_cannot_run("the layers of this model differ, so {} cannot stack them", framework.name);
}

FrameworkOutput write_for(const Target& target, const std::string& dialect_name,
                          const StateDict& mapped, const ViewExtras& extras,
                          std::optional<DType> cast_to, WriteNotes& notes, const Runtime& runtime) {
  const hugging_face::BaseModel& base = *extras.base;
  const Framework* framework = extras.mapping ? extras.mapping->framework(target.name) : nullptr;
  if (framework == nullptr) {
    throw_cannot_run(
        "there are no rules for {} and a language model of the model_type {}; write them, and pass "
        "them with --mapping",
        target.name, show_value(base.config.value("model_type", Json())));
  }
  require_dequantized(mapped, base.config);
  auto [dialect, correspondence] =
      choose_dialect(*extras.mapping, *framework, dialect_name, {.config = base.config});
  std::vector<Weight> weights;
  for (const Entry& entry : mapped.entries()) weights.push_back({entry.key, &entry});
  if (framework->keeps_the_rest) correspondence.link_unchanged(tensors_of_largest_dict(weights));
  const Fit fit = fit_weights(weights, correspondence.hf);
  Accounts accounts(&notes);
  require_exact_fit(
      fit, fmt::format("{} cannot be written for {}", printable(mapped.path()), target.name),
      accounts);

  StateDictBuilder builder = start_mapped_state_dict(mapped, nullptr);
  transfer(mapped, correspondence, fit, Direction::from_hf, accounts, runtime, builder);
  accounts.sort_the_rest(mapped, used_entries(fit), runtime);
  Json config = base.config;
  if (cast_to) config["dtype"] = dtype_name(*cast_to);
  JobSettings job = settings_for_job(*extras.mapping, *framework, *dialect, config);
  for (Finding& finding : job.findings) accounts.report(std::move(finding));
  accounts.report_to_writer();
  FrameworkOutput output;
  if (target.complete != nullptr) {
    target.complete(correspondence.stored, *dialect, job.args, builder, output);
  }
  output.state_dict = std::make_shared<StateDict>(std::move(builder).finish());
  return output;
}

class BuiltInModels final : public Models {
 public:
  [[nodiscard]] StateDict view(const StateDict& selected,
                               const ModelRequest& request) const override {
    return view_as_model(selected, request);
  }

  [[nodiscard]] std::optional<StateDict> view_for_export(
      const StateDict& selected, const ModelRequest& request) const override {
    return models::view_for_export(selected, request);
  }

  [[nodiscard]] std::vector<FormatInfo> targets() const override {
    std::vector<FormatInfo> listed;
    for (const Target& target : kTargets) {
      listed.push_back({.name = std::string(target.name),
                        .title = std::string(target.title),
                        .is_target = true,
                        .description = std::string(target.description),
                        .has_dialects = true});
    }
    return listed;
  }

  [[nodiscard]] std::optional<FrameworkOutput> for_framework(
      const StateDict& source, const std::string& target, std::optional<DType> cast_to,
      WriteNotes& notes, const Runtime& runtime) const override {
    const size_t colon = std::min(target.find(':'), target.size());
    const auto* found = std::ranges::find(kTargets, target.substr(0, colon), &Target::name);
    if (found == kTargets.end()) return std::nullopt;
    return write_for(*found, target.substr(std::min(colon + 1, target.size())), source,
                     dynamic_cast<const ViewExtras&>(*source.origin().extras), cast_to, notes,
                     runtime);
  }

  [[nodiscard]] std::optional<StateDict> mark_float32(const StateDict& weights,
                                                      std::span<const DataFile> configs,
                                                      DType dtype) const override {
    return models::mark_float32(weights, configs, dtype);
  }

  [[nodiscard]] bool describes_a_model(const DataFile& config) const override {
    return hugging_face::describes_a_model(config);
  }

  [[nodiscard]] std::shared_ptr<const Readable> config_with_dtype(const Readable& config,
                                                                  DType dtype) const override {
    // A job's own settings may have the same name, and their dtype is the one to compute in.
    return hugging_face::is_config_of_model(config) ? hugging_face::config_with_dtype(config, dtype)
                                                    : nullptr;
  }

  [[nodiscard]] std::vector<DataFile> files_of_model(const StateDict& weights,
                                                     std::span<const DataFile> side_files,
                                                     const Cast& cast) const override {
    return hugging_face::files_of_model(weights, side_files, cast);
  }

  [[nodiscard]] std::vector<Finding> check_fit(const StateDict& stored, bool reads_values,
                                               const Runtime& runtime) const override {
    return check_folder_fit(stored, reads_values, runtime);
  }

  [[nodiscard]] std::optional<std::string> guess_family(
      const StateDict& state_dict) const override {
    return models::guess_family(state_dict);
  }
};

}  // namespace

std::unique_ptr<Models> make_models() { return std::make_unique<BuiltInModels>(); }

}  // namespace shardkit::models
