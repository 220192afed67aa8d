#include "formats/models/lora/adapter_config.hpp"

#include <algorithm>
#include <cmath>

#include "formats/hugging_face/file_names.hpp"
#include "lib/base/limits.hpp"
#include "lib/base/text.hpp"

namespace shardkit::models {
namespace {

constexpr const char* kVerlSettings = "lora_train_meta.json";
constexpr int kDefaultRankAndAlpha = 8;

double number_in(const Json& value, std::string_view what) {
  constexpr double kLargest = 0x1p40;
  if (!value.is_number() || std::abs(value.get<double>()) > kLargest) {
    throw_invalid("{} is {}, and must be a number of a usual size", what,
                  shorten(dump_json(value), 40));
  }
  return value.get<double>();
}

bool lies_in(const std::string& tensor, const Json& module) {
  return module.is_string() &&
         ("." + tensor).find("." + module.get<std::string>() + ".") != std::string::npos;
}

}  // namespace

std::optional<AdapterConfig> AdapterConfig::find(std::span<const DataFile> files) {
  for (const char* name : {hugging_face::kAdapterConfig, kVerlSettings}) {
    const auto file = std::ranges::find(files, name, &DataFile::name);
    if (file == files.end() || !file->content) continue;
    AdapterConfig config(*file, /*is_pefts=*/file->name != kVerlSettings);
    if (!config.text_.empty() || config.is_lora()) return config;
  }
  return std::nullopt;
}

AdapterConfig::AdapterConfig(const DataFile& file, bool is_pefts) : path_(file.content->path()) {
  try {
    const std::string text = read_all(*file.content, 16 * kMiB);
    settings_ = parse_json(text);
    static_cast<void>(json_object(settings_, "it"));
    if (is_pefts) {
      text_ = text;
    } else if (!setting("lora_alpha").is_null() && !setting("r").is_null()) {
      settings_["peft_type"] = "LORA";
    } else {
      settings_.erase("peft_type");
    }
    if (!is_lora()) return;
    ranks_ = read_numbers("r", "rank_pattern");
    alphas_ = read_numbers("lora_alpha", "alpha_pattern");
  } catch (const Fault& fault) {
    throw_cannot_run("{} is no adapter's config: {}", printable(path_), fault.what());
  }
}

AdapterConfig::ByModule AdapterConfig::read_numbers(const char* usual, const char* patterns) const {
  ByModule numbers{.usual = number_in(settings_.value(usual, Json(kDefaultRankAndAlpha)), usual)};
  const Json listed = setting(patterns);
  if (listed.is_null()) return numbers;
  for (const auto& item : json_object(listed, patterns)) {
    // As in PEFT, a pattern must match all of the name, or all that follows one of its dots. This
    // rule erases such a name.
    std::shared_ptr<RenameRule> rule;
    const auto compile = [&] {
      rule = std::make_shared<RenameRule>(fmt::format(R"(^(.*\.)?({})$=)", item.first));
    };
    if (refusal_of(compile)) {
      throw_invalid("{} in {} is no regular expression", quote(item.first), patterns);
    }
    numbers.patterns.emplace_back(std::move(rule), number_in(item.second, patterns));
  }
  return numbers;
}

double AdapterConfig::number_for(const ByModule& numbers, const std::string& module) const {
  for (const auto& pattern : numbers.patterns) {
    bool matches = false;
    if (refusal_of([&] { matches = pattern.first->apply(module).empty(); })) {
      throw_cannot_run("a pattern in {} takes too long to match {}", printable(path_),
                       quote(module));
    }
    if (matches) return pattern.second;
  }
  return numbers.usual;
}

int64_t AdapterConfig::rank_of(const std::string& module) const {
  return static_cast<int64_t>(number_for(ranks_, module));
}

double AdapterConfig::alpha_of(const std::string& module) const {
  return number_for(alphas_, module);
}

double AdapterConfig::scale_of(const std::string& module) const {
  const double rank = number_for(ranks_, module);
  return alpha_of(module) / (setting("use_rslora") == true ? std::sqrt(rank) : rank);
}

bool AdapterConfig::saves_whole(const std::string& tensor) const {
  const Json listed = setting("modules_to_save");
  const auto holds_tensor = [&](const Json& module) { return lies_in(tensor, module); };
  return listed.is_array() && std::any_of(listed.begin(), listed.end(), holds_tensor);
}

std::vector<std::string> AdapterConfig::unsaved_modules(
    std::span<const std::string> tensors) const {
  const Json listed = setting("modules_to_save");
  std::vector<std::string> unsaved;
  if (!listed.is_array()) return unsaved;
  for (const Json& module : listed) {
    const auto is_in_it = [&](const std::string& tensor) { return lies_in(tensor, module); };
    if (module.is_string() && std::ranges::none_of(tensors, is_in_it)) {
      unsaved.push_back(module.get<std::string>());
    }
  }
  if (unsaved.size() < listed.size()) std::erase_if(unsaved, is_head_of_task);
  return unsaved;
}

}  // namespace shardkit::models
