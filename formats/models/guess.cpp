#include "formats/models/guess.hpp"

#include <algorithm>
#include <set>
#include <utility>

#include "formats/models/weights.hpp"
#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"

namespace shardkit::models {
namespace {

/// Keys with each number, or each axis, as "#".
using KeyForms = std::set<std::string>;

std::string form_of(std::vector<std::string> steps) {
  for (std::string& step : steps) {
    const bool is_number = !step.empty() && std::ranges::all_of(step, is_digit);
    if (is_number || step.starts_with('{')) step = "#";
  }
  return join(steps, ".");
}

struct Signature {
  std::string title;
  KeyForms forms;
};

/// What a condition says of the model is not known here, so it is tried both ways.
bool may_apply(const Rule& rule, const Dialect& dialect) {
  if (!rule.condition) return true;
  const auto holds_if = [&](bool unknown_value) {
    return is_true(rule.condition->evaluate([&](const std::string& name) {
      return name == "dialect" ? Json(dialect.name) : Json(unknown_value);
    }));
  };
  return holds_if(/*unknown_value=*/true) || holds_if(/*unknown_value=*/false);
}

Signature signature_of(const Mapping& family, const Framework& framework, const Dialect& dialect) {
  Signature signature{
      .title = fmt::format("{}, as {}:{} saves it", family.family, framework.name, dialect.name)};
  for (const Rule& rule : framework.rules) {
    if (!may_apply(rule, dialect)) continue;
    for (const TensorPattern& tensor : rule.stored) {
      signature.forms.insert(form_of(unstack(tensor.key, dialect).first.steps));
    }
    for (const KeyPattern& key : rule.also) {
      signature.forms.insert(form_of(unstack(key, dialect).first.steps));
    }
  }
  return signature;
}

/// The plainest come first, since a family with more rules also fits the keys of one with fewer.
const std::vector<Signature>& signatures() {
  static const std::vector<Signature> all = [] {
    std::vector<Signature> made;
    for (const Mapping& family : built_in_families()) {
      for (const Framework& framework : family.frameworks) {
        const bool is_refused = std::ranges::any_of(framework.checks, [](const Check& check) {
          return check.refusal && !check.condition && check.refusal->names().empty();
        });
        if (framework.keeps_the_rest || is_refused) continue;
        for (const Dialect& dialect : framework.dialects) {
          made.push_back(signature_of(family, framework, dialect));
        }
      }
    }
    std::ranges::stable_sort(made, {}, [](const Signature& one) { return one.forms.size(); });
    return made;
  }();
  return all;
}

/// Fewer forms than this, such as an embedding and a head alone, tell nothing.
constexpr size_t kLeastForms = 6;

KeyForms forms_in(const StateDict& state_dict) {
  KeyForms forms;
  for (const Weight& weight : possible_weights(state_dict)) {
    if (!weight.entry->shape.empty()) forms.insert(form_of(split(weight.name, '.')));
  }
  return forms;
}

}  // namespace

std::optional<std::string> guess_family(const StateDict& state_dict) {
  // Most checkpoints are told apart here, with no look at the mappings or at all of their keys.
  const bool may_fit = std::ranges::any_of(state_dict.entries(), [](const Entry& entry) {
    return entry.key.starts_with("layers.") || entry.key.starts_with("decoder.layers.");
  });
  if (!may_fit) return std::nullopt;
  const KeyForms forms = forms_in(state_dict);
  if (forms.size() < kLeastForms) return std::nullopt;
  for (const Signature& signature : signatures()) {
    if (std::ranges::includes(signature.forms, forms)) return signature.title;
  }
  return std::nullopt;
}

bool has_framework_names(const StateDict& state_dict) {
  const KeyForms forms = forms_in(state_dict);
  return std::ranges::any_of(signatures(), [&](const Signature& signature) {
    const auto is_known = [&](const std::string& form) { return signature.forms.contains(form); };
    return std::cmp_greater_equal(std::ranges::count_if(forms, is_known), kLeastForms);
  });
}

}  // namespace shardkit::models
