#include "formats/models/mapping.hpp"

#include <algorithm>
#include <set>

#include "lib/base/errors.hpp"
#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"
#include "lib/format/frameworks.hpp"
#include "shardkit/types.hpp"

namespace shardkit::models {
namespace {

constexpr int64_t kVersion = 1;

/// Runs `work`. A Fault in it becomes an Error whose message starts with `where`.
void with_location(const std::string& where, const std::function<void()>& work) {
  try {
    work();
  } catch (const Fault& fault) {
    throw_cannot_run("{}: {}", where, fault.what());
  }
}

/// Reads a list of strings. The member may be left out, or be one string in place of a list.
std::vector<std::string> strings_of(const Json& object, const char* name) {
  if (!object.contains(name)) return {};
  if (object[name].is_string()) return {object[name].get<std::string>()};
  std::vector<std::string> strings;
  for (const Json& item : json_array(object[name], name)) {
    strings.push_back(json_string(item, name));
  }
  return strings;
}

const Json::array_t& items_of(const Json& object, const char* name) {
  static const Json::array_t none;
  return object.contains(name) ? json_array(object[name], name) : none;
}

void read_switch(const Json& object, const char* name, bool& value) {
  if (object.contains(name)) value = json_boolean(object[name], name);
}

/// Reads the formulas of one file.
struct FormulaReader {
  bool takes_defaults = false;

  [[nodiscard]] Expression one(const Json& value, std::string_view what) const {
    return Expression(value.is_number_integer() ? value.dump() : json_string(value, what),
                      takes_defaults);
  }

  [[nodiscard]] std::optional<Expression> optional(const Json& object, const char* name) const {
    if (!object.contains(name)) return std::nullopt;
    return one(object[name], name);
  }

  void add_named(const Json& object, const char* name, const std::string& where,
                 Formulas& formulas) const {
    if (!object.contains(name)) return;
    for (const auto& member : json_object(object[name], name)) {
      const std::string place = fmt::format("{}, {} {}", where, name, quote(member.first));
      with_location(place, [&] {
        formulas.insert_or_assign(member.first, Formula{place, one(member.second, "it")});
      });
    }
  }
};

void require_valid_rule(const Rule& rule) {
  if (rule.stored.empty()) throw_damage("it has no \"stored\"");
  if (rule.stored.size() > 1 && (rule.hf.size() != 1 || !rule.also.empty())) {
    throw_damage("with several stored tensors it takes one \"hf\" and no \"also\"");
  }
  for (const KeyPattern& other : rule.also) {
    if (other.axes() != rule.stored[0].key.axes()) {
      throw_damage("{} has other axes than the stored key", quote(join(other.steps, ".")));
    }
  }
  for (const TensorPattern& tensor : rule.hf) {
    if (std::ranges::any_of(tensor.dims, &Dim::is_padded)) {
      throw_damage("only a stored tensor can have padding");
    }
  }
  for (const TensorPattern& tensor : rule.stored) {
    const auto has_cut = [&](const Dim& dim) {
      return std::ranges::count(dim.factors, Factor{rule.cut}) > 0;
    };
    if (rule.cut.empty() || std::ranges::any_of(tensor.dims, has_cut)) continue;
    throw_damage("\"cut\" must be an axis of the stored dims that is in no sum, unlike {}",
                 quote(rule.cut));
  }
  if (rule.hf.empty()) return;
  if (rule.zeros) throw_damage("\"zeros\" is for a tensor whose \"hf\" is []");
  if (rule.stored.size() > 1) {
    require_partition(rule.hf[0], rule.stored);
  } else {
    require_partition(rule.stored[0], rule.hf);
  }
}

Rule read_rule(const Json& json, const std::string& where, const FormulaReader& formulas) {
  static_cast<void>(json_object(json, "it"));
  require_known_members(json, {"stored", "hf", "also", "if", "zeros", "cut", "may_be_whole"});
  static_cast<void>(json_member(json, "hf"));
  Rule rule{.where = where, .condition = formulas.optional(json, "if")};
  for (const std::string& text : strings_of(json, "stored")) {
    rule.stored.push_back(parse_tensor(text));
  }
  for (const std::string& text : strings_of(json, "hf")) rule.hf.push_back(parse_tensor(text));
  for (const std::string& text : strings_of(json, "also")) rule.also.push_back(parse_key(text));
  if (json.contains("zeros")) {
    rule.zeros = find_dtype(json_string(json["zeros"], "zeros"));
    if (!rule.zeros) throw_damage("\"zeros\" is no dtype");
  }
  if (json.contains("cut")) rule.cut = json_string(json["cut"], "cut");
  rule.may_be_whole = json_boolean(json.value("may_be_whole", Json(false)), "may_be_whole");
  require_valid_rule(rule);
  return rule;
}

Check read_check(const Json& json, const std::string& where, const FormulaReader& formulas) {
  static_cast<void>(json_object(json, "it"));
  require_known_members(json, {"if", "refuse", "lose", "warn", "equal", "none_is", "because"});
  Check check{.where = where,
              .condition = formulas.optional(json, "if"),
              .none_is = json.value("none_is", Json())};
  int refusals = 0;
  for (const auto& [name, outcome] :
       {std::pair{"refuse", Check::Outcome::refusal}, std::pair{"lose", Check::Outcome::loss},
        std::pair{"warn", Check::Outcome::warning}}) {
    if (!json.contains(name)) continue;
    check.refusal = formulas.one(json[name], name);
    check.outcome = outcome;
    ++refusals;
  }
  for (const Json& item : items_of(json, "equal")) {
    check.equal.push_back(formulas.one(item, "equal"));
  }
  if (check.equal.size() != (check.refusal ? 0 : 2) || refusals > 1) {
    throw_damage(R"(it needs one of "refuse", "lose", "warn", and "equal" with two formulas)");
  }
  if (!check.none_is.is_null() && !check.compared_setting()) {
    throw_damage("\"none_is\" is for an \"equal\" whose first formula is args.NAME");
  }
  if (json.contains("because")) check.reason = json_string(json["because"], "because");
  return check;
}

void read_framework(const Json& json, const std::string& where, const FormulaReader& formulas,
                    Framework& framework) {
  static_cast<void>(json_object(json, "it"));
  require_known_members(json, {"dialects", "sizes", "checks", "rules", "keeps_the_rest",
                               "accounts_for_settings", "args"});
  if (json.contains("dialects")) framework.dialects.clear();
  for (const Json& item : items_of(json, "dialects")) {
    static_cast<void>(json_object(item, "a dialect"));
    require_known_members(item, {"name", "stacked"});
    framework.dialects.push_back(
        {json_string(json_member(item, "name"), "name"), strings_of(item, "stacked")});
  }
  read_switch(json, "keeps_the_rest", framework.keeps_the_rest);
  read_switch(json, "accounts_for_settings", framework.accounts_for_settings);
  framework.judges_settings |= framework.accounts_for_settings;
  formulas.add_named(json, "args", where, framework.args);
  formulas.add_named(json, "sizes", where, framework.sizes);
  const Json::array_t& checks = items_of(json, "checks");
  for (size_t i = 0; i < checks.size(); ++i) {
    const std::string place = fmt::format("{}, check {}", where, i + 1);
    with_location(place,
                  [&] { framework.checks.push_back(read_check(checks[i], place, formulas)); });
  }
  const Json::array_t& rules = items_of(json, "rules");
  for (size_t i = 0; i < rules.size(); ++i) {
    const std::string place = fmt::format("{}, rule {}", where, i + 1);
    with_location(place, [&] { framework.rules.push_back(read_rule(rules[i], place, formulas)); });
  }
}

class MappingReader {
 public:
  explicit MappingReader(Mapping& mapping) : mapping_(mapping) {}

