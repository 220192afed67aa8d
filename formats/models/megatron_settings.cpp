#include "formats/models/megatron_settings.hpp"

#include <algorithm>
#include <set>

#include "lib/base/errors.hpp"
#include "lib/format/frameworks.hpp"

namespace shardkit::models {
namespace {

/// In a saved config, an object with this member stands for the class or function that it names.
constexpr const char* kTargetMember = "_target_";

Json parse_built_in(std::string_view name) {
  return parse_json(std::ranges::find(built_in_mappings(), name, &BuiltInFile::name)->text);
}

const Json& defaults_table() {
  static const Json table = parse_built_in("megatron-defaults");
  return table;
}

const Json& settings_table() {
  static const Json table = parse_built_in("megatron-settings");
  return table;
}

Json value_for_args(const Json& formula, const Json& args) {
  return Expression(formula.get<std::string>()).evaluate([&](const std::string& name) {
    return member_at(args, name);
  });
}

/// Gives each name of `formulas` its formula's value, unless that is None.
Json with_values_of(const Json& formulas, Json args) {
  for (const auto& item : formulas.items()) {
    Json value = value_for_args(item.value(), args);
    if (!value.is_null()) args[item.key()] = std::move(value);
  }
  return args;
}

bool is_flag(const std::string& name) {
  const Json defaults = defaults_table()["model"].value(name, Json::array());
  return !defaults.empty() && std::ranges::all_of(defaults, &Json::is_boolean);
}

void add_plain_settings(const Json& config, Json& args) {
  constexpr size_t kMostSettings = 8192;
  if (config.size() > kMostSettings) throw_damage("it has more than {} settings", kMostSettings);
  for (const auto& item : config.items()) {
    // Whether the job took "false" for false depends on what parsed it.
    if (item.value().is_string() && is_flag(item.key())) {
      throw_damage("{} is the text {}; write the job's value as true or false, without quotes",
                   item.key(), show_value(item.value()));
    }
    const std::string target = item.value().contains(kTargetMember)
                                   ? json_string(item.value()[kTargetMember], kTargetMember)
                                   : "";
    args[item.key()] = target.empty() ? item.value() : Json(target.substr(target.rfind('.') + 1));
  }
}

/// Sets the members of `object` by `formulas`, which may nest. None removes a member, and so does
/// an object without a target.
void fill_by_formulas(const Json& formulas, const Json& args, Json& object) {
  for (const auto& item : formulas.items()) {
    Json value;
    if (item.value().is_object()) {
      fill_by_formulas(item.value(), args, value = Json::object());
      if (!value.contains(kTargetMember)) value = nullptr;
    } else {
      value = value_for_args(item.value(), args);
    }
    if (value.is_null()) {
      object.erase(item.key());
    } else {
      object[item.key()] = std::move(value);
    }
  }
}

}  // namespace

std::span<const ShapingGroup> shaping_settings() {
  static const std::vector<ShapingGroup> groups = [] {
    std::vector<ShapingGroup> parsed;
    for (const Json& group : settings_table()["shaping"]) {
      parsed.push_back({group["because"].get<std::string>(), Expression(group.value("if", "True")),
                        group["names"].get<std::vector<std::string>>()});
    }
    return parsed;
  }();
  return groups;
}

bool is_at_default(const std::string& name, const Json& value) {
  const auto is_listed = [&](const Json& table) {
    const Json values = table.value(name, Json::array());
    return std::find(values.begin(), values.end(), value) != values.end();
  };
  return value.is_null() || is_listed(defaults_table()["model"]) ||
         is_listed(settings_table()["like_the_default"]);
}

bool is_lost_under_any_mapping(const std::string& name) {
  const Json& names = settings_table()["lost_under_any_mapping"];
  return std::find(names.begin(), names.end(), name) != names.end();
}

bool is_known_setting(const std::string& name) {
  static const std::set<std::string> names = [] {
    std::set<std::string> all;
    for (const auto& item : defaults_table()["model"].items()) all.insert(item.key());
    for (const Json* table : {&defaults_table(), &settings_table()}) {
      for (const Json& other : (*table)["others"]) all.insert(other.get<std::string>());
    }
    return all;
  }();
  // An underscore marks what a job keeps for itself.
  return name.starts_with('_') || names.contains(name);
}

Json with_current_names(Json args) {
  return with_values_of(settings_table()["from_older_args"], std::move(args));
}

Json args_of_model_config(const Json& model) {
  Json args = Json::object();
  add_plain_settings(model, args);
  if (args.erase("transformer") > 0 && model["transformer"].is_object()) {
    add_plain_settings(model["transformer"], args);
  }
  for (const auto& item : settings_table()["not_as_in_args"].items()) {
    if (is_true(value_for_args(item.value(), args))) args.erase(item.key());
  }
  return with_values_of(settings_table()["as_args"], std::move(args));
}

Json run_config_of(const Json& args) {
  Json model = Json::object();
  for (const auto& item : args.items()) {
    if (defaults_table()["model"].contains(item.key())) model[item.key()] = item.value();
  }
  fill_by_formulas(settings_table()["as_provider"], args, model);
  return {{"model", std::move(model)},
          {"checkpoint", {{"save_optim", false}, {"save_rng", false}}}};
}

}  // namespace shardkit::models
