#include "formats/models/scope.hpp"

#include <cmath>

#include "lib/base/errors.hpp"
#include "lib/base/text.hpp"

namespace shardkit::models {
namespace {

/// `path` is "config.a.b" or the like, whose first step `root` stands for. What is absent is None.
Json member_at(const Json& root, const std::string& path) {
  const Json* value = &root;
  const std::vector<std::string> steps = split(path, '.');
  for (size_t i = 1; i < steps.size(); ++i) {
    if (!value->is_object() || !value->contains(steps[i])) return {};
    value = &(*value)[steps[i]];
  }
  return *value;
}

/// A float may have gone through float32 on one side.
bool nearly_equal(const Json& a, const Json& b) {
  constexpr double kTolerance = 1e-6;
  if (!a.is_number_float() && !b.is_number_float()) return a == b;
  return a.is_number() && b.is_number() &&
         std::abs(a.get<double>() - b.get<double>()) <= kTolerance * std::abs(b.get<double>());
}

}  // namespace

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

Json Scope::look_up(const std::string& name, const Indexes& indexes) {
  if (name.starts_with("config.")) return member_at(settings_.config, name);
  if (name.starts_with("args.")) return member_at(settings_.args, name);
  if (name == "dialect") return dialect_.name;
  if (const auto index = indexes.find(name); index != indexes.end()) return index->second;
  const auto condition = mapping_.conditions.find(name);
  if (condition == mapping_.conditions.end()) return size_of(name);
  return evaluate(condition->second.where, condition->second.expression, indexes);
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
    Json value =
        expression.evaluate([&](const std::string& name) { return look_up(name, indexes); });
    --depth_;
    return value;
  } catch (const Fault& fault) {
    throw_cannot_run("{}: in {}, {}", where, quote(expression.text()), fault.what());
  }
}

bool Scope::holds(const std::string& where, const Expression& condition, const Indexes& indexes) {
  return is_true(evaluate(where, condition, indexes));
}

void Scope::run_checks() {
  for (const Check& check : framework_.checks) {
    if (check.condition && !holds(check.where, *check.condition)) continue;
    const std::string reason = check.reason.empty() ? "" : ": " + printable(check.reason);
    if (check.refusal) {
      if (!holds(check.where, *check.refusal)) continue;
      if (check.refusal->names().empty()) throw_cannot_run("{}", printable(check.reason));
      throw_cannot_run("a model with {} cannot be mapped{}", quote(check.refusal->text()), reason);
    }
    const Json first = evaluate(check.where, check.equal[0], {});
    if (first.is_null()) continue;
    const Json second = evaluate(check.where, check.equal[1], {});
    if (second.is_null() || nearly_equal(first, second)) continue;
    throw_cannot_run(
        "the config disagrees with the checkpoint, in which {} is {}, while {} is {}{}",
        printable(check.equal[0].text()), show_value(first), printable(check.equal[1].text()),
        show_value(second), reason);
  }
}

}  // namespace shardkit::models
