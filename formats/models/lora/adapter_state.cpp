#include "formats/models/lora/adapter_state.hpp"

#include <algorithm>

#include "formats/hugging_face/file_names.hpp"
#include "formats/models/weights.hpp"
#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"
#include "lib/check/index_check.hpp"
#include "lib/format/entry_roles.hpp"
#include "lib/state_dict/builder.hpp"
#include "lib/transform/select.hpp"

namespace shardkit::models {
namespace {

constexpr std::string_view kUsualAdapter = "default";
/// Where verl saved an adapter's config before it had a file of its own for the settings.
constexpr const char* kVerlAdapterFolder = "lora_adapter";

/// Where kPeftPrefix starts in a key, or npos.
size_t find_peft_prefix(const std::string& key) {
  return ("." + key).find("." + std::string(kPeftPrefix));
}

/// What comes before the name of a factor's module. An adapter that was put into a model without
/// PEFT's wrapper shows that only by the dict that it is in, and by a wrapper for data parallelism.
std::string prefix_of_model(const Weight& factor) {
  const size_t start = find_peft_prefix(factor.name);
  if (start != std::string::npos) return factor.name.substr(0, start + kPeftPrefix.size());
  NestingPath dict = factor.entry->unpack_path();
  if (!dict.empty()) dict.pop_back();
  std::string prefix = dict.empty() ? "" : join_path(dict) + ".";
  if (!factor.name.starts_with(prefix)) prefix.clear();
  return factor.name.starts_with(prefix + "module.") ? prefix + "module." : prefix;
}

std::string choose_adapted_model(std::span<const Weight> weights, const std::string& path) {
  std::set<std::string> prefixes;
  for (const Weight& weight : weights) {
    if (parse_lora_key(weight.name).is_factor()) prefixes.insert(prefix_of_model(weight));
  }
  if (std::ranges::any_of(prefixes, names_primary_copy)) {
    std::erase_if(prefixes, [](const std::string& prefix) { return !names_primary_copy(prefix); });
  }
  if (prefixes.size() != 1) {
    throw_cannot_run("{} holds adapters of several models, under {}; choose one with --include {}",
                     printable(path), printable(join(prefixes, " and ")),
                     quote(*prefixes.rbegin() + "*"));
  }
  return *prefixes.begin();
}

/// The flags that leave out all adapters but `kept`. An --include would lose the trained biases,
/// whose keys have no adapter's name.
std::string flags_to_keep(const std::string& kept, std::span<const PeftTensor> tensors) {
  std::set<std::string> flags;
  for (const auto& [key, entry] : tensors) {
    if (key.adapter.empty() || key.adapter == kept) continue;
    const bool is_last = last_name_of(entry->key) == key.adapter;
    flags.insert("--exclude " + quote("*." + key.adapter + (is_last ? "" : ".*")));
  }
  return join(flags, " ");
}

std::string name_of_only_adapter(std::span<const PeftTensor> tensors, const std::string& path) {
  std::set<std::string> names;
  for (const PeftTensor& tensor : tensors) {
    if (tensor.key.is_factor() || tensor.key.tensor == LoraTensor::saved) {
      names.insert(tensor.key.adapter);
    }
  }
  if (names.size() > 1) {
    const auto usual = std::ranges::find(names, kUsualAdapter);
    const std::string& kept = usual != names.end() ? *usual : *names.begin();
    throw_cannot_run("{} holds the adapters {}; leave out all but one, as {} does for {}",
                     printable(path), printable(join(names, " and ")), flags_to_keep(kept, tensors),
                     quote(kept));
  }
  return names.empty() ? "" : *names.begin();
}

/// The stored tensors of the same model as `tensors` that are not among them.
std::vector<PeftTensor> find_left_out(std::span<const PeftTensor> tensors,
                                      const StateDict& stored) {
  std::map<std::string_view, const PeftTensor*> selected;
  for (const PeftTensor& tensor : tensors) selected[tensor.entry->stored_key()] = &tensor;
  std::vector<Weight> others;
  std::optional<std::string> prefix;
  for (Weight& weight : possible_weights(stored)) {
    const auto found = selected.find(weight.entry->stored_key());
    if (found == selected.end()) {
      others.push_back(std::move(weight));
    } else if (!prefix && found->second->key.is_factor()) {
      prefix = prefix_of_model(weight);
    }
  }
  std::vector<PeftTensor> left_out;
  for (const Weight& weight : others) {
    if (!prefix || !weight.name.starts_with(*prefix)) continue;
    left_out.push_back({parse_lora_key(weight.name.substr(prefix->size())), weight.entry});
  }
  return left_out;
}

std::optional<AdapterConfig> config_in_subfolder(const StateDict& stored, const std::string& name) {
  const Origin& origin = stored.origin();
  if (origin.is_single_file || name.find('/') != std::string::npos) return std::nullopt;
  const DataFile file{hugging_face::kAdapterConfig,
                      origin.folder.open(name + "/" + hugging_face::kAdapterConfig)};
  return AdapterConfig::find({&file, 1});
}

bool has_usual_adapter(const StateDict& stored) {
  return std::ranges::any_of(stored.entries(), [](const Entry& entry) {
    return parse_lora_key(entry.key).adapter == kUsualAdapter;
  });
}

void require_whole_module(const std::string& name, const AdaptedModule& module,
                          const AdapterConfig& config) {
  if (module.a == nullptr || module.b == nullptr) {
    throw_cannot_run("the adapter lacks lora_{} of {}, which was left out or never saved",
                     module.a == nullptr ? 'A' : 'B', quote(name));
  }
  const Shape& a = module.a->shape;
  const Shape& b = module.b->shape;
  // PEFT stacks the factors of packed experts, and block-diagonal ones have fewer columns.
  const auto is_set = [&](const char* setting) { return !config.setting(setting).empty(); };
  const bool has_own_shapes = is_set("target_parameters") || is_set("use_bdlora");
  if (a.size() < 2 || b.size() < 2 || volume(a) == 0 || volume(b) == 0) {
    throw_cannot_run(
        "the factors of {} are {} and {}, which are no matrices; a sharded job has most likely "
        "saved its adapter without gathering it, so name the folder of its shards",
        quote(name), format_shape(a), format_shape(b));
  }
  if (!has_own_shapes) require_rank(name, module, config);
  if (config.alpha_of(name) == 0 && config.setting("lora_alpha") == 0) {
    throw_cannot_run("{} has a lora_alpha of 0, which turns the adapter off; put the job's there",
                     printable(config.path()));
  }
}

void gather_modules(AdapterState& state) {
  for (const auto& [key, entry] : state.tensors) {
    if (!key.is_factor() && key.tensor != LoraTensor::magnitude) continue;
    AdaptedModule& module = state.modules[key.module];
    module.is_embedding |= key.is_of_embedding;
    if (key.is_factor()) {
      (key.tensor == LoraTensor::a ? module.a : module.b) = entry;
    } else {
      module.magnitude = entry;
    }
  }
  for (const auto& [name, module] : state.modules) require_whole_module(name, module, state.config);
}

}  // namespace

bool AdapterState::is_trained_bias(const PeftTensor& tensor) const {
  const LoraKey& key = tensor.key;
  if (last_name_of(key.model_key) != "bias" || key.tensor == LoraTensor::original) return false;
  const Json bias = config.setting("bias");
  return bias == "all" || (bias == "lora_only" && modules.contains(key.module));
}

bool AdapterState::holds_model() const {
  // PEFT's own files have at most the tables and the biases of the base.
  std::set<std::string> wrapped;
  bool has_plain_weight = false;
  for (const std::vector<PeftTensor>* list : {&tensors, &left_out}) {
    for (const PeftTensor& tensor : *list) {
      if (last_name_of(tensor.key.model_key) == "bias") continue;
      if (tensor.key.tensor == LoraTensor::base_layer) wrapped.insert(tensor.key.module);
      has_plain_weight |= tensor.key.tensor == LoraTensor::plain && !is_saved_whole(tensor);
    }
  }
  const auto has_frozen_weight = [&](const auto& module) {
    return wrapped.contains(without_base_layers(module.first));
  };
  const auto is_table = [](const auto& module) {
    return module.second.is_embedding || last_name_of(module.first) == kOutputLayer;
  };
  return has_plain_weight && std::ranges::all_of(modules, has_frozen_weight) &&
         (!name.empty() || !std::ranges::all_of(modules, is_table));
}

bool has_lora_factors(const StateDict& state_dict) {
  // Most state dicts have no adapter, and some have a million keys.
  const auto may_be_factor = [](const Entry& entry) {
    return entry.key.find("lora_") != std::string::npos;
  };
  return std::ranges::any_of(state_dict.entries(), may_be_factor) &&
         std::ranges::any_of(possible_weights(state_dict), [](const Weight& weight) {
           return parse_lora_key(weight.name).is_factor();
         });
}

bool has_peft_prefix(const StateDict& state_dict) {
  return std::ranges::any_of(state_dict.entries(), [](const Entry& entry) {
    return entry.key.find(kPeftPrefix) != std::string::npos;
  });
}

std::optional<AdapterConfig> find_adapter_config(const ModelRequest& request,
                                                 const std::string& adapter) {
  if (!adapter.empty() && adapter != kUsualAdapter) {
    // PEFT saves the config of each further adapter in a folder with its name.
    if (auto config = config_in_subfolder(request.stored, adapter)) return config;
    if (has_usual_adapter(request.stored)) return std::nullopt;
  }
  if (auto config = AdapterConfig::find(request.own_files)) return config;
  if (!adapter.empty()) return config_in_subfolder(request.stored, kVerlAdapterFolder);
  // PEFT's own file goes with the config beside it, even if it is named by itself.
  const Origin& origin = request.stored.origin();
  if (!origin.is_single_file ||
      hugging_face::library_of_file(name_of(origin.path)) != hugging_face::Library::peft) {
    return std::nullopt;
  }
  const Folder whole(origin.folder.shared_store(), origin.folder.path());
  const DataFile file{hugging_face::kAdapterConfig, whole.open(hugging_face::kAdapterConfig)};
  return AdapterConfig::find({&file, 1});
}

AdapterState read_adapter_state(const StateDict& selected, const ModelRequest& request) {
  const std::vector<Weight> weights = possible_weights(selected);
  const std::string prefix = choose_adapted_model(weights, selected.path());
  std::vector<PeftTensor> tensors;
  std::set<std::string_view> keys;
  for (const Weight& weight : weights) {
    if (!weight.name.starts_with(prefix)) continue;
    tensors.push_back({parse_lora_key(weight.name.substr(prefix.size())), weight.entry});
    keys.insert(weight.entry->key);
  }
  // What was lost with a file would otherwise pass for a module that the job did not adapt.
  const auto is_of_model = [&](const std::string& key) {
    return keys.contains(key) || selected.find(key) == nullptr;
  };
  check_index(select_keys(selected, is_of_model), request.runtime).require_no_errors();

  const std::string name = name_of_only_adapter(tensors, selected.path());
  std::optional<AdapterConfig> config = find_adapter_config(request, name);
  if (!config) {
    const bool is_further = !name.empty() && name != kUsualAdapter;
    throw_cannot_run(
        "{} holds a LoRA adapter, but not the alpha that scales it; put the job's "
        "{} in {}, with at least {}",
        printable(selected.path()), hugging_face::kAdapterConfig,
        printable(is_further ? selected.origin().folder.path_of(name)
                             : selected.origin().folder.path()),
        R"("peft_type": "LORA", "r", "lora_alpha" and "target_modules")");
  }
  if (!config->is_lora()) refuse_other_kind(*config);
  AdapterState state{.config = std::move(*config), .name = name, .tensors = std::move(tensors)};
  state.left_out = find_left_out(state.tensors, request.stored);
  gather_modules(state);
  return state;
}

void require_rank(const std::string& name, const AdaptedModule& module,
                  const AdapterConfig& config) {
  const int64_t rank = config.rank_of(name);
  const Shape& a = module.a->shape;
  const Shape& b = module.b->shape;
  if (a[0] == rank && b[1] == rank) return;
  throw_cannot_run(
      "{} gives {} the rank {}, but its factors are {} and {}; either the config is of another "
      "job, or the tensors are only one rank's shards",
      printable(config.path()), quote(name), rank, format_shape(a), format_shape(b));
}

StateDict only_used(const StateDict& source, const std::set<const Entry*>& used) {
  const StateDict kept =
      select_keys(source, [&](const std::string& key) { return used.contains(source.find(key)); });
  StateDictBuilder builder = StateDictBuilder::sharing_storage_of(kept);
  for (const auto& [finding, scope] : kept.findings()) {
    if (!has_code(finding, Code::no_data) || !scope.is_everything()) builder.report(finding, scope);
  }
  for (const Entry& entry : kept.entries()) builder.add_entry(entry);
  return std::move(builder).finish();
}

void refuse_other_kind(const AdapterConfig& config) {
  throw_cannot_run("the peft_type of {} is {}, and only LORA adapters are exported or merged here",
                   printable(config.path()), shorten(dump_json(config.setting("peft_type")), 40));
}

}  // namespace shardkit::models