  /// Reads the files that `text` includes first, so that it can add to what they say, or replace
  /// it.
  void read(const std::string& file, std::string_view text) {
    with_location(printable(file), [&] { read_members(parse_json(text), printable(file)); });
  }

 private:
  void read_members(const Json& json, const std::string& where) {
    static_cast<void>(json_object(json, "it"));
    const int64_t version = json_count(json_member(json, "version"), "version");
    if (version != kVersion) {
      throw_damage("it is of version {}, and this shardkit reads version {}", version, kVersion);
    }
    require_known_members(json, {"version", "family", "model_types", "include", "sizes",
                                 "conditions", "frameworks", "takes_defaults"});
    for (const std::string& name : strings_of(json, "include")) include(name);
    mapping_.family = json.contains("family") ? json_string(json["family"], "family") : "";
    mapping_.model_types = strings_of(json, "model_types");
    // What an included file vouches for is its own model, which this file may change.
    for (Framework& framework : mapping_.frameworks) framework.accounts_for_settings = false;
    FormulaReader formulas;
    read_switch(json, "takes_defaults", formulas.takes_defaults);
    formulas.add_named(json, "sizes", where, mapping_.sizes);
    formulas.add_named(json, "conditions", where, mapping_.conditions);
    if (!json.contains("frameworks")) return;
    for (const auto& member : json_object(json["frameworks"], "frameworks")) {
      std::vector<Framework>& all = mapping_.frameworks;
      auto framework = std::ranges::find(all, member.first, &Framework::name);
      if (framework == all.end()) framework = all.insert(framework, {.name = member.first});
      const std::string place = fmt::format("{}: {}", where, printable(member.first));
      with_location(place, [&] { read_framework(member.second, place, formulas, *framework); });
    }
  }

