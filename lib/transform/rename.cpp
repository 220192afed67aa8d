#include "lib/transform/rename.hpp"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <limits>
#include <new>
#include <set>
#include <utility>

#include "lib/base/keys.hpp"
#include "lib/base/limits.hpp"
#include "lib/base/text.hpp"
#include "lib/format/entry_roles.hpp"
#include "lib/format/training_state.hpp"
#include "lib/state_dict/builder.hpp"

namespace shardkit {
namespace {

/// A step is one item of the regex that the matcher tries. A rule starts with about a second's
/// worth, and earns more with each name, so that no number of ordinary keys uses them up.
constexpr int64_t kStepsOfRule = 50'000'000;
constexpr int64_t kStepsOfName = 1'000'000;
constexpr uint32_t kBacktrackingKibibytes = 64 * 1024;

template <class Object>
using Pcre2Pointer = std::unique_ptr<Object, void (*)(Object*)>;

template <class Object>
Pcre2Pointer<Object> own_pcre2(Object* object, void (*release)(Object*)) {
  if (object == nullptr) throw std::bad_alloc();
  return {object, release};
}

PCRE2_SPTR pcre2_text(std::string_view text) { return reinterpret_cast<PCRE2_SPTR>(text.data()); }

std::string pcre2_message(int error) {
  std::array<PCRE2_UCHAR, 256> message{};
  pcre2_get_error_message(error, message.data(), message.size());
  return reinterpret_cast<const char*>(message.data());
}

/// The compiled regex calls back before each of its items, so that its steps can be counted.
Pcre2Pointer<pcre2_code> compile_regex(std::string_view regex, const std::string& rule) {
  int error = 0;
  PCRE2_SIZE error_offset = 0;
  pcre2_code* code = pcre2_compile(pcre2_text(regex), regex.size(), PCRE2_AUTO_CALLOUT, &error,
                                   &error_offset, nullptr);
  if (code == nullptr) {
    throw_cannot_run("--rename {} has a bad regular expression: {}", quote(rule),
                     pcre2_message(error));
  }
  return {code, pcre2_code_free};
}

/// Removes the reference to a group that `text` starts with, and returns the group's number or
/// name. Returns an empty string if `text` starts with no such reference.
std::string take_group(std::string_view& text) {
  const auto take = [&](size_t begin, size_t end, size_t closing_bytes) {
    if (end > text.size()) return std::string();
    std::string group(text.substr(begin, end - begin));
    text.remove_prefix(end + closing_bytes);
    return group;
  };
  if (text.starts_with("${")) return take(2, text.find('}'), 1);
  if (text.starts_with("\\g<")) return take(3, text.find('>'), 1);
  const bool is_number = text.size() > 1 && is_digit(text[1]);
  // As in sed, a backslash takes only one digit.
  if (text[0] == '\\') return is_number ? take(1, 2, 0) : "";
  const auto* const end = std::find_if_not(text.begin() + 1, text.end(), [&](char letter) {
    return is_digit(letter) || (!is_number && (is_letter(letter) || letter == '_'));
  });
  return take(1, end - text.begin(), 0);
}

bool has_group(const pcre2_code& code, const std::string& group) {
  if (!std::all_of(group.begin(), group.end(), is_digit)) {
    return pcre2_substring_number_from_name(&code, pcre2_text(group)) != PCRE2_ERROR_NOSUBSTRING;
  }
  uint32_t group_count = 0;
  pcre2_pattern_info(&code, PCRE2_INFO_CAPTURECOUNT, &group_count);
  const std::optional<int64_t> number = parse_integer(group);
  return number && *number <= group_count;
}

/// Spells each group in `text` as `${1}`, which every version of PCRE2 reads. The groups are
/// checked here, because PCRE2 looks at a replacement only once a key has matched.
std::string checked_replacement(std::string_view text, const pcre2_code& code,
                                const std::string& rule) {
  std::string replacement;
  while (!text.empty()) {
    if (text.starts_with("$$") || text.starts_with("\\\\")) {
      replacement += text[0] == '$' ? "$$" : "\\";
      text.remove_prefix(2);
    } else if (text[0] == '$' || text[0] == '\\') {
      const char sign = text[0];
      const std::string group = take_group(text);
      if (group.empty()) {
        throw_cannot_run(
            "--rename {0} has a {1} that names no group; write {1}1 for a group, and "
            "{1}{1} for the character itself",
            quote(rule), sign);
      }
      if (!has_group(code, group)) {
        throw_cannot_run("--rename {} uses the group {}, which its regular expression lacks",
                         quote(rule), quote(group));
      }
      replacement += "${" + group + "}";
    } else {
      replacement += text[0];
      text.remove_prefix(1);
    }
  }
  return replacement;
}

/// The path step that `text` makes in the place of `old`. An integer key that gets another number
/// is still an integer.
PathStep step_in_place_of(const PathStep& old, std::string text) {
  if (text == old.text()) return old;
  const std::optional<int64_t> number = parse_integer(text);
  const bool stays_integer =
      old.kind() == PathStep::Kind::integer_key && number && std::to_string(*number) == text;
  return stays_integer ? PathStep::integer_key(*number) : PathStep(std::move(text));
}

/// A path that joins to `key` and keeps as many of the old steps as it can.
NestingPath fit_path(const NestingPath& old_path, const std::string& key, RenameRule& rule) {
  if (old_path.empty()) return {};
  NestingPath stepwise;
  for (const PathStep& step : old_path) {
    stepwise.push_back(step.enters_list() ? step : step_in_place_of(step, rule.apply(step.text())));
  }
  return join_path(stepwise) == key ? stepwise : keep_ends_of_path(old_path, key);
}

/// As fit_path(), but it tells a dict from a name in it that starts alike. `^model\.=` takes the
/// dict `model` from around `model.norm.weight`, and not that name's start, which a stand-in for
/// the name shows.
NestingPath renamed_path(NestingPath old_path, const std::string& key, RenameRule& rule) {
  NestingPath path = fit_path(old_path, key, rule);
  if (old_path.size() < 2 || path.back() == old_path.back() ||
      !key.ends_with(old_path.back().text())) {
    return path;
  }
  const PathStep stand_in(kNoOnesName);
  const PathStep name = std::exchange(old_path.back(), stand_in);
  const std::string other_key = rule.apply(join_path(old_path));
  if (other_key != key.substr(0, key.size() - name.text().size()) + kNoOnesName) return path;
  NestingPath other_path = fit_path(old_path, other_key, rule);
  if (other_path.back() != stand_in) return path;
  other_path.back() = name;
  return other_path;
}

/// The paths of the dicts whose keys are the names of parameters, such as a module's state dict.
/// The root is not among them, since fit_path() leaves a flat one flat.
std::set<NestingPath> find_dicts_of_parameters(std::span<const Entry> entries) {
  std::set<NestingPath> dicts;
  for (const Entry& entry : entries) {
    NestingPath path = entry.unpack_path();
    while (!path.empty() && !ends_like_a_parameter(path.back().text())) path.pop_back();
    if (path.size() < 2) continue;
    path.pop_back();
    dicts.insert(std::move(path));
  }
  return dicts;
}

/// A module loads only a flat dict, so text that a rule puts before a name in one, as `module.`
/// before `fc.weight`, becomes part of that name and no dict of its own.
void join_prefix_to_name(const NestingPath& old_path, NestingPath& path,
                         const std::set<NestingPath>& dicts_of_parameters) {
  if (path.size() != old_path.size() + 1) return;
  const auto [name, prefix] = std::ranges::mismatch(old_path, path);
  if (name == old_path.end() || !std::equal(name, old_path.end(), prefix + 1) ||
      !dicts_of_parameters.contains(NestingPath(old_path.begin(), name))) {
    return;
  }
  *prefix = PathStep(prefix->text() + "." + name->text());
  path.erase(prefix + 1);
}

/// Returns whether the rule changed any key.
bool apply_rename_rule(RenameRule& rule, std::vector<Entry>& entries) {
  const std::set<NestingPath> dicts_of_parameters = find_dicts_of_parameters(entries);
  bool changed = false;
  for (Entry& entry : entries) {
    const std::string key = rule.apply(entry.key);
    if (key == entry.key) continue;
    require_key_length(key.size());
    const NestingPath old_path = entry.unpack_path();
    NestingPath path = renamed_path(old_path, key, rule);
    join_prefix_to_name(old_path, path, dicts_of_parameters);
    entry.rename(key, path);
    changed = true;
  }
  return changed;
}

/// Moves empty containers as the rule would move a key in them, and drops those whose name it
/// erases.
/// Returns whether it changed any.
bool rename_containers(RenameRule& rule, std::vector<EmptyContainer>& containers) {
  bool changed = false;
  for (EmptyContainer& container : containers) {
    const std::string old_key = join_path(container.path);
    std::string key = rule.apply(old_key);
    if (key == old_key) {
      key = rule.apply(old_key + ".");
      if (key.ends_with('.')) key.pop_back();
    }
    if (key == old_key) continue;
    changed = true;
    require_key_length(key.size());
    container.path = key.empty() ? NestingPath() : fit_path(container.path, key, rule);
  }
  std::erase_if(containers, [](const EmptyContainer& container) { return container.path.empty(); });
  return changed;
}

}  // namespace

class RenameRule::Substitution {
 public:
  Substitution(const std::string& rule, size_t equals)
      : rule_(rule),
        code_(compile_regex(rule.substr(0, equals), rule)),
        replacement_(checked_replacement(rule.substr(equals + 1), *code_, rule)),
        match_(own_pcre2(pcre2_match_data_create_from_pattern(code_.get(), nullptr),
                         pcre2_match_data_free)),
        context_(own_pcre2(pcre2_match_context_create(nullptr), pcre2_match_context_free)) {
    pcre2_set_callout(context_.get(), spend_step, this);
    pcre2_set_match_limit(context_.get(), std::numeric_limits<uint32_t>::max());
    pcre2_set_heap_limit(context_.get(), kBacktrackingKibibytes);
  }

