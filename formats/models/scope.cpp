#include "formats/models/scope.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "formats/models/architecture.hpp"
#include "lib/base/errors.hpp"
#include "lib/base/text.hpp"
#include "lib/format/secrets.hpp"
#include "lib/read/previews.hpp"

namespace shardkit::models {
namespace {

/// A float may have gone through float32 on one side.
bool nearly_equal(const Json& a, const Json& b) {
  constexpr double kTolerance = 1e-6;
  if (!a.is_number_float() && !b.is_number_float()) return a == b;
  return a.is_number() && b.is_number() &&
         std::abs(a.get<double>() - b.get<double>()) <= kTolerance * std::abs(b.get<double>());
}

std::string show_input(const std::string& name, const Json& value) {
  return value.is_string() && names_a_secret(name) ? std::string(kSecretMask) : show_value(value);
}

}  // namespace

Scope::Scope(const Mapping& mapping, const Framework& framework, const Dialect& dialect,
             const ModelSettings& settings)
    : mapping_(mapping),
      framework_(framework),
      dialect_(dialect),
      settings_(settings),
      config_with_defaults_(with_defaults(settings.config)) {}

const Formula& Scope::formula_of(const std::string& name) const {
  const auto own = framework_.sizes.find(name);
  return own != framework_.sizes.end() ? own->second : mapping_.sizes.at(name);
}

int64_t Scope::size_of(const std::string& axis) {
  if (const auto known = sizes_.find(axis); known != sizes_.end()) return known->second;
  const Formula& formula = formula_of(axis);
  const Json value = evaluate(formula.where, formula.expression, {});
  if (!value.is_number_integer() || value.get<int64_t>() < 0) {
    throw_cannot_run("{}: {} is {}, which is no size", formula.where,
                     quote(formula.expression.text()), show_value(value));
  }
  const auto size = value.get<int64_t>();
  sizes_[axis] = size;
  return size;
}

Json Scope::noted(const std::string& name, Json value) {
  if (inputs_ && !value.is_null() && std::ranges::count(*inputs_, name, &Input::name) == 0) {
    inputs_->push_back({name, value});
  }
  return value;
}

Json Scope::look_up(const std::string& name, bool takes_defaults, const Indexes& indexes) {
  if (name.starts_with("config.")) {
    return noted(name, member_at(takes_defaults ? config_with_defaults_ : settings_.config, name));
  }
  if (name.starts_with("args.")) return noted(name, member_at(settings_.args, name));
  if (name == "dialect") return noted(name, dialect_.name);
  if (const auto index = indexes.find(name); index != indexes.end()) return index->second;
  const Formulas& conditions = mapping_.conditions;
  if (const auto condition = conditions.find(name); condition != conditions.end()) {
    return evaluate(condition->second.where, condition->second.expression, indexes);
  }
  if (mapping_.sizes.contains(name) || framework_.sizes.contains(name)) {
    return noted(name, size_of(name));
  }
  const std::string first = name.substr(0, name.find('.'));
  if (conditions.contains(first)) return look_up_member(name, conditions.at(first), indexes);
  return for_each_index(first, conditions.at(name.substr(first.size() + 1)));
}

Json Scope::look_up_member(const std::string& name, const Formula& condition,
                           const Indexes& indexes) {
  const Json whole = evaluate(condition.where, condition.expression, indexes);
  Json member = member_at(whole, name);
  if (!inputs_ || inputs_->empty() || inputs_->back().value != whole) return member;
  // The condition stands for an object of the config, so the member is named by its path there.
  const std::string path = inputs_->back().name + name.substr(name.find('.'));
  inputs_->pop_back();
  return noted(path, std::move(member));
}

Json Scope::for_each_index(const std::string& axis, const Formula& condition) {
  constexpr int64_t kLongest = 4096;
  const int64_t size = size_of(axis);
  if (size > kLongest) throw_damage("{} has more than {} indexes", quote(axis), kLongest);
  if (std::exchange(is_in_list_, true)) throw_damage("one list of conditions depends on another");
  const int64_t steps_before = steps_;
  Json flags = Json::array();
  for (int64_t i = 0; i < size; ++i) {
    flags.push_back(holds(condition.where, condition.expression, {{axis, i}}) ? 1 : 0);
    steps_ = steps_before;
  }
  is_in_list_ = false;
  return flags;
}

Json Scope::evaluate(const std::string& where, const Expression& expression,
                     const Indexes& indexes) {
  constexpr int kDeepest = 16;
  constexpr int64_t kMostSteps = 1000;
  steps_ = depth_ == 0 ? 0 : steps_ + 1;
  if (depth_ == kDeepest || steps_ > kMostSteps) {
    throw_cannot_run("{}: it depends on itself, or on too many others", where);
  }
  ++depth_;
  try {
    Json value = expression.evaluate([&](const std::string& name) {
      return look_up(name, expression.takes_defaults(), indexes);
    });
    --depth_;
    return value;
  } catch (const Fault& fault) {
    throw_cannot_run("{}: in {}, {}", where, quote(expression.text()), fault.what());
  }
}

bool Scope::holds(const std::string& where, const Expression& condition, const Indexes& indexes) {
  return is_true(evaluate(where, condition, indexes));
}

bool Scope::applies(const Check& check) {
  return !check.condition || holds(check.where, *check.condition);
}

/// "NAME is VALUE" for each input that has a value, once.
std::vector<std::string> Scope::describe_inputs(const std::string& where,
                                                const Expression& formula) {
  inputs_.emplace();
  evaluate(where, formula, {});
  std::vector<std::string> facts;
  for (const Input& input : std::exchange(inputs_, {}).value_or(std::vector<Input>())) {
    facts.push_back(printable(input.name) + " is " + show_input(input.name, input.value));
  }
  return facts;
}

/// One side of a comparison, by what it is made of.
std::string Scope::describe(const std::string& where, const Expression& formula,
                            const Json& value) {
  const std::vector<std::string> facts = describe_inputs(where, formula);
  const std::string shown = show_input(formula.text(), value);
  const bool is_name = formula.names() == std::vector{formula.text()};
  if (facts.empty()) {
    return is_name ? printable(formula.text()) + " is " + shown : "the rules expect " + shown;
  }
  if (facts.back().ends_with(" is " + shown)) return facts.back();
  return join(facts, " and ") + ", which means " + shown;
}

std::optional<FailedCheck> Scope::run_check(const Check& check) {
  if (!applies(check)) return std::nullopt;
  const std::string reason = check.reason.empty() ? "" : ": " + printable(check.reason);
  if (check.refusal) {
    if (!holds(check.where, *check.refusal)) return std::nullopt;
    std::vector<std::string> facts = describe_inputs(check.where, *check.refusal);
    if (facts.empty() || reason.empty()) facts.push_back(quote(check.refusal->text()) + " holds");
    return FailedCheck{check.outcome, join(facts, " and ") + reason};
  }
  Json first = value_of(check.where, check.equal[0]);
  const std::optional<std::string> setting = check.compared_setting();
  if (first.is_null() && setting && settings_.args.contains(*setting)) first = check.none_is;
  if (first.is_null()) return std::nullopt;
  const Json second = value_of(check.where, check.equal[1]);
  if (second.is_null() || nearly_equal(first, second)) return std::nullopt;
  std::string facts = describe(check.where, check.equal[0], first);
  facts += ", while " + describe(check.where, check.equal[1], second);
  return FailedCheck{check.outcome, facts + reason};
}

std::vector<FailedCheck> Scope::run_checks() {
  std::vector<FailedCheck> others;
  for (const Check& check : framework_.checks) {
    std::optional<FailedCheck> failed = run_check(check);
    if (!failed) continue;
    if (check.outcome != Check::Outcome::refusal) {
      others.push_back(std::move(*failed));
    } else if (!check.refusal) {
      throw_cannot_run("the config disagrees with the checkpoint, in which {}{}", failed->facts,
                       settings_.are_args_partial ? "; the file of settings may be cut short" : "");
    } else if (check.refusal->names().empty()) {
      throw_cannot_run("{}", printable(check.reason));
    } else {
      throw_cannot_run("the model cannot be mapped, as {}", failed->facts);
    }
  }
  return others;
}

}  // namespace shardkit::models
