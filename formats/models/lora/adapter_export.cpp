// A job's LoRA state as the folder that PEFT's save_pretrained would write.
#include <algorithm>
#include <set>

#include "formats/models/adapter.hpp"
#include "formats/models/lora/adapter_state.hpp"
#include "formats/models/lora/completeness.hpp"
#include "formats/models/lora/resized_tables.hpp"
#include "formats/models/transfer.hpp"
#include "formats/models/weights.hpp"
#include "lib/base/text.hpp"
#include "lib/format/entry_roles.hpp"
#include "lib/format/secrets.hpp"

namespace shardkit::models {
namespace {

using hugging_face::Library;

Library library_of_source(const StateDict& source) {
  const std::vector<std::string>& files = source.origin().index_files;
  return files.empty() ? Library::unknown : hugging_face::library_of_file(files[0]);
}

/// Whether the factors have the keys that PEFT's save_pretrained gives them.
bool has_saved_keys(const StateDict& source) {
  return std::ranges::all_of(possible_weights(source), [](const Weight& weight) {
    const LoraKey key = parse_lora_key(weight.name);
    return !key.is_factor() || (key.adapter.empty() && weight.name == weight.entry->key &&
                                weight.name.starts_with(kPeftPrefix));
  });
}

/// False also for an adapter that is as its library saves it, and is written as any folder is.
bool needs_pefts_names(const StateDict& selected, const ModelRequest& request) {
  const Library library = library_of_source(selected);
  if (library == Library::diffusers_lora) return false;
  const bool has_factors = has_lora_factors(selected);
  const bool is_wrapped = has_peft_prefix(selected);
  if (!has_factors && !is_wrapped) return false;
  if (library == Library::peft && has_saved_keys(selected)) return false;
  const std::optional<AdapterConfig> config = find_adapter_config(request);
  if (config && !config->is_lora()) {
    const auto has_name = [](const Entry& entry) {
      return (entry.key + ".").find(".default.") != std::string::npos;
    };
    if (is_wrapped && std::ranges::any_of(selected.entries(), has_name)) refuse_other_kind(*config);
    return false;
  }
  // A model may have such layers of its own, and diffusers adapts its models without a wrapper.
  return has_factors && (is_wrapped || config);
}

/// Tells the tensors that the job has trained, or that PEFT saves for another reason.
class AdapterContents {
 public:
  AdapterContents(const AdapterState& state, const StateDict& stored) : state_(state) {
    // What PEFT picks from a state has no adapter's name, and may have a table of the base.
    const bool is_live = std::ranges::any_of(
        state.tensors, [](const PeftTensor& tensor) { return !tensor.key.adapter.empty(); });
    holds_base_ = std::ranges::any_of(state.tensors, [&](const PeftTensor& tensor) {
      return tensor.key.tensor == LoraTensor::base_layer && !is_bias(tensor.key) &&
             (is_live || !is_of_adapted_table(tensor.key));
    });
    for (const Entry& entry : stored.entries()) {
      if (entry.role != EntryRole::optimizer_state || !entry.is_tensor) continue;
      const std::string_view parameter = module_of(entry.key);
      const size_t start = parameter.find(kPeftPrefix);
      if (start != parameter.npos) optimized_.emplace(parameter.substr(start + kPeftPrefix.size()));
    }
  }

  [[nodiscard]] bool has(const PeftTensor& tensor) const {
    const LoraKey& key = tensor.key;
    if (key.tensor == LoraTensor::original) return false;
    if (key.model_key.empty() || state_.is_saved_whole(tensor)) return true;
    // A job that leaves the base out has saved only what it needs.
    if (!holds_base_ || optimized_.contains(key.saved_key)) return true;
    return is_bias(key) ? state_.is_trained_bias(tensor) : is_of_adapted_table(key);
  }

 private:
  static bool is_bias(const LoraKey& key) { return last_name_of(key.model_key) == "bias"; }