  std::string apply(const std::string& name) {
    // Steps are not saved up without bound, or a hard key after many easy ones would run for hours.
    steps_left_ = std::min(steps_left_ + kStepsOfName, kStepsOfRule);
    position_ = 0;
    constexpr uint32_t kOptions =
        PCRE2_SUBSTITUTE_GLOBAL | PCRE2_SUBSTITUTE_UNSET_EMPTY | PCRE2_SUBSTITUTE_OVERFLOW_LENGTH;
    PCRE2_SIZE length = renamed_.size();
    const int result = pcre2_substitute(code_.get(), pcre2_text(name), name.size(), 0, kOptions,
                                        match_.get(), context_.get(), pcre2_text(replacement_),
                                        replacement_.size(), renamed_.data(), &length);
    if (result >= 0) return {reinterpret_cast<const char*>(renamed_.data()), length};
    // If the new name does not fit, `length` is what it would need, with a closing zero.
    if (result == PCRE2_ERROR_NOMEMORY && length != PCRE2_UNSET) require_key_length(length - 1);
    if (result == PCRE2_ERROR_MATCHLIMIT || result == PCRE2_ERROR_HEAPLIMIT) {
      throw_cannot_run(
          "--rename {} backtracks too much on the key {}; avoid a repeat inside a repeat, such as "
          "(a+)+",
          quote(rule_), quote(shorten(name, 80)));
    }
    throw_cannot_run("--rename {} fails on the key {}: {}", quote(rule_), quote(shorten(name, 80)),
                     pcre2_message(result));
  }

