#include "formats/hugging_face/merged_files.hpp"

#include <algorithm>
#include <set>

#include "lib/base/text.hpp"

namespace shardkit::hugging_face {
namespace {

constexpr const char* kTokenizerConfig = "tokenizer_config.json";
constexpr const char* kFastTokenizer = "tokenizer.json";
constexpr const char* kChatTemplate = "chat_template.jinja";

/// Whether the file is one of several that only together are a vocabulary.
bool is_half_of_vocabulary(const std::string& name) {
  return matches_any(name, {"vocab.json", "merges.txt", "*.codes", "*.spm"});
}

bool is_vocabulary(const std::string& name) {
  return name == name_of(name) && (is_half_of_vocabulary(name) ||
                                   matches_any(name, {kFastTokenizer, "tokenizer.model*", "*.model",
                                                      "*.tiktoken", "tekken.json", "vocab.txt"}));
}

bool is_template(const std::string& name) {
  return name == kChatTemplate || name.starts_with("additional_chat_templates/");
}

bool is_adapter_file(const std::string& name) {
  return name == kAdapterConfig || library_of_file(name) == Library::peft;
}

bool is_of_adapter(const std::string& name) { return is_adapter_file(name) || name == "README.md"; }

bool has_exported(const ExportedFiles& exported, const std::string& name) {
  return std::ranges::count(exported.files, name, &DataFile::name) > 0;
}

/// The template inside the tokenizer's config; null if there is none.
Json inline_template_of(const ExportedFiles& exported) {
  const auto config = std::ranges::find(exported.files, kTokenizerConfig, &DataFile::name);
  if (config == exported.files.end()) return {};
  try {
    return parse_config(text_of(*config)).value("chat_template", Json());
  } catch (const Fault&) {
    return {};
  }
}

/// What a step has of a tokenizer. transformers prefers some of a tokenizer's files to others, so a
/// file of the base may override one of the step's that has another name.
class OwnTokenizer {
 public:
  explicit OwnTokenizer(const ExportedFiles& of_step)
      : has_config_(has_exported(of_step, kTokenizerConfig)),
        is_fast_(has_exported(of_step, kFastTokenizer)),
        has_vocabulary_(std::ranges::any_of(of_step.files, is_vocabulary, &DataFile::name)),
        has_template_file_(std::ranges::any_of(of_step.files, is_template, &DataFile::name)),
        has_template_(has_template_file_ || !inline_template_of(of_step).is_null()) {}

  [[nodiscard]] bool replaces(const std::string& name) const {
    if (is_template(name)) return has_template_;
    // A processor reads this one, and never the tokenizer's config.
    if (name == "chat_template.json") return has_template_file_;
    if (name == "special_tokens_map.json") return has_config_;
    if (name == "added_tokens.json") return has_config_ && has_vocabulary_;
    return is_vocabulary(name) && (is_half_of_vocabulary(name) ? is_fast_ : has_vocabulary_);
  }

  /// Whether the base's template would go with the base's config, and leave the export without one.
  [[nodiscard]] bool loses_inline_template() const { return has_config_ && !has_template_; }

 private:
  bool has_config_;
  bool is_fast_;
  bool has_vocabulary_;
  bool has_template_file_;
  bool has_template_;
};

template <class Test>
void leave_out_files(ExportedFiles& exported, const char* reason, const Test& test) {
  std::erase_if(exported.files, [&](const DataFile& file) {
    if (!test(file.name)) return false;
    exported.reasons[std::string(file.content->path())] = reason;
    return true;
  });
}

/// from_pretrained applies an adapter that it finds beside a model. Once one is merged, none of the
/// step's adapters fits the weights, in whichever folder it lies.
void leave_out_adapter(ExportedFiles& of_step, bool is_merged) {
  const bool has_weights = std::ranges::any_of(of_step.files, [](const DataFile& file) {
    return library_of_file(file.name) == Library::peft;
  });
  std::set<std::string> folders;
  for (const DataFile& file : of_step.files) {
    const bool stays_behind = is_merged ? name_of(file.name) == kAdapterConfig
                                        : file.name == kAdapterConfig && !has_weights;
    if (stays_behind) folders.insert(parent_of(file.name));
  }
  leave_out_files(of_step, "it is of an adapter, and the output is a whole model",
                  [&](const std::string& name) {
                    return folders.contains(parent_of(name)) && is_of_adapter(name_of(name));
                  });
}

/// from_pretrained takes a folder with a model's config for a model, and not for an adapter.
void leave_out_whole_model(ExportedFiles& of_step) {
  leave_out_files(of_step, "it is of a whole model, and the output is an adapter",
                  [](const std::string& name) {
                    return name == kModelConfig || library_of_file(name) != Library::unknown;
                  });
}

void add_files_of_base(ExportedFiles& merged, ExportedFiles of_base) {
  // from_pretrained would apply it to weights that it was not trained on, or that have it already.
  std::erase_if(of_base.files, [](const DataFile& file) { return is_adapter_file(file.name); });
  const OwnTokenizer tokenizer(merged);
  const auto is_replaced = [&](const std::string& name) {
    // The base's module must not stand in for one of the step's that cannot come along.
    const auto missed = merged.missed.find(name);
    return has_exported(merged, name) || tokenizer.replaces(name) ||
           (missed != merged.missed.end() && missed->second.code == Code::unplaced);
  };
  for (const auto& missed : of_base.missed) {
    if (!is_replaced(missed.first)) merged.missed.insert(missed);
  }
  for (const std::string& secret : of_base.secrets) {
    if (std::ranges::count(merged.secrets, secret) == 0) merged.secrets.push_back(secret);
  }
  for (const DataFile& file : of_base.files) {
    if (!is_replaced(file.name)) merged.files.push_back(file);
  }
  if (!tokenizer.loses_inline_template() || has_exported(merged, kChatTemplate)) return;
  if (const Json text = inline_template_of(of_base); text.is_string()) {
    merged.files.push_back({kChatTemplate, std::make_shared<MemoryBytes>(text.get<std::string>())});
  }
}

}  // namespace

ExportedFiles files_of_step_and_base(const StateDict& weights, const BaseModel& base,
                                     std::span<const DataFile> side_files, std::string config) {
  const SourceFiles files = by_name(side_files);
  ExportedFiles merged = files_that_go_along(weights, files, base.output_names.library);
  const bool is_adapter = base.output_names.library == Library::peft;
  if (is_adapter) {
    leave_out_whole_model(merged);
  } else {
    leave_out_adapter(merged, base.has_merged_adapter);
  }
  const std::string config_name = is_adapter ? kAdapterConfig : kModelConfig;
  leave_out_files(merged, "the output has the config of --model",
                  [&](const std::string& name) { return name == config_name; });
  add_files_of_base(merged, base.side_files);

  // The path tells the plan which file of the step the config was made of.
  std::string path;
  const auto own = files.find(config_name);
  if (own != files.end() && own->second.content->path() == base.config_path) {
    path = base.config_path;
    merged.reasons[path] = "it describes the output";
  }
  merged.files.push_back({config_name, std::make_shared<MemoryBytes>(std::move(config), path)});
  return merged;
}

}  // namespace shardkit::hugging_face
