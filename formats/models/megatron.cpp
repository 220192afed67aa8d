#include "formats/models/megatron.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "formats/common/yaml.hpp"
#include "formats/megatron/parallelism.hpp"
#include "formats/models/megatron_settings.hpp"
#include "formats/pickle/access.hpp"
#include "formats/pickle/encode.hpp"
#include "formats/torch_save/archive.hpp"
#include "formats/torch_save/records.hpp"
#include "formats/torch_save/zip_writer.hpp"
#include "lib/base/text.hpp"
#include "lib/check/index_check.hpp"
#include "lib/read/record_reader.hpp"

namespace shardkit::models {
namespace {

using pickle::Kind;
using pickle::Value;

using megatron::kCommonFile;
constexpr const char* kBackendFile = "metadata.json";
constexpr const char* kRunConfigFile = "run_config.yaml";
constexpr const char* kTransformerConfigFile = "transformer_config.json";
constexpr const char* kVersionKey = "checkpoint_version";

Json attributes_of(Value args) {
  Json found = megatron::plain_attributes(args);
  return found.is_null() ? found : with_current_names(std::move(found));
}

Json args_in(Value common) {
  const Value* args = pickle::find_item(common, "args");
  return args != nullptr ? attributes_of(*args) : Json();
}

Json args_in_list(Value states) {
  return states.is_sequence() && !states.items().empty() ? args_in(states.items()[0]) : Json();
}

Json args_in_entry(const StateDict& state_dict, const Entry& entry, Json (*find)(Value root),
                   const Runtime& runtime) {
  check_entry(state_dict, entry).require_no_errors();
  Source source(state_dict, runtime);
  RecordReader reader(source);
  const ChunkRef chunk{&entry, 0};
  const std::unique_ptr<Readable> record = read_whole_record(reader, chunk);
  return with_file_context(state_dict, chunk,
                           [&] { return find(torch_save::Archive(*record).root()); });
}

/// What torch.save writes for a value that has no tensors.
std::string torch_saved(Value value) {
  WorkBudget budget(kMiB, "the pickle");
  return zip::archive_of_pickle(pickle::encode(value, budget));
}

/// The modules that hold the tensor under its names. With Transformer Engine, Megatron-Core up to
/// 0.14 also keeps state for the attention itself, which has no tensor.
std::vector<std::string> modules_of(const NamedTensor& tensor) {
  constexpr std::string_view kProjection = "linear_proj";
  std::vector<std::string> modules;
  for (const std::string& name : tensor.names) {
    const std::string module = name.substr(0, name.rfind('.'));
    modules.push_back(module);
    if (!module.ends_with(kProjection)) continue;
    modules.push_back(module.substr(0, module.size() - kProjection.size()) + "core_attention");
  }
  return modules;
}

/// Each module has an object for each tensor of its stack, named by its position there.
void add_extra_states(std::span<const NamedTensor> tensors, StateDictBuilder& builder) {
  pickle::Document document;
  const auto content =
      std::make_shared<MemoryBytes>(torch_saved(document.make(Kind::list, {Value()})));
  const uint32_t file =
      builder.add_file({.name = "_extra_state", .content = content, .synthetic = true});
  const uint32_t record = builder.add_record({.stored = {0, content->size()}, .file = file});
  builder.origin().make_parser = torch_save::make_record_parser;

  const auto dotted = [](Dims numbers) { return fmt::format("{}", fmt::join(numbers, ".")); };
  std::set<std::string> modules;
  for (const NamedTensor& tensor : tensors) {
    const Box stack =
        whole_box(tensor.stacked_dims == 0
                      ? Shape{1}
                      : Shape(tensor.shape.begin(),
                              tensor.shape.begin() + static_cast<int64_t>(tensor.stacked_dims)));
    for (const std::string& module : modules_of(tensor)) {
      if (!modules.insert(module).second) continue;
      for (int64_t i = 0; i < volume(stack.sizes); ++i) {
        Entry entry({.key = fmt::format("{}._extra_state/shard_{}_{}", module,
                                        dotted(position_in(stack, i)), dotted(stack.sizes)),
                     .is_tensor = false});
        entry.add_chunk(Box(), {.record = record});
        builder.add_entry(std::move(entry));
      }
    }
  }
}

Json args_of_common_state(const StateDict& state_dict, const Runtime& runtime) {
  // Since Megatron-Core 0.19 the arguments are in an entry. Before, they were in a file beside the
  // index.
  const Entry* entry = state_dict.find(megatron::kCommonKey);
  if (entry != nullptr && !entry->is_tensor) {
    return args_in_entry(state_dict, *entry, args_in_list, runtime);
  }
  const Folder& folder = state_dict.origin().folder;
  const std::shared_ptr<const Readable> file =
      folder.has_file(kCommonFile) && folder.has_file(kBackendFile) ? folder.open(kCommonFile)
                                                                    : nullptr;
  if (!file) return {};
  try {
    return args_in(torch_save::Archive(file).root());
  } catch (const Fault& fault) {
    throw DamagedError({make_finding(fault.code_or(Code::bad_metadata),
                                     {.file = kCommonFile, .message = fault.what()})});
  }
}

/// Any job may save a key "args" or a file run_config.yaml.
bool is_saved_by_megatron(const StateDict& stored) {
  return std::ranges::any_of(stored.entries(), [](const Entry& entry) {
    return entry.key == kVersionKey || entry.key.ends_with("self_attention.linear_proj.weight");
  });
}

struct SavedConfig {
  Json args;  ///< Null if the step has no such file, or no model's settings in it.
  bool is_whole = false;
};

SavedConfig config_of_model(const Json& model, bool is_whole) {
  if (!model.is_object() || model.empty()) return {};
  return {args_of_model_config(model), is_whole};
}

SavedConfig parse_transformer_config(std::string_view text) {
  return config_of_model(parse_json(text), /*is_whole=*/true);
}

/// YAML that is cut at the end of a line still parses. Every writer has sections after the model's.
SavedConfig parse_run_config(std::string_view text) {
  const Json sections = parse_yaml(text);
  if (!sections.contains("model")) return {};
  SavedConfig config =
      config_of_model(sections["model"], std::prev(sections.end()).key() != "model");
  config.is_whole = config.is_whole && config.args.contains("num_layers");
  return config;
}

SavedConfig config_in_file(std::span<const DataFile> files, const char* name,
                           SavedConfig (*parse)(std::string_view text)) {
  constexpr int64_t kLargest = 16 * kMiB;
  const auto file = std::ranges::find(files, name, &DataFile::name);
  if (file == files.end() || !file->content) return {};
  try {
    return parse(read_all(*file->content, kLargest));
  } catch (const Fault& fault) {
    throw_cannot_run("{} holds the job's settings, and cannot be read: {}", name, fault.what());
  }
}

/// A config is what the model was built from, so it decides over the flags that it was made of.
void overlay_settings(const Json& config, Json& args) {
  for (const auto& item : config.items()) {
    if (!item.value().is_null() || !args.contains(item.key())) args[item.key()] = item.value();
  }
}

}  // namespace

Json args_beside_weights(const StateDict& stored, const Runtime& runtime) {
  const Entry* entry = stored.find("args");
  if (entry == nullptr || entry->is_tensor) return {};
  return args_in_entry(stored, *entry, attributes_of, runtime);
}

ModelSettings read_settings(const Json& config, const ModelRequest& request) {
  const StateDict& stored = request.stored;
  Json args = args_of_common_state(stored, request.runtime);
  if (args.is_null() && !is_saved_by_megatron(stored)) return {.config = config};
  // The formats torch and fsdp_dtensor have no common state.
  if (args.is_null()) args = args_beside_weights(stored, request.runtime);
  bool is_whole = !args.is_null();
  for (const SavedConfig& saved :
       {config_in_file(request.own_files, kTransformerConfigFile, parse_transformer_config),
        config_in_file(request.own_files, kRunConfigFile, parse_run_config)}) {
    overlay_settings(saved.args, args);
    is_whole = is_whole || saved.is_whole;
  }
  const bool is_partial = !args.is_null() && !is_whole;
  return {.config = config, .args = std::move(args), .are_args_partial = is_partial};
}

void complete_for_megatron(std::span<const NamedTensor> tensors, const Dialect& dialect,
                           const Json& args, StateDictBuilder& builder, FrameworkOutput& output) {
  add_extra_states(tensors, builder);
  pickle::Document document;
  // Megatron takes a missing version for one from before virtual pipelines.
  constexpr double kCheckpointVersion = 3.0;
  const Value common =
      document.make(Kind::dict, {document.text(kVersionKey), Value(kCheckpointVersion)});
  if (dialect.name == "singleton") {
    const Value metadata = document.make(
        Kind::dict, {document.text("singleton_local_shards"), Value(Kind::boolean, int64_t{1})});
    common.items().insert(common.items().end(), {document.text("content_metadata"), metadata});
  }
  const auto add = [&](std::string name, std::string content) {
    output.files.push_back(
        {.name = std::move(name), .content = std::make_shared<MemoryBytes>(std::move(content))});
  };
  // From a folder of this name Megatron loads the weights alone, and asks for no iteration and no
  // optimizer.
  output.folder = "release/";
  add(output.folder + kCommonFile, torch_saved(common));
  add(output.folder + kBackendFile,
      R"({"sharded_backend": "torch_dist", "sharded_backend_version": 1})");
  if (!args.is_null()) add(output.folder + kRunConfigFile, dump_yaml(run_config_of(args)));
  add("latest_checkpointed_iteration.txt", "release");
}

}  // namespace shardkit::models
