#include "formats/torch_save/number_keys.hpp"

#include <algorithm>
#include <cstdlib>

#include "formats/pickle/access.hpp"
#include "formats/pickle/value_text.hpp"
#include "formats/torch_save/record_edits.hpp"
#include "lib/base/text.hpp"
#include "lib/format/frameworks.hpp"
#include "lib/numeric/dtype.hpp"

namespace shardkit::torch_save {
namespace {

using pickle::Kind;
using pickle::Value;

/// The integer that Python spells as `text`. None is spelled "007" or "+7".
std::optional<Value> integer_spelled(const std::string& text) {
  const std::optional<int64_t> number = parse_integer(text);
  if (!number || std::to_string(*number) != text) return std::nullopt;
  return pickle::integer(*number);
}

/// As above, or the float, since milestones are often a share of the epochs.
std::optional<Value> number_spelled(const std::string& text) {
  if (const std::optional<Value> integer = integer_spelled(text)) return integer;
  const Value real(std::strtod(text.c_str(), nullptr));
  return pickle::to_repr(real, limits::kKeyBytes) == text ? std::optional(real) : std::nullopt;
}

/// Whether `text` is how Python prints a dict key that is no string.
bool may_not_be_text(const std::string& text) {
  if (text.empty()) return false;
  if (text == "None" || text == "True" || text == "False") return true;
  if (text.front() == '(') return text.back() == ')' && text.find(',') != std::string::npos;
  return (is_digit(text[0]) || text[0] == '-') && number_spelled(text).has_value();
}

bool names_a_counter(const PathStep& step) {
  return std::ranges::count(frameworks().words(WordList::number_counter), step.text()) > 0;
}

/// A module that is a ParameterList has the keys "0", "1" and so on in its state dict.
bool is_numbered_weight(const Entry& entry, const NestingPath& path, size_t depth) {
  if (depth + 1 < path.size() || entry.role != EntryRole::weight || !is_floating(entry.dtype)) {
    return false;
  }
  // A list of such lists has keys like "0.1", and tensors are hardly ever kept by a float.
  return depth == 0 || path[depth].text().find('.') != std::string::npos ||
         frameworks().has_word(WordList::weights, Name(path[depth - 1].text()));
}

class NumberKeyRestorer {
 public:
  NumberKeyRestorer(Nest& nest, pickle::Document& document) : nest_(nest), document_(document) {}

  /// Returns whether the type of each dict key on the entry's path is known.
  bool restore_path(const Entry& entry) {
    const NestingPath path = entry.unpack_path();
    bool is_known = true;
    for (size_t depth = 0; depth < path.size(); ++depth) {
      if (path[depth].kind() != PathStep::Kind::name) continue;
      if (!may_not_be_text(path[depth].text())) continue;
      const std::span<const PathStep> dict = std::span(path).first(depth);
      const auto [settled, is_new] = settled_.try_emplace(NestingPath(dict.begin(), dict.end()));
      if (is_new) settled->second = depth > 0 && (restore_state(dict) || restore_counter(dict));
      if (!settled->second && !is_numbered_weight(entry, path, depth)) {
        is_known = false;
      }
    }
    return is_known;
  }

 private:
  /// An optimizer's `state` has the keys that the `params` of its groups list.
  bool restore_state(std::span<const PathStep> path) {
    const Value* optimizer = nest_.find(path.first(path.size() - 1));
    if (path.back().text() != "state" || optimizer == nullptr) return false;
    const Value* groups = pickle::find_item(*optimizer, "param_groups");
    if (groups == nullptr) return false;
    bool lists_any = false;
    bool lists_integers = false;
    for (const Value& list : parameter_lists(*groups)) {
      for (const Value& item : list.items()) {
        lists_any = lists_any || item.is(Kind::text) || item.is(Kind::integer);
        lists_integers = lists_integers || item.is(Kind::integer);
      }
    }
    if (lists_integers) respell(*nest_.find(path), integer_spelled);
    return lists_any;
  }

  bool restore_counter(std::span<const PathStep> path) {
    Value* dict = names_a_counter(path.back()) ? nest_.find(path) : nullptr;
    if (dict == nullptr) return false;
    for (size_t i = 0; i < dict->items().size(); i += 2) {
      const Value key = dict->items()[i];
      const bool is_number = key.is(Kind::text) && number_spelled(std::string(key.text()));
      if (!is_number || !dict->items()[i + 1].is(Kind::integer)) return false;
    }
    respell(*dict, number_spelled);
    const Value type =
        document_.make(Kind::global, {document_.text("collections"), document_.text("Counter")});
    *dict = document_.make(Kind::call, {type, document_.make(Kind::tuple, {*dict})});
    return true;
  }

  static void respell(Value dict, std::optional<Value> (*parse)(const std::string&)) {
    for (size_t i = 0; i < dict.items().size(); i += 2) {
      Value& key = dict.items()[i];
      if (key.is(Kind::text)) key = parse(std::string(key.text())).value_or(key);
    }
  }

  Nest& nest_;
  pickle::Document& document_;
  std::map<NestingPath, bool> settled_;  ///< Whether the keys of each dict are known.
};

}  // namespace

void restore_number_keys(const WriteJob& job, Nest& nest, pickle::Document& document) {
  const StateDict& source = job.state_dict();
  if (std::ranges::none_of(source.origins(), &Origin::has_only_text_keys)) return;
  NumberKeyRestorer restorer(nest, document);
  job.warnings.warn_of_keys(
      Code::text_keys,
      "DCP spells all dict keys as text, and nothing shows whether those in these were numbers, "
      "tuples or the like; a job that looks for 0 will not find \"0\"",
      keys_where(source, [&](const Entry& entry) {
        return source.origin_of(entry).has_only_text_keys && !restorer.restore_path(entry);
      }));
}

}  // namespace shardkit::torch_save
