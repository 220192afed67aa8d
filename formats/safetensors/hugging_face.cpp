#include "formats/safetensors/hugging_face.hpp"

#include <algorithm>
#include <map>

#include "formats/common/index_file.hpp"
#include "lib/model/side_files.hpp"
#include "lib/support/json.hpp"
#include "lib/support/limits.hpp"
#include "lib/text/format.hpp"
#include "lib/text/keys.hpp"

namespace shardkit::safetensors {
namespace {

bool matches_any(const std::string& name, std::initializer_list<const char*> globs) {
  return std::any_of(globs.begin(), globs.end(),
                     [&](const char* glob) { return glob_matches(glob, name); });
}

}  // namespace

void read_indexed(Checkpoint& checkpoint, const std::string& index_name,
                  const FileReader& read_files) {
  std::map<std::string, std::vector<std::string>> keys_by_file;
  read_index_file(checkpoint, index_name, Code::missing_metadata, [&](const auto& content) {
    const Json index = parse_json(read_all(*content, limits::kJsonBytes));
    for (const auto& [key, file] : json_object(json_member(index, "weight_map"), "weight_map")) {
      keys_by_file[json_string(file, "a file name")].push_back(key);
    }
  });
  std::vector<std::string> names;
  for (const auto& [name, keys] : keys_by_file) names.push_back(name);
  read_files(checkpoint, names);

  // A file that could not be read is one finding, and concerns only the keys that it should hold.
  for (IndexFinding& found : checkpoint.findings) {
    const bool lost =
        found.finding.severity == Severity::error && found.finding.file && !found.finding.key;
    if (auto keys = lost ? keys_by_file.extract(*found.finding.file)
                         : decltype(keys_by_file)::node_type()) {
      found.finding.message +=
          fmt::format(" (it holds {})", count_of(std::ssize(keys.mapped()), "key"));
      found.keys = std::move(keys.mapped());
    }
  }
  const EntriesByKey entries = entries_by_key(checkpoint.entries);
  for (const auto& [name, keys] : keys_by_file) {
    for (const std::string& key : keys) {
      if (entries.contains(key)) continue;
      checkpoint.report(make_finding(
          Code::missing_storage,
          {.key = key,
           .file = name,
           .message =
               fmt::format("{} lists it, but the file does not hold it", printable(index_name))}));
    }
  }
}

std::string encode_weight_index(const WeightMap& weight_map, int64_t total_bytes) {
  Json files = Json::object();
  for (const auto& [key, file] : weight_map) append_member(files, key, file);
  return dump_json({{"metadata", {{"total_size", total_bytes}}}, {"weight_map", std::move(files)}},
                   2) +
         "\n";
}

bool is_weights_file(const std::string& name) {
  return matches_any(name_of(name),
                     {"*.safetensors", "*.index.json", "pytorch_model*.bin", "consolidated*.pth",
                      "*.h5", "*.msgpack", "*.onnx", "*.onnx_data", "*.gguf", "*.tflite", "*.ot"});
}

std::vector<DataFile> model_files(const Checkpoint& checkpoint) {
  // verl keeps them in a folder of their own.
  constexpr std::string_view kVerlFolder = "huggingface/";
  std::map<std::string, DataFile> chosen;
  for (DataFile& file : list_side_files(checkpoint)) {
    if (file.name.starts_with(kVerlFolder)) file.name.erase(0, kVerlFolder.size());
    if (file.name.find('/') == std::string::npos && file.name != "fsdp_config.json" &&
        matches_any(file.name, {"*config.json", "tokenizer*", "*vocab*", "merges.txt",
                                "special_tokens_map.json", "added_tokens.json", "*.model",
                                "*.tiktoken", "chat_template*", "*.py"})) {
      chosen.emplace(file.name, file);
    }
  }
  std::vector<DataFile> files;
  for (auto& [name, file] : chosen) files.push_back(std::move(file));
  return files;
}

}  // namespace shardkit::safetensors
