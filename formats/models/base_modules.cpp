#include "formats/models/base_modules.hpp"

#include <algorithm>
#include <array>

#include "lib/base/keys.hpp"
#include "lib/base/name.hpp"
#include "lib/base/text.hpp"

namespace shardkit::models {
namespace {

constexpr std::array kMtpCounts = {"num_nextn_predict_layers", "mtp_num_hidden_layers",
                                   "num_mtp_layers", "num_mtp_modules"};
constexpr std::array kTowerWords = {"vision",    "visual",  "image",     "video",
                                    "audio",     "speech",  "projector", "connector",
                                    "resampler", "aligner", "talker",    "vqmodel"};

bool names_a_tower(std::string_view step) {
  const Name name(step);
  return std::ranges::any_of(kTowerWords, [&](const char* word) { return name.has_word(word); });
}

/// A model with towers has a nested config for one of them.
bool has_towers(const Json& config) {
  for (const auto& item : config.items()) {
    if (!item.value().is_object()) continue;
    if (names_a_tower(item.key()) || has_towers(item.value())) return true;
  }
  return false;
}

/// A count in the config of the language model; 0 if it has none.
int64_t count_of_text_model(const Json& config, const char* member) {
  if (config.contains(member) && config[member].is_number_integer()) {
    return config[member].get<int64_t>();
  }
  return config.contains("text_config") ? count_of_text_model(config["text_config"], member) : 0;
}

}  // namespace

bool is_of_mtp(std::string_view name, const Json& config) {
  const Name words(name);
  if (words.has_word("mtp")) return true;
  // Other families number them on from the model's own layers.
  const int64_t layers = count_of_text_model(config, "num_hidden_layers");
  if (layers <= 0 || words.numbers().empty() || names_a_tower(name)) return false;
  const int64_t depth = words.numbers()[0].value - layers;
  return depth >= 0 && std::ranges::any_of(kMtpCounts, [&](const char* member) {
           return depth < count_of_text_model(config, member);
         });
}

std::vector<std::string> remove_mtp_counts(Json& config) {
  std::vector<std::string> members;
  if (config.contains("text_config")) members = remove_mtp_counts(config["text_config"]);
  for (const char* member : kMtpCounts) {
    if (!config.contains(member) || count_of_text_model(config, member) <= 0) continue;
    config[member] = 0;
    members.emplace_back(member);
  }
  return members;
}

void BaseModules::add_trained(const std::string& name) {
  for (size_t dot = name.find('.'); dot != name.npos; dot = name.find('.', dot + 1)) {
    trained_modules_.insert(name.substr(0, dot));
  }
}

bool BaseModules::may_fill(const std::string& name) const {
  // The largest module around the tensor of which the job has nothing.
  size_t start = 0;
  size_t end = name.find('.');
  while (end != name.npos && trained_modules_.contains(std::string_view(name).substr(0, end))) {
    start = end + 1;
    end = name.find('.', start);
  }
  const std::string module = name.substr(0, end);
  const std::string outer = name.substr(0, start);
  if (is_of_mtp(module, config_)) return !is_of_mtp(outer, config_);
  if (architecture_ && architecture_->ignores(name)) return true;
  const auto is_index = [](const std::string& step) { return !step.empty() && is_digit(step[0]); };
  if (names_a_tower(outer) || std::ranges::any_of(split(module, '.'), is_index)) return false;
  if (names_a_tower(module) && has_towers(config_)) return true;
  if (end == name.npos || !architecture_ || trained_modules_.empty()) return false;
  // A published model may have the small heads of its pretraining, which its class does not.
  const bool is_foreign_head = architecture_->knows_class() && !architecture_->has_tensor(name) &&
                               std::ranges::none_of(split(name, '.'), is_index);
  return is_foreign_head || architecture_->lacks_module(module);
}

}  // namespace shardkit::models
