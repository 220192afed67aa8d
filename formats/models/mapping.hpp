/// A model family: how each framework's tensors relate to those of transformers.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "formats/models/expression.hpp"
#include "formats/models/notation.hpp"
#include "shardkit/types.hpp"

namespace shardkit::models {

struct Rule {
  std::string where;  ///< Its file and its number, for messages.
  /// One of these two has a single tensor. `hf` is empty if that tensor has no counterpart.
  std::vector<TensorPattern> stored;
  std::vector<TensorPattern> hf;
  /// Further names of the single stored tensor.
  std::vector<KeyPattern> also;
  std::optional<Expression> condition;
  /// For a tensor with no counterpart that the framework needs: the dtype of the zeros that it
  /// gets.
  std::optional<DType> zeros;
};

/// It refuses a model if `refusal` holds, or else if the two of `equal` are known and differ.
struct Check {
  std::string where;
  std::optional<Expression> condition;
  std::optional<Expression> refusal;
  std::vector<Expression> equal;
  std::string reason;
};

struct Dialect {
  std::string name;
  /// These axes leave the stored keys, and become first dims.
  std::vector<std::string> stacked;
};

struct Formula {
  std::string where;
  Expression expression;
};
using Formulas = std::map<std::string, Formula, std::less<>>;

struct Framework {
  std::string name;
  std::vector<Dialect> dialects;  ///< In the order of preference.
  Formulas sizes;
  std::vector<Check> checks;
  std::vector<Rule> rules;
  /// The tensors that no rule names are stored under their own names and shapes.
  bool keeps_the_rest = false;
};

struct Mapping {
  std::string file;
  std::string family;
  std::vector<std::string> model_types;
  Formulas sizes;
  /// Named conditions, in which an axis of a rule's keys stands for its index.
  Formulas conditions;
  std::vector<Framework> frameworks;

  /// Null if it has none of that name.
  [[nodiscard]] const Framework* framework(std::string_view name) const;
};

/// `file` is for messages. It may include built-in files. Throws Error with the file, the rule and
/// the cause.
[[nodiscard]] Mapping parse_mapping(const std::string& file, std::string_view text);

/// The built-in mappings that are whole families, and not parts for others to include.
[[nodiscard]] const std::vector<Mapping>& built_in_families();

}  // namespace shardkit::models
