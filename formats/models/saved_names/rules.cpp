#include "formats/models/saved_names/rules.hpp"

#include <algorithm>
#include <array>
#include <mutex>
#include <unordered_map>
#include <utility>

#include "lib/base/keys.hpp"
#include "lib/base/limits.hpp"
#include "lib/base/text.hpp"
#include "lib/format/frameworks.hpp"

namespace shardkit::models::saved_names {
namespace {

/// One of the file's tables, in whose rows several names share a description. Each row has one
/// line, so only the descriptions that are asked for are parsed.
class Table {
 public:
  explicit Table(std::string_view title) {
    std::string_view text =
        std::ranges::find(built_in_transformers_data(), "conversions", &BuiltInFile::name)->text;
    text.remove_prefix(text.find(fmt::format("\n  \"{}\": [", title)) + 1);
    while (true) {
      text.remove_prefix(text.find('\n') + 1);
      const std::string_view line = text.substr(0, text.find('\n'));
      if (!line.starts_with("    [[")) break;
      add_row(line.substr(0, line.rfind(']')));
    }
  }

  [[nodiscard]] const Json* find(std::string_view name) const {
    const auto found = rows_.find(name);
    if (found == rows_.end()) return nullptr;
    const std::lock_guard lock(mutex_);
    const auto [parsed, is_new] = parsed_.try_emplace(found->second.data());
    if (is_new) parsed->second = parse_json(found->second);
    return &parsed->second;
  }

 private:
  /// `row` reads `[["name", "other name"], description`. No name has a bracket or an escape.
  void add_row(std::string_view row) {
    const size_t names_end = row.find("],");
    for (size_t at = row.find('"'); at < names_end;) {
      const size_t end = row.find('"', at + 1);
      rows_.emplace(row.substr(at + 1, end - at - 1), row.substr(names_end + 2));
      at = row.find('"', end + 1);
    }
  }

  std::unordered_map<std::string_view, std::string_view> rows_;
  mutable std::mutex mutex_;
  mutable std::unordered_map<const char*, Json> parsed_;  ///< By where a description starts.
};

struct Tables {
  Table types{"types"};
  Table classes{"classes"};
  Table rules{"rules"};
};

const Tables& tables() {
  static const Tables parsed;
  return parsed;
}

/// The value at a dotted path, which is null if there is none.
const Json& value_at(const Json& object, std::string_view path) {
  static const Json none;
  if (path.empty()) return object;
  const Json* value = &object;
  for (const std::string& step : split(path, '.')) {
    const auto found = value->find(step);
    if (found == value->end()) return none;
    value = &*found;
  }
  return *value;
}

std::string text_at(const Json& object, std::string_view path) {
  const Json& value = value_at(object, path);
  return value.is_string() ? value.get<std::string>() : "";
}

/// "layers.#.norm" for "layers.3.norm.weight".
std::string name_pattern(std::string_view name) {
  std::vector<std::string> steps = split(name, '.');
  if (steps.size() > 1 && (steps.back() == "weight" || steps.back() == "bias")) steps.pop_back();
  for (std::string& step : steps) {
    if (!step.empty() && std::ranges::all_of(step, is_digit)) step = "#";
  }
  return join(steps, ".");
}

/// Null if transformers has no such class. A model_type may use it with rules of its own.
const Json* find_class(const std::string& name, const Json& config) {
  const Json* borrowed = tables().classes.find(name + " " + text_at(config, "model_type"));
  return borrowed != nullptr ? borrowed : tables().classes.find(name);
}

/// A model, or one inside it.
struct Module {
  const Json& description;  ///< A row of Tables::classes.
  const Json& config;
  std::string path;  ///< Ends with a dot, unless it is empty.

  [[nodiscard]] int64_t setting(const std::string& name) const {
    const Json& known = value_at(description, "settings");
    if (!known.contains(name)) return 0;
    Json value = known[name]["default"];
    for (const Json& path_in_config : known[name]["at"]) {
      const Json& given = value_at(config, path_in_config.get<std::string>());
      if (!given.is_null()) value = given;
    }
    return value.is_number_integer() ? std::max<int64_t>(value.get<int64_t>(), 0) : 0;
  }

