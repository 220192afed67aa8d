#include "formats/models/scope.hpp"

#include <cmath>
#include <utility>

#include "formats/models/architecture.hpp"
#include "lib/base/errors.hpp"
#include "lib/base/text.hpp"

namespace shardkit::models {
namespace {

/// A float may have gone through float32 on one side.
bool nearly_equal(const Json& a, const Json& b) {
  constexpr double kTolerance = 1e-6;
  if (!a.is_number_float() && !b.is_number_float()) return a == b;
  return a.is_number() && b.is_number() &&
         std::abs(a.get<double>() - b.get<double>()) <= kTolerance * std::abs(b.get<double>());
}

}  // namespace

Scope::Scope(const Mapping& mapping, const Framework& framework, const Dialect& dialect,
             const ModelSettings& settings)
    : mapping_(mapping),
      framework_(framework),
      dialect_(dialect),
      settings_(settings),
      config_(mapping.takes_defaults ? with_defaults(settings.config) : settings.config) {}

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
  if (name.starts_with("config.")) return member_at(config_, name);
  if (name.starts_with("args.")) return member_at(settings_.args, name);
  if (name == "dialect") return dialect_.name;
  if (const auto index = indexes.find(name); index != indexes.end()) return index->second;
  const std::string first = name.substr(0, name.find('.'));
  const auto condition =
      mapping_.conditions.find(mapping_.conditions.contains(name) ? name : first);
  if (condition != mapping_.conditions.end()) {
    Json value = evaluate(condition->second.where, condition->second.expression, indexes);
    return condition->first == name ? value : member_at(value, name);
  }
  if (mapping_.sizes.contains(name) || framework_.sizes.contains(name)) return size_of(name);
  return for_each_index(first, mapping_.conditions.at(name.substr(first.size() + 1)));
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

bool Scope::applies(const Check& check) {
  return !check.condition || holds(check.where, *check.condition);
}

std::optional<std::string> Scope::run_check(const Check& check) {
  if (!applies(check)) return std::nullopt;
  const std::string reason = check.reason.empty() ? "" : ": " + printable(check.reason);
  if (check.refusal) {
    if (!holds(check.where, *check.refusal)) return std::nullopt;
    return quote(check.refusal->text()) + reason;
  }
  Json first = value_of(check.where, check.equal[0]);
  const std::optional<std::string> setting = check.compared_setting();
  if (first.is_null() && setting && settings_.args.contains(*setting)) first = check.none_is;
  if (first.is_null()) return std::nullopt;
  const Json second = value_of(check.where, check.equal[1]);
  if (second.is_null() || nearly_equal(first, second)) return std::nullopt;
  return fmt::format("{} is {}, while {} is {}{}", printable(check.equal[0].text()),
                     show_value(first), printable(check.equal[1].text()), show_value(second),
                     reason);
}

std::vector<std::string> Scope::run_checks() {
  std::vector<std::string> losses;
  for (const Check& check : framework_.checks) {
    std::optional<std::string> failed = run_check(check);
    if (!failed) continue;
    if (check.is_loss) {
      losses.push_back(std::move(*failed));
    } else if (!check.refusal) {
      throw_cannot_run("the config disagrees with the checkpoint, in which {}", *failed);
    } else if (check.refusal->names().empty()) {
      throw_cannot_run("{}", printable(check.reason));
    } else {
      throw_cannot_run("a model with {} cannot be mapped{}", quote(check.refusal->text()),
                       check.reason.empty() ? "" : ": " + printable(check.reason));
    }
  }
  return losses;
}

}  // namespace shardkit::models
