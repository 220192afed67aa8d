#include "formats/models/megatron.hpp"

#include <fmt/ranges.h>

#include <set>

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

constexpr const char* kCommonFile = "common.pt";
constexpr const char* kBackendFile = "metadata.json";

Json to_json(Value value, bool is_in_list) {
  if (value.is(Kind::boolean)) return value.integer() != 0;
  if (value.is(Kind::integer)) return value.integer();
  if (value.is(Kind::real)) return value.real();
  if (value.is(Kind::text)) return std::string(value.text());
  if (!value.is_sequence() || is_in_list) return {};
  constexpr size_t kMostItems = 4096;
  Json items = Json::array();
  for (const Value& item : value.items()) {
    if (items.size() < kMostItems) items.push_back(to_json(item, /*is_in_list=*/true));
  }
  return items;
}

Json args_in(Value common) {
  const Value* args = pickle::find_item(common, "args");
  if (args == nullptr || !args->is_object()) return {};
  const std::vector<Value>* items =
      pickle::mapping_items(pickle::state_dicts(args->part(pickle::ObjectPart::state))[0]);
  if (items == nullptr) return {};
  constexpr size_t kMostArgs = 8192;
  Json found = Json::object();
  for (size_t i = 0; i < std::min(items->size(), 2 * kMostArgs); i += 2) {
    append_member(found, std::string((*items)[i].text()),
                  to_json((*items)[i + 1], /*is_in_list=*/false));
  }
  return found;
}

Json args_in_entry(const StateDict& state_dict, const Entry& entry, const Runtime& runtime) {
  check_entry(state_dict, entry).require_no_errors();
  Source source(state_dict, runtime);
  RecordReader reader(source);
  const ChunkRef chunk{&entry, 0};
  const std::unique_ptr<Readable> record = read_whole_record(reader, chunk);
  return with_file_context(state_dict, chunk, [&] {
    const torch_save::Archive archive(*record);
    const Value root = archive.root();
    return root.is_sequence() && !root.items().empty() ? args_in(root.items()[0]) : Json();
  });
}

/// What torch.save writes for a value that has no tensors.
std::string torch_saved(Value value) {
  WorkBudget budget(kMiB, "the pickle");
  return zip::archive_of_pickle(pickle::encode(value, budget));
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
    for (const std::string& name : tensor.names) {
      const std::string module = name.substr(0, name.rfind('.'));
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

Json read_megatron_args(const StateDict& state_dict, const Runtime& runtime) {
  // Since Megatron-Core 0.19 the arguments are in an entry. Before, they were in a file beside the
  // index.
  const Entry* entry = state_dict.find("common_state/shard_0_1");
  if (entry != nullptr && !entry->is_tensor) return args_in_entry(state_dict, *entry, runtime);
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

}  // namespace

ModelSettings read_settings(const Json& config, const ModelRequest& request) {
  return {.config = config, .args = read_megatron_args(request.stored, request.runtime)};
}

void complete_for_megatron(std::span<const NamedTensor> tensors, const Dialect& dialect,
                           StateDictBuilder& builder, FrameworkOutput& output) {
  add_extra_states(tensors, builder);
  pickle::Document document;
  const Value common = document.make(Kind::dict);
  if (dialect.name == "singleton") {
    const Value metadata = document.make(
        Kind::dict, {document.text("singleton_local_shards"), Value(Kind::boolean, int64_t{1})});
    common.items() = {document.text("content_metadata"), metadata};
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
  add("latest_checkpointed_iteration.txt", "release");
}

}  // namespace shardkit::models
