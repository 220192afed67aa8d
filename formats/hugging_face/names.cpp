#include "formats/hugging_face/names.hpp"

#include <algorithm>
#include <map>

#include "lib/read/side_files.hpp"
#include "lib/text/keys.hpp"

namespace shardkit::hugging_face {
namespace {

bool matches_any(const std::string& name, std::initializer_list<const char*> globs) {
  return std::any_of(globs.begin(), globs.end(),
                     [&](const char* glob) { return glob_matches(glob, name); });
}

}  // namespace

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

}  // namespace shardkit::hugging_face