 private:
  /// PCRE2's own limit starts afresh at each position in a key, so the steps are counted here. An
  /// item that moves far along the key costs more than one step, since it takes longer.
  static int spend_step(pcre2_callout_block* where, void* substitution) {
    constexpr int64_t kBytesOfStep = 16;
    Substitution& self = *static_cast<Substitution*>(substitution);
    const auto position = static_cast<int64_t>(where->current_position);
    self.steps_left_ -= 1 + std::abs(position - self.position_) / kBytesOfStep;
    self.position_ = position;
    return self.steps_left_ < 0 ? PCRE2_ERROR_MATCHLIMIT : 0;
  }

  std::string rule_;
  Pcre2Pointer<pcre2_code> code_;
  std::string replacement_;
  Pcre2Pointer<pcre2_match_data> match_;
  Pcre2Pointer<pcre2_match_context> context_;
  int64_t steps_left_ = kStepsOfRule;
  int64_t position_ = 0;  ///< Where in the key the latest step was taken.
  /// Holds the longest key, the dot that follows the name of a container, and a closing zero.
  std::array<PCRE2_UCHAR, limits::kKeyBytes + 2> renamed_{};
};

RenameRule::RenameRule(const std::string& rule) {
  const size_t equals = rule.rfind('=');
  if (equals == std::string::npos || equals == 0) {
    throw_cannot_run("--rename {} is not REGEX=TEXT", quote(rule));
  }
  substitution_ = std::make_unique<Substitution>(rule, equals);
}

RenameRule::~RenameRule() = default;

std::string RenameRule::apply(const std::string& name) { return substitution_->apply(name); }

NestingPath keep_ends_of_path(std::span<const PathStep> old_steps, const std::string& key) {
  const auto dotted = [](const PathStep& step) { return "." + step.text() + "."; };
  // With a dot at each end, every step of the key stands between two dots.
  std::string rest = "." + key + ".";
  NestingPath path;
  while (!old_steps.empty() && rest.starts_with(dotted(old_steps.front()))) {
    rest.erase(0, old_steps.front().text().size() + 1);
    path.push_back(old_steps.front());
    old_steps = old_steps.subspan(1);
  }
  NestingPath back;
  while (!old_steps.empty() && rest.ends_with(dotted(old_steps.back()))) {
    rest.resize(rest.size() - old_steps.back().text().size() - 1);
    back.push_back(old_steps.back());
    old_steps = old_steps.first(old_steps.size() - 1);
  }
  if (rest != ".") {
    std::string middle = rest.substr(1, rest.size() - 2);
    path.push_back(old_steps.size() == 1 ? step_in_place_of(old_steps[0], std::move(middle))
                                         : PathStep(std::move(middle)));
  }
  path.insert(path.end(), back.rbegin(), back.rend());
  // The top level is always a dict.
  if (path[0].enters_list()) path[0] = PathStep(path[0].text());
  return path;
}

std::string complaint_of_unused_rule(const std::string& rule) {
  return fmt::format("--rename {} changes no key", quote(rule));
}

StateDict rename_entries(const StateDict& source, std::span<const std::string> rules,
                         Unmatched& unmatched) {
  StateDictBuilder builder = StateDictBuilder::sharing_storage_of(source);
  builder.keep_findings_of(source);
  std::vector<Entry> entries(source.entries().begin(), source.entries().end());
  std::vector<EmptyContainer> containers(source.empty_containers().begin(),
                                         source.empty_containers().end());
  for (const std::string& text : rules) {
    RenameRule rule(text);
    const bool changed_containers = rename_containers(rule, containers);
    const bool changed = apply_rename_rule(rule, entries) || changed_containers;
    if (!changed) unmatched.push_back({complaint_of_unused_rule(text)});
  }
  builder.set_empty_containers(std::move(containers));
  builder.reserve_entries(entries.size());
  for (Entry& entry : entries) {
    if (const Entry* first = builder.so_far().find(entry.key)) {
      throw_cannot_run("--rename gives both {} and {} the name {}", quote(first->stored_key()),
                       quote(entry.stored_key()), quote(entry.key));
    }
    builder.add_entry(std::move(entry));
  }
  return std::move(builder).finish();
}

}  // namespace shardkit
