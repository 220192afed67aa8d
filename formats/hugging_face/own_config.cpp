#include "formats/hugging_face/own_config.hpp"

#include <algorithm>
#include <map>

#include "formats/hugging_face/config.hpp"
#include "lib/base/text.hpp"

namespace shardkit::hugging_face {
namespace {

/// The values of a config by their dotted paths.
using FlatSettings = std::map<std::string, Json>;

bool counts_prediction_layers(const std::string& name) {
  return matches_any(name, {"num_nextn_predict_layers", "mtp_num_*layers", "num_mtp_*"});
}

/// Whether the setting leaves the model's outputs alone, or is one that every sound job may change.
/// The Trainer, for one, takes the ids of special tokens from its tokenizer.
bool is_bookkeeping(const std::string& name) {
  return counts_prediction_layers(name) || matches_any(name, {"_*",
                                                              "*_version",
                                                              "use_cache",
                                                              "dtype",
                                                              "torch_dtype",
                                                              "architectures",
                                                              "auto_map",
                                                              "transformers_weights",
                                                              "quantization_config",
                                                              "attn_implementation",
                                                              "?os_token_id",
                                                              "pad_token_id",
                                                              "id2label",
                                                              "label2id",
                                                              "num_labels",
                                                              "problem_type",
                                                              "finetuning_task",
                                                              "*dropout*",
                                                              "*_pdrop",
                                                              "*layerdrop",
                                                              "drop_path_rate",
                                                              "initializer_*",
                                                              "*_loss_coef",
                                                              "gradient_checkpointing",
                                                              "pretraining_tp",
                                                              "output_attentions",
                                                              "output_hidden_states",
                                                              "output_router_logits",
                                                              "return_dict"});
}

/// transformers fills these in from other settings where they are null.
bool is_derived(const std::string& name) {
  return matches_any(name, {"head_dim", "num_key_value_heads", "layer_types"});
}

bool sizes_tensors(const std::string& name) {
  return matches_any(name, {"num_*layers", "num_*heads", "num_*experts", "n_*", "d_*", "*_dim",
                            "hidden_size", "*intermediate_size", "*_rank", "*_bias"});
}

/// The config with its RoPE as transformers 5 spells it.
Json with_rope_parameters(Json config) {
  Json rope = Json::object();
  for (const char* name : {"rope_theta", "partial_rotary_factor"}) {
    if (!config.value(name, Json()).is_null()) rope[name] = config[name];
    config.erase(name);
  }
  for (const char* name : {"rope_parameters", "rope_scaling"}) {
    if (config.value(name, Json()).is_object()) rope.update(config[name]);
    config.erase(name);
  }
  if (rope.empty()) return config;
  if (!rope.contains("rope_type")) rope["rope_type"] = rope.value("type", Json("default"));
  rope.erase("type");
  config["rope_parameters"] = std::move(rope);
  return config;
}

void flatten_settings(const Json& config, const std::string& prefix, FlatSettings& settings) {
  for (const auto& item : config.items()) {
    const Json& value = item.value();
    if (item.key() == "sliding_window" && config.value("use_sliding_window", Json()) == false) {
      continue;
    }
    if (!value.is_object() || is_bookkeeping(item.key())) {
      settings[prefix + item.key()] = value;
    } else {
      flatten_settings(item.key().ends_with("_config") ? with_rope_parameters(value) : value,
                       prefix + item.key() + ".", settings);
    }
  }
}

FlatSettings settings_in(const Json& config) {
  FlatSettings settings;
  flatten_settings(with_rope_parameters(config), "", settings);
  if (is_marked_untied(config)) settings["tie_word_embeddings"] = false;
  return settings;
}

bool have_other_heads(const Json& own, const Json& of_base) {
  const Json classes = own.value("architectures", Json());
  const Json of_other = of_base.value("architectures", Json());
  return (classes.is_array() && of_other.is_array() && classes != of_other) ||
         count_labels(own) != count_labels(of_base);
}

}  // namespace

bool is_marked_untied(const Json& config) {
  return config.value("scale_decoder_outputs", Json()) == false;
}

int64_t count_labels(const Json& config) {
  const Json names = config.value("id2label", Json());
  if (names.is_object()) return std::ssize(names);
  // transformers leaves the labels out if there are two, and they have no names.
  const Json count = config.value("num_labels", Json());
  return count.is_number_integer() ? count.get<int64_t>() : 2;
}

void number_labels(Json& config, int64_t count) {
  for (const char* stale : {"num_labels", "problem_type"}) config.erase(stale);
  Json names = Json::object();
  Json numbers = Json::object();
  for (int64_t label = 0; label < count; ++label) {
    const std::string name = fmt::format("LABEL_{}", label);
    append_member(names, std::to_string(label), name);
    append_member(numbers, name, label);
  }
  config["id2label"] = std::move(names);
  config["label2id"] = std::move(numbers);
}

bool describes_a_model(const DataFile& config) {
  if (config.name != kModelConfig || is_diffusers_config(config.content.get())) return true;
  if (!is_config_of_model(*config.content)) return false;
  // A job's settings may hold a model's config in one of their members.
  try {
    return parse_config(text_of(config)).value("model_type", Json()).is_string();
  } catch (const Fault&) {
    return true;
  }
}

const DataFile* find_own_config(std::span<const DataFile> own_files) {
  const auto config = std::ranges::find(own_files, kModelConfig, &DataFile::name);
  const bool is_found = config != own_files.end() && describes_a_model(*config) &&
                        !is_diffusers_config(config->content.get());
  return is_found ? &*config : nullptr;
}

ConfigDifferences compare_configs(const Json& own, const Json& of_base) {
  ConfigDifferences differences{.have_other_tensors = have_other_heads(own, of_base)};
  FlatSettings others = settings_in(of_base);
  for (const auto& [path, value] : settings_in(own)) {
    const auto other = others.extract(path);
    if (other && other.mapped() == value) continue;
    const std::string name = path.substr(path.rfind('.') + 1);
    if (!other || is_bookkeeping(name) ||
        (is_derived(name) && (value.is_null() || other.mapped().is_null()))) {
      differences.bookkeeping.push_back(path);
      continue;
    }
    constexpr size_t kLongestValue = 40;
    differences.shaping.push_back(fmt::format("{} is {}, not {}", printable(path),
                                              shorten(dump_json(value), kLongestValue),
                                              shorten(dump_json(other.mapped()), kLongestValue)));
    differences.have_other_tensors = differences.have_other_tensors || sizes_tensors(name);
  }
  for (const auto& [path, value] : others) differences.bookkeeping.push_back(path);
  return differences;
}

void restore_counts_of_base(Json& own, const Json& of_base) {
  for (const auto& item : of_base.items()) {
    const Json value = own.value(item.key(), Json());
    if (value.is_object() && item.value().is_object()) {
      restore_counts_of_base(own[item.key()], item.value());
    } else if (counts_prediction_layers(item.key()) && (value.is_null() || value == 0)) {
      own[item.key()] = item.value();
    }
  }
}

}  // namespace shardkit::hugging_face