  /// PEFT saves an embedding or an output layer that it adapts, since tokens may have been added.
  [[nodiscard]] bool is_of_adapted_table(const LoraKey& key) const {
    const auto module = state_.modules.find(key.module);
    return module != state_.modules.end() &&
           (module->second.is_embedding || last_name_of(key.module) == kOutputLayer);
  }

  const AdapterState& state_;
  bool holds_base_ = false;
  std::set<std::string, std::less<>> optimized_;  ///< The tensors that have optimizer state.
};

/// verl saves only the rank, the alpha and the task, so the keys must tell the rest.
std::string config_from_keys(const AdapterState& state) {
  std::set<std::string> targets;
  std::set<std::string> saved;
  Json config = state.config.settings();
  for (const PeftTensor& tensor : state.tensors) {
    const LoraKey& key = tensor.key;
    if (key.is_factor()) targets.insert(key.module);
    if (key.tensor == LoraTensor::saved) saved.insert(key.module);
    if (key.tensor == LoraTensor::magnitude) config["use_dora"] = true;
    if (key.tensor == LoraTensor::other || key.module.ends_with(".base_layer")) {
      throw_cannot_run("{} has no settings for {}; put the job's {} beside it",
                       printable(state.config.path()), quote(tensor.entry->key),
                       hugging_face::kAdapterConfig);
    }
  }
  config["target_modules"] = targets;
  if (!saved.empty()) config["modules_to_save"] = saved;
  config["inference_mode"] = true;
  return dump_json(config, /*indent=*/2) + "\n";
}

/// Describes the folder to the writer.
std::shared_ptr<const FormatExtras> folder_for(const AdapterState& state) {
  using hugging_face::kAdapterConfig;
  auto folder = std::make_shared<hugging_face::BaseModel>();
  folder->config_path = state.config.path();
  folder->config_text = state.config.text().empty() ? config_from_keys(state) : state.config.text();
  folder->output_names = {Library::peft, hugging_face::stem_of(Library::peft) + ".safetensors",
                          kAdapterConfig};
  // The plan lists these secrets with the file that they were in.
  static_cast<void>(remove_secrets(folder->config_text));
  folder->config = parse_json(folder->config_text);
  auto extras = std::make_shared<hugging_face::ModelExtras>();
  extras->base = std::move(folder);
  return extras;
}

}  // namespace

std::optional<StateDict> view_as_adapter(const StateDict& selected, const ModelRequest& request) {
  if (!needs_pefts_names(selected, request)) return std::nullopt;
  const AdapterState state = read_adapter_state(selected, request);
  require_as_configured(state);
  require_saved_modules(state);
  const AdapterContents contents(state, request.stored);
  const ResizedTables resized(state, request.own_files);
  Accounts accounts(request.notes);
  std::set<const Entry*> used;
  std::vector<Entry> entries;
  std::vector<std::string> tables;
  for (const PeftTensor& tensor : state.tensors) {
    if (!contents.has(tensor)) {
      if (!resized.has(tensor)) {
        accounts.leave_out(*tensor.entry,
                           "they are the frozen base, which an adapter does not hold");
        continue;
      }
      tables.push_back(tensor.entry->key);
    }
    used.insert(tensor.entry);
    entries.emplace_back(*tensor.entry).rename(std::string(kPeftPrefix) + tensor.key.saved_key, {});
  }
  accounts.list_as_added(
      "they are frozen, and kept since the job seems to have added tokens; if it did not, "
      "--exclude them",
      std::move(tables));
  accounts.sort_the_rest(selected, used, request.runtime);
  accounts.list_as_mapped(selected);
  accounts.report_to_writer();

  StateDictBuilder builder = start_mapped_state_dict(only_used(selected, used), folder_for(state));
  builder.add_entries(std::move(entries));
  return std::move(builder).finish();
}

}  // namespace shardkit::models