  /// A sum of products. It is 0, which no operation accepts, if a setting is not a sane size.
  [[nodiscard]] int64_t size(const Json& terms) const {
    int64_t sum = 0;
    for (const Json& term : terms) {
      Shape factors;
      for (const Json& factor : term) {
        factors.push_back(factor.is_string() ? setting(factor) : factor.get<int64_t>());
      }
      const int64_t product = checked_volume(factors).value_or(0);
      if (product == 0 || product >= limits::kTensorBytes) return 0;
      sum += product;
    }
    return sum;
  }
};

Operation read_operation(const Json& json, const Module& module) {
  constexpr std::array<std::string_view, static_cast<size_t>(Operation::Kind::unknown)> kNames = {
      "stack", "unstack", "concatenate", "split", "transpose", "unzip"};
  Operation operation{.name = text_at(json, "do"),
                      .dim = json.value("dim", size_t{0}),
                      .other_dim = json.value("other_dim", size_t{0}),
                      .is_inverse = json.value("inverse", false),
                      .only = json.value("only", std::vector<size_t>())};
  operation.kind =
      static_cast<Operation::Kind>(std::ranges::find(kNames, operation.name) - kNames.begin());
  if (json.contains("count")) operation.count = module.size(json["count"]);
  for (const Json& terms : value_at(json, "sizes")) operation.sizes.push_back(module.size(terms));
  return operation;
}

RuleList read_rules(const Json& rules, const Module& module,
                    const std::vector<std::string>& scopes) {
  RuleList list;
  for (const Json& json : rules) {
    Rule rule{.to = json["to"].get<std::vector<std::string>>(),
              .scopes = scopes,
              .needs_first = json.value("needs_first", false),
              .add = json.value("add", 0),
              .divide = json.value("divide", 1)};
    for (const Json& pattern : json["from"]) rule.from.emplace_back(pattern.get<std::string>());
    for (const Json& operation : value_at(json, "operations")) {
      rule.operations.push_back(read_operation(operation, module));
    }
    (json.contains("operations") ? list.converters : list.renames).push_back(std::move(rule));
  }
  return list;
}

void append_rules(RuleList& list, RuleList more) {
  std::ranges::move(more.renames, std::back_inserter(list.renames));
  std::ranges::move(more.converters, std::back_inserter(list.converters));
}

/// The prefixes of an inner model's names, with the outer model's prefix and without it.
std::vector<std::string> scopes_of(std::string_view path, const std::string& prefix) {
  if (path.empty()) return {""};
  if (path.starts_with(prefix)) path.remove_prefix(prefix.size());
  return {prefix + std::string(path), std::string(path)};
}

/// `claimed` names the rules of the models around this one, which cover it already.
void add_module(const Module& module, std::set<std::string> claimed, ModelRules& made) {
  const std::string name = text_at(module.description, "rules");
  if (const Json* rules = tables().rules.find(name); rules && claimed.insert(name).second) {
    const std::vector<std::string> scopes = scopes_of(module.path, made.prefix);
    append_rules(made.on_load, read_rules((*rules)["load"], module, scopes));
    // Saving undoes the last rule first.
    append_rules(made.on_save,
                 std::exchange(made.on_save, read_rules((*rules)["save"], module, scopes)));
  }
  for (const Json& pattern : value_at(module.description, "keep")) {
    made.own_names.insert(name_pattern(module.path + pattern.get<std::string>()));
  }
  for (const Json& part : value_at(module.description, "parts")) {
    const Json& config = value_at(module.config, text_at(part, "config"));
    const Json* type = tables().types.find(text_at(config, "model_type"));
    const Json* chosen =
        type != nullptr ? find_class(text_at(*type, text_at(part, "auto")), config) : nullptr;
    add_module({chosen != nullptr ? *chosen : *find_class(text_at(part, "class"), config), config,
                module.path + text_at(part, "path") + "."},
               claimed, made);
  }
}

/// Whether the folder has code of its own for a class that transformers lacks. If transformers has
/// that class too, it uses its own unless it is told to trust the folder.
bool has_only_custom_code(const Json& config, const std::string& class_name) {
  const Json& classes = value_at(config, "auto_map");
  if (!classes.is_object()) return false;
  bool has_code = false;
  for (const auto& item : classes.items()) {
    if (!item.key().starts_with("AutoModel") || !item.value().is_string()) continue;
    const std::string code = item.value().get<std::string>();
    const std::string name = class_name.empty() ? code.substr(code.rfind('.') + 1) : class_name;
    if (tables().classes.find(name) != nullptr) return false;
    has_code = true;
  }
  return has_code;
}

}  // namespace

std::optional<RuleMatch> Rule::match(std::string_view name) {
  const auto scope =
      std::ranges::find_if(scopes, [&](const std::string& one) { return name.starts_with(one); });
  if (scope == scopes.end()) return std::nullopt;
  std::optional<Regex::Match> first;
  size_t pattern = 0;
  for (size_t i = 0; i < from.size(); ++i) {
    const std::optional<Regex::Match> found = from[i].search(name.substr(scope->size()));
    if (!found || (first && first->whole.data() <= found->whole.data())) continue;
    first = found;
    pattern = i;
  }
  if (!first) return std::nullopt;
  // transformers replaces the first place that has the matched text, even if the match lay later.
  const size_t at = name.find(first->whole, scope->size());
  return RuleMatch{pattern, std::string(name.substr(0, at)), std::string(first->first_group),
                   std::string(name.substr(at + first->whole.size()))};
}

bool ModelRules::is_own_name(std::string_view name) const {
  return !own_names.empty() && own_names.contains(name_pattern(name));
}

ModelRules rules_of_model(const Json& config) {
  ModelRules made;
  const Json& classes = value_at(config, "architectures");
  const bool names_class = classes.is_array() && !classes.empty() && classes[0].is_string();
  const std::string class_name = names_class ? classes[0].get<std::string>() : "";
  const Json* type = tables().types.find(text_at(config, "model_type"));
  if (type != nullptr && !has_only_custom_code(config, class_name)) {
    const Json* named = find_class(class_name, config);
    const Json& root = named != nullptr ? *named : *find_class(text_at(*type, "usual"), config);
    made.prefix = text_at(root, "prefix");
    if (!made.prefix.empty()) made.prefix += '.';
    // Only the config's own word tells that the model has a head.
    if (named != nullptr) {
      for (const Json& step : value_at(root, "under_prefix")) {
        made.under_prefix.insert(step.get<std::string>());
      }
    }
    add_module({root, config, ""}, {}, made);
  }
  const Json none;
  append_rules(made.on_load,
               read_rules((*tables().rules.find("legacy"))["load"], {none, none, ""}, {""}));
  return made;
}

}  // namespace shardkit::models::saved_names
