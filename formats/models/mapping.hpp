/// A parsed mapping file, which describes one model family: how each framework's tensors relate to
/// those of transformers. docs/models.md gives the syntax.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "formats/models/expression.hpp"
#include "formats/models/notation.hpp"
#include "shardkit/types.hpp"

namespace shardkit::models {

/// Relates stored tensors to tensors of transformers that hold the same elements.
struct Rule {
  std::string where;  ///< The rule's file and number, for messages.
  /// One of `stored` and `hf` has a single tensor. `hf` is empty if the stored tensor has no
  /// counterpart.
  std::vector<TensorPattern> stored;
  std::vector<TensorPattern> hf;
  /// Further names of the single stored tensor.
  std::vector<KeyPattern> also;
  std::optional<Expression> condition;
  /// Set if the framework needs the stored tensor though it has no counterpart. It is then written
  /// as zeros of this dtype.
  std::optional<DType> zeros;
  /// The axis in the stored tensors' dims that tensor parallelism cuts; empty if it cuts none.
  std::string cut;
  /// True if some implementations of the layer are not cut, which the shape then tells.
  bool may_be_whole = false;
};

/// A check fails if `refusal` holds, or if the two formulas of `equal` both have values and these
/// differ. It applies only where `condition` holds.
struct Check {
  enum class Outcome : std::uint8_t { refusal, loss, warning };

  std::string where;
  std::optional<Expression> condition;
  std::optional<Expression> refusal;
  std::vector<Expression> equal;
  std::string reason;
  Outcome outcome = Outcome::refusal;
  /// What the compared setting stands for if the job saved it as None.
  Json none_is;

  /// NAME, if the first formula of `equal` is just args.NAME.
  [[nodiscard]] std::optional<std::string> compared_setting() const;
};

/// One of the forms in which a framework stores a model, which depends on its version or settings.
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

/// What a mapping says about one training framework.
struct Framework {
  std::string name;
  std::vector<Dialect> dialects;  ///< In the order of preference.
  Formulas sizes;
  std::vector<Check> checks;
  std::vector<Rule> rules;
  /// The tensors that no rule names are stored under their own names and shapes.
  bool keeps_the_rest = false;
  /// The formulas name each of Megatron's model settings that the family can express. Only the
  /// outermost file can vouch for that.
  bool accounts_for_settings = false;
  /// That file or one that it includes does so, and hence the job's settings are Megatron's.
  bool judges_settings = false;
  /// The settings that a new job needs beyond those that the checks compare.
  Formulas args;
};

struct Mapping {
  std::string file;
  std::string family;
  std::vector<std::string> model_types;
  Formulas sizes;
  /// Named conditions, in which an axis of a rule's keys stands for its index.
  Formulas conditions;
  std::vector<Framework> frameworks;

  /// Null if the mapping has no framework of that name.
  [[nodiscard]] const Framework* framework(std::string_view name) const;
};

/// Parses `text`, which may include built-in files. `file` names it in messages. Throws Error with
/// the file, the rule and the cause.
[[nodiscard]] Mapping parse_mapping(const std::string& file, std::string_view text);

/// The built-in mappings that are whole families, without those that exist only to be included.
[[nodiscard]] const std::vector<Mapping>& built_in_families();

}  // namespace shardkit::models