  void include(const std::string& name) {
    if (!included_.insert(name).second) return;
    std::vector<std::string_view> names;
    for (const BuiltInFile& file : built_in_mappings()) {
      if (file.name == name) return read(name + ".json", file.text);
      names.push_back(file.name);
    }
    throw_damage("it includes {}, which is not built in{}", quote(name), did_you_mean(name, names));
  }

  Mapping& mapping_;
  std::set<std::string> included_;
};

/// Makes a misspelt name an error at once, and not only for the models whose config leads to it.
class NameChecker {
 public:
  NameChecker(const Mapping& mapping, const Framework& framework) {
    for (const Formulas* formulas : {&mapping.sizes, &framework.sizes}) {
      for (const auto& [name, formula] : *formulas) sizes_.emplace_back(name);
    }
    for (const auto& [name, formula] : mapping.conditions) conditions_.emplace_back(name);
    all_ = sizes_;
    all_.insert(all_.end(), conditions_.begin(), conditions_.end());
    all_.emplace_back("dialect");
  }

  void check(const std::string& where, const std::optional<Expression>& expression) const {
    if (!expression) return;
    for (const std::string& name : expression->names()) {
      if (name.starts_with("config.") || name.starts_with("args.")) continue;
      if (std::ranges::count(all_, name) > 0 || is_member_or_list(name)) continue;
      throw_cannot_run("{}: {} is not defined{}", where, quote(name), did_you_mean(name, all_));
    }
  }

  void check(const std::string& where, std::span<const TensorPattern> tensors) const {
    for (const TensorPattern& tensor : tensors) {
      for (const std::string& axis : tensor.axes()) {
        if (std::ranges::count(sizes_, axis) > 0) continue;
        throw_cannot_run("{}: the axis {} is not among the sizes{}", where, quote(axis),
                         did_you_mean(axis, sizes_));
      }
    }
  }

 private:
  /// Whether the name is CONDITION.MEMBER or AXIS.CONDITION.
  [[nodiscard]] bool is_member_or_list(std::string_view name) const {
    const size_t dot = name.find('.');
    if (dot == name.npos) return false;
    return std::ranges::count(conditions_, name.substr(0, dot)) > 0 ||
           (std::ranges::count(sizes_, name.substr(0, dot)) > 0 &&
            std::ranges::count(conditions_, name.substr(dot + 1)) > 0);
  }

  std::vector<std::string_view> sizes_;
  std::vector<std::string_view> conditions_;
  std::vector<std::string_view> all_;
};

void check_names(const Mapping& mapping, const Framework& framework) {
  const NameChecker checker(mapping, framework);
  for (const Formulas* formulas :
       {&mapping.sizes, &mapping.conditions, &framework.sizes, &framework.args}) {
    for (const auto& [name, formula] : *formulas) checker.check(formula.where, formula.expression);
  }
  for (const Check& check : framework.checks) {
    checker.check(check.where, check.condition);
    checker.check(check.where, check.refusal);
    for (const Expression& side : check.equal) checker.check(check.where, side);
  }
  for (const Rule& rule : framework.rules) {
    checker.check(rule.where, rule.condition);
    checker.check(rule.where, rule.stored);
    checker.check(rule.where, rule.hf);
  }
}

}  // namespace

std::optional<std::string> Check::compared_setting() const {
  constexpr std::string_view kPrefix = "args.";
  if (equal.empty()) return std::nullopt;
  const std::string& text = equal[0].text();
  if (!text.starts_with(kPrefix) || equal[0].names() != std::vector{text}) return std::nullopt;
  return text.substr(kPrefix.size());
}

const Framework* Mapping::framework(std::string_view name) const {
  const auto found = std::ranges::find(frameworks, name, &Framework::name);
  return found != frameworks.end() ? &*found : nullptr;
}

Mapping parse_mapping(const std::string& file, std::string_view text) {
  Mapping mapping{.file = file};
  MappingReader(mapping).read(file, text);
  if (std::ranges::all_of(mapping.frameworks, [](const auto& one) { return one.rules.empty(); })) {
    throw_cannot_run("{} has no rules", printable(file));
  }
  for (Framework& framework : mapping.frameworks) {
    if (framework.dialects.empty()) framework.dialects.emplace_back();
    check_names(mapping, framework);
  }
  return mapping;
}

const std::vector<Mapping>& built_in_families() {
  static const std::vector<Mapping> families = [] {
    std::vector<Mapping> parsed;
    for (const BuiltInFile& file : built_in_mappings()) {
      // The other files are tables, which are large and mostly not needed.
      if (file.text.find("\"model_types\"") == std::string_view::npos) continue;
      parsed.push_back(parse_mapping(std::string(file.name) + ".json", file.text));
    }
    return parsed;
  }();
  return families;
}

}  // namespace shardkit::models
