/// The rules that transformers has for one config, from formats/transformers/conversions.json.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "formats/models/saved_names/operations.hpp"
#include "formats/models/saved_names/regex.hpp"
#include "lib/base/json.hpp"

namespace shardkit::models::saved_names {

/// A name, as a rule has cut it.
struct RuleMatch {
  size_t pattern = 0;  ///< A position in Rule::from.
  std::string before;
  std::string group;  ///< What the pattern captured, or what its `*` stands for.
  std::string after;
};

struct Rule {
  std::vector<Regex> from;
  /// A rename has a target for each pattern. A converter makes all its targets of all its patterns.
  std::vector<std::string> to;
  /// The rule of an inner model applies to what follows the first of these that a name starts with.
  std::vector<std::string> scopes;
  /// A rename whose other patterns apply only if some name matches its first.
  bool needs_first = false;
  /// A rename may compute with the number that it captures.
  int64_t add = 0;
  int64_t divide = 1;
  std::vector<Operation> operations;

  [[nodiscard]] std::optional<RuleMatch> match(std::string_view name);
};

/// The rules of one direction. Every rename that matches applies, and at most one converter.
struct RuleList {
  std::vector<Rule> renames;
  std::vector<Rule> converters;
};

struct ModelRules {
  RuleList on_load;
  RuleList on_save;
  /// Patterns of names that the model has in memory, though a rule of `on_load` matches them.
  std::set<std::string> own_names;
  /// Loading puts `prefix` before the names of a model without a head, which start with one of
  /// `under_prefix`.
  std::string prefix;
  std::set<std::string, std::less<>> under_prefix;

  [[nodiscard]] bool is_own_name(std::string_view name) const;
};

/// A model that transformers does not implement has only the renames of old files, on load.
[[nodiscard]] ModelRules rules_of_model(const Json& config);

}  // namespace shardkit::models::saved_names
