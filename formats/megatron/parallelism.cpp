#include "formats/megatron/parallelism.hpp"

#include <charconv>

#include "formats/common/yaml.hpp"
#include "formats/pickle/access.hpp"
#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"

namespace shardkit::megatron {
namespace {

using pickle::Kind;
using pickle::Value;

constexpr const char* kTpSetting = "tensor_model_parallel_size";

Json plain_value(Value value, bool is_in_list) {
  if (value.is(Kind::boolean)) return value.integer() != 0;
  if (value.is(Kind::integer)) return value.integer();
  if (value.is(Kind::real)) return value.real();
  if (value.is(Kind::text)) return std::string(value.text());
  if (!value.is_sequence() || is_in_list) return {};
  constexpr size_t kMostItems = 4096;
  Json items = Json::array();
  for (const Value& item : value.items()) {
    if (items.size() < kMostItems) items.push_back(plain_value(item, /*is_in_list=*/true));
  }
  return items;
}

/// The innermost of a config's `model` and `transformer` that has the sizes, or null.
Json settings_in_config(const Json& config) {
  for (const char* section : {"model", "transformer"}) {
    if (!config.contains(section)) continue;
    if (Json inner = settings_in_config(config[section]); !inner.is_null()) return inner;
  }
  return config.contains(kTpSetting) ? config : Json();
}

int64_t size_in(const Json& settings, const char* name, std::optional<int64_t> unset = {}) {
  const Json value = settings.value(name, Json());
  if (value.is_null() && unset) return *unset;
  if (!value.is_number_integer() || value < 1 || value > limits::kRanks) {
    throw_cannot_run("the job's {} is {}", name, dump_json(value));
  }
  return value.get<int64_t>();
}

/// Spells out the repeats in a pipeline's layout, such as "Et*3|(tt|)*29,L".
std::string expand_layout(std::string_view text) {
  constexpr size_t kLongest = 1 << 16;
  std::string expanded;
  size_t group = 0;
  size_t latest = 0;  // Where the letter or the group starts that a count would repeat.
  for (const char* at = text.begin(); at != text.end();) {
    const char letter = *at;
    ++at;
    if (letter == '(') {
      group = expanded.size();
    } else if (letter == ')') {
      latest = group;
    } else if (letter == '*') {
      size_t count = kLongest;
      at = std::from_chars(at, text.end(), count).ptr;
      const std::string unit = expanded.substr(std::min(latest, expanded.size()));
      if (count >= kLongest || expanded.size() + count * unit.size() > kLongest) {
        throw_cannot_run("its pipeline's layout {} is not understood", quote(text));
      }
      expanded.resize(expanded.size() - unit.size());
      for (; count > 0; --count) expanded += unit;
    } else if (letter == '|' || is_letter(letter)) {
      latest = expanded.size();
      expanded += letter;
    }
  }
  return expanded;
}

/// A layout is text, or a list of each stage's modules. A config may hold either in an object.
std::set<int64_t> empty_stages_of(const Json& layout) {
  if (layout.contains("input_data")) return empty_stages_of(layout["input_data"]);
  std::set<int64_t> empty;
  int64_t stage = 0;
  if (layout.is_string()) {
    char before = '|';
    for (const char letter : expand_layout(layout.get<std::string>()) + "|") {
      if (letter == '|' && before == '|') empty.insert(stage);
      if (letter == '|') ++stage;
      before = letter;
    }
  } else if (layout.is_array()) {
    for (const Json& modules : layout) {
      if (modules.is_array() && modules.empty()) empty.insert(stage);
      ++stage;
    }
  }
  return empty;
}

}  // namespace

Json plain_attributes(Value args) {
  if (!args.is_object()) return {};
  const pickle::Values* items =
      pickle::mapping_items(pickle::state_dicts(args.part(pickle::ObjectPart::state))[0]);
  if (items == nullptr) return {};
  constexpr size_t kMostArgs = 8192;
  Json found = Json::object();
  for (size_t i = 0; i < std::min(items->size(), 2 * kMostArgs); i += 2) {
    append_member(found, std::string((*items)[i].text()),
                  plain_value((*items)[i + 1], /*is_in_list=*/false));
  }
  return found;
}

Json find_settings(const CommonState& common, const Folder& folder) {
  if (const Value* args = pickle::find_item(common.dict(), "args")) {
    if (Json settings = plain_attributes(*args); settings.contains(kTpSetting)) return settings;
  }
  constexpr int64_t kLargest = 16 * kMiB;
  // Megatron-Bridge saves the first in the folder, and verl the second above it.
  const std::string above =
      folder.store().is_remote() ? parent_of(folder.path()) : folder.path_of("..");
  for (const std::string& path :
       {folder.path_of("run_config.yaml"), above + "/transformer_config.json"}) {
    const std::optional<std::string> text = folder.store().read_head(path, kLargest);
    if (!text) continue;
    Json settings =
        settings_in_config(path.ends_with(".json") ? parse_json(*text) : parse_yaml(*text));
    if (!settings.is_null()) return settings;
  }
  throw_cannot_run("neither its args nor a run_config.yaml says what TP and PP the job had");
}

Parallelism parallelism_of(const Json& settings) {
  const int64_t tp = size_in(settings, kTpSetting);
  return {
      .tp = tp,
      .pp = size_in(settings, "pipeline_model_parallel_size"),
      .virtual_pp = size_in(settings, "virtual_pipeline_model_parallel_size", 1),
      .ep = size_in(settings, "expert_model_parallel_size", 1),
      .expert_tp = size_in(settings, "expert_tensor_parallel_size", tp),
      .empty_stages = empty_stages_of(settings.value("pipeline_model_parallel_layout", Json()))};
}

}  // namespace shardkit::megatron
