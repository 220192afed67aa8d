#include "formats/models/saved_names/converter.hpp"

#include <algorithm>
#include <map>
#include <tuple>
#include <unordered_map>
#include <utility>

#include "formats/models/saved_names/rules.hpp"
#include "lib/base/errors.hpp"
#include "lib/base/text.hpp"

namespace shardkit::models::saved_names {
namespace {

std::string with_replaced(std::string text, std::string_view mark, const std::string& value) {
  const size_t at = text.find(mark);
  return at == text.npos ? text : text.replace(at, mark.size(), value);
}

void apply_renames(std::span<Rule> renames, std::span<Conversion> conversions) {
  for (Rule& rule : renames) {
    std::vector<std::pair<std::string*, RuleMatch>> matches;
    bool applies = !rule.needs_first;
    for (Conversion& conversion : conversions) {
      for (std::string& name : conversion.names) {
        std::optional<RuleMatch> match = rule.match(name);
        if (!match) continue;
        applies |= match->pattern == 0;
        matches.emplace_back(&name, std::move(*match));
      }
    }
    if (!applies) continue;
    for (auto& [name, match] : matches) {
      const std::optional<int64_t> number = parse_integer(match.group);
      if (number && *number < INT32_MAX && (rule.add != 0 || rule.divide != 1)) {
        match.group = std::to_string((*number + rule.add) / rule.divide);
      }
      *name =
          match.before + with_replaced(rule.to[match.pattern], "\\1", match.group) + match.after;
    }
  }
}

/// The tensors that one use of a converter takes.
struct Group {
  /// For each pattern, the positions in the input by the number that its `*` stands for.
  std::vector<std::multimap<int64_t, size_t>> members;
  std::vector<size_t> sources;
};

/// Nothing if the group lacks a member, or the shapes do not allow the operations.
std::optional<Operands> run_operations(const Rule& rule, const Group& group,
                                       std::span<const NamedTensor> input) {
  Operands operands;
  for (const std::multimap<int64_t, size_t>& members : group.members) {
    std::vector<Assembly>& tensors = operands.emplace_back();
    for (const auto& [number, source] : members) {
      if (number != std::ssize(tensors) || volume(input[source].shape) == 0) return std::nullopt;
      tensors.push_back(Assembly::whole(source, input[source].shape));
    }
    if (tensors.empty()) return std::nullopt;
  }
  for (const Operation& operation : rule.operations) {
    if (!apply_operation(operation, rule.to.size(), operands)) return std::nullopt;
  }
  return operands;
}

enum class OnUnknown : std::uint8_t { refuse, leave };

/// Each of `singles` has one tensor, under the name that it has so far. A group that cannot be
/// converted is left out of the result.
std::vector<Conversion> apply_converters(std::span<Rule> converters,
                                         std::vector<Conversion> singles,
                                         std::span<const NamedTensor> input, OnUnknown on_unknown) {
  std::vector<Conversion> made;
  std::map<std::tuple<Rule*, std::string, std::string>, Group> groups;
  for (Conversion& single : singles) {
    bool is_taken = false;
    for (Rule& rule : converters) {
      const std::optional<RuleMatch> match = rule.match(single.names[0]);
      if (!match) continue;
      Group& group = groups[{&rule, match->before, match->after}];
      group.members.resize(rule.from.size());
      group.members[match->pattern].emplace(
          match->group.empty() ? 0 : parse_integer(match->group).value_or(-1), single.sources[0]);
      group.sources.push_back(single.sources[0]);
      is_taken = true;
      break;
    }
    if (!is_taken) made.push_back(std::move(single));
  }
  for (auto& [place, group] : groups) {
    const auto& [rule, before, after] = place;
    const auto unknown =
        std::ranges::find(rule->operations, Operation::Kind::unknown, &Operation::kind);
    if (unknown != rule->operations.end()) {
      if (on_unknown == OnUnknown::leave) continue;
      throw_cannot_run(
          "transformers loads {} through its operation {}, which shardkit does not have; give "
          "--model the config.json alone, to write the weights as the model has them in memory",
          quote(input[group.sources[0]].names[0]), unknown->name);
    }
    std::optional<Operands> results = run_operations(*rule, group, input);
    if (!results) continue;
    Conversion& conversion = made.emplace_back(Conversion{.sources = std::move(group.sources)});
    for (size_t target = 0; target < results->size(); ++target) {
      size_t number = 0;
      for (Assembly& tensor : (*results)[target]) {
        conversion.names.push_back(
            fmt::format("{}{}{}", before,
                        with_replaced(rule->to[target], "*", std::to_string(number++)), after));
        conversion.tensors.push_back(std::move(tensor));
      }
    }
  }
  return made;
}

/// A conversion for each tensor that is `wanted`, which has no Assembly until it is complete.
template <class Predicate>
std::vector<Conversion> start_conversions(std::span<const NamedTensor> input, Predicate wanted) {
  std::vector<Conversion> singles;
  for (size_t i = 0; i < input.size(); ++i) {
    if (wanted(i)) singles.push_back({.sources = {i}, .names = {input[i].names[0]}});
  }
  return singles;
}

bool changes_nothing(const Conversion& conversion, std::span<const NamedTensor> input) {
  const NamedTensor& source = input[conversion.sources[0]];
  if (conversion.sources.size() > 1 || conversion.names != std::vector{source.names[0]}) {
    return false;
  }
  return conversion.tensors.empty() ||
         (conversion.tensors[0].pieces[0].from == conversion.tensors[0].pieces[0].to);
}

/// Drops each conversion that would give a tensor the name of another, as in a file that has a
/// weight in both forms. Its sources then keep their names, which may in turn be taken.
void drop_clashes(std::vector<Conversion>& conversions, std::span<const NamedTensor> input) {
  for (size_t dropped = 1; dropped > 0 && !conversions.empty();) {
    std::unordered_map<std::string, int> uses;
    for (const NamedTensor& tensor : input) ++uses[tensor.names[0]];
    for (const Conversion& conversion : conversions) {
      for (const size_t source : conversion.sources) --uses[input[source].names[0]];
      for (const std::string& name : conversion.names) ++uses[name];
    }
    dropped = std::erase_if(conversions, [&](const Conversion& conversion) {
      return std::ranges::any_of(conversion.names,
                                 [&](const std::string& name) { return uses[name] > 1; });
    });
  }
}

std::vector<Conversion> finish(std::vector<Conversion> conversions,
                               std::span<const NamedTensor> input) {
  std::erase_if(conversions, [&](const Conversion& one) { return changes_nothing(one, input); });
  drop_clashes(conversions, input);
  for (Conversion& conversion : conversions) {
    const size_t source = conversion.sources[0];
    if (conversion.tensors.empty()) {
      conversion.tensors.push_back(Assembly::whole(source, input[source].shape));
    }
  }
  return conversions;
}

/// The tensors under their names after the renames of loading.
std::vector<Conversion> rename_for_load(ModelRules& rules, std::span<const NamedTensor> input) {
  std::vector<Conversion> singles =
      start_conversions(input, [&](size_t i) { return !rules.is_own_name(input[i].names[0]); });
  apply_renames(rules.on_load.renames, singles);
  return singles;
}

/// For each tensor, whether loading would rename it or hand it to a converter.
std::vector<bool> find_saved_forms(ModelRules& rules, std::span<const NamedTensor> input) {
  std::vector<bool> is_saved(input.size());
  for (const Conversion& single : rename_for_load(rules, input)) {
    is_saved[single.sources[0]] = !changes_nothing(single, input) ||
                                  std::ranges::any_of(rules.on_load.converters, [&](Rule& rule) {
                                    return rule.match(single.names[0]).has_value();
                                  });
  }
  return is_saved;
}

}  // namespace

std::vector<Conversion> convert_for_load(const Json& config, std::span<const NamedTensor> saved) {
  ModelRules rules = rules_of_model(config);
  std::vector<Conversion> conversions = apply_converters(
      rules.on_load.converters, rename_for_load(rules, saved), saved, OnUnknown::refuse);
  for (Conversion& conversion : conversions) {
    for (std::string& name : conversion.names) {
      if (rules.under_prefix.contains(std::string_view(name).substr(0, name.find('.')))) {
        name.insert(0, rules.prefix);
      }
      // A name that lacked only the prefix must not have met a rule.
      const std::string& original = saved[conversion.sources[0]].names[0];
      if (conversion.tensors.empty() && rules.is_own_name(rules.prefix + original)) {
        name = rules.under_prefix.empty() ? original : rules.prefix + original;
      }
    }
  }
  return finish(std::move(conversions), saved);
}

std::vector<Conversion> convert_for_save(const Json& config,
                                         std::span<const NamedTensor> in_memory) {
  ModelRules rules = rules_of_model(config);
  if (rules.on_save.renames.empty() && rules.on_save.converters.empty()) return {};
  const std::vector<bool> is_saved = find_saved_forms(rules, in_memory);
  // transformers also loads the form in memory, so a tensor that we cannot convert may keep it.
  std::vector<Conversion> conversions =
      apply_converters(rules.on_save.converters,
                       start_conversions(in_memory, [&](size_t i) { return !is_saved[i]; }),
                       in_memory, OnUnknown::leave);
  apply_renames(rules.on_save.renames, conversions);
  return finish(std::move(conversions), in_memory);
}

}  // namespace shardkit::models::saved_names
