#include "lib/transform/rename_rule.hpp"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <limits>
#include <new>
#include <optional>
#include <vector>

#include "lib/base/keys.hpp"
#include "lib/base/limits.hpp"
#include "lib/base/text.hpp"
#include "lib/transform/rename_syntax.hpp"

namespace shardkit {

/// What one search for a match may still spend.
struct StepMeter {
  int64_t steps_left = 0;
  int64_t step_cost = 1;
  int64_t position = 0;  ///< In the key, at the last step.
};

namespace {

/// A step is one choice that the matcher tries. A rule starts with a second or two's worth, and
/// earns more with each name, so that no number of ordinary keys uses them up.
constexpr int64_t kStepsOfRule = 50'000'000;
constexpr int64_t kStepsOfName = 1'000'000;
/// After this many steps, it pays to find out without backtracking whether there is any match.
constexpr int64_t kStepsOfFirstTry = 10'000;
constexpr uint32_t kBacktrackingKibibytes = 64 * 1024;

template <class Object>
using Pcre2Pointer = std::unique_ptr<Object, void (*)(Object*)>;

template <class Object>
Pcre2Pointer<Object> own_pcre2(Object* object, void (*release)(Object*)) {
  if (object == nullptr) throw std::bad_alloc();
  return {object, release};
}

PCRE2_SPTR pcre2_text(std::string_view text) { return reinterpret_cast<PCRE2_SPTR>(text.data()); }

Pcre2Pointer<pcre2_code> compile_pattern(std::string_view pattern, const std::string& rule) {
  const auto context = own_pcre2(pcre2_compile_context_create(nullptr), pcre2_compile_context_free);
  // In ECMAScript, a dot matches neither of the two line ends.
  pcre2_set_newline(context.get(), PCRE2_NEWLINE_ANYCRLF);
  // A repeat that is made possessive scans the key without counting its steps.
  constexpr uint32_t kOptions =
      PCRE2_ALLOW_EMPTY_CLASS | PCRE2_ALT_BSUX | PCRE2_DOLLAR_ENDONLY | PCRE2_NO_AUTO_POSSESS;
  const std::string translated = to_pcre2_syntax(pattern);
  int error = 0;
  PCRE2_SIZE error_offset = 0;
  pcre2_code* code = pcre2_compile(pcre2_text(translated), translated.size(), kOptions, &error,
                                   &error_offset, context.get());
  if (code == nullptr) {
    std::array<PCRE2_UCHAR, 256> message{};
    pcre2_get_error_message(error, message.data(), message.size());
    throw_cannot_run("--rename {} has a bad regular expression: {}", quote(rule),
                     reinterpret_cast<const char*>(message.data()));
  }
  return {code, pcre2_code_free};
}

/// PCRE2's own limit starts afresh at each position in a key, so the steps are counted here. A run
/// along the key costs more than one step, since it takes longer.
int spend_step(pcre2_callout_block* where, void* step_meter) {
  constexpr int64_t kBytesOfStep = 16;
  StepMeter& meter = *static_cast<StepMeter*>(step_meter);
  const auto position = static_cast<int64_t>(where->current_position);
  meter.steps_left -= meter.step_cost + std::abs(position - meter.position) / kBytesOfStep;
  meter.position = position;
  return meter.steps_left < 0 ? PCRE2_ERROR_MATCHLIMIT : 0;
}

/// People also write a group as \1, as Python and sed do. That becomes $01.
std::string with_dollar_groups(std::string_view text) {
  std::string out;
  for (size_t at = 0; at < text.size(); ++at) {
    const bool starts_group = text[at] == '\\' && at + 1 < text.size() && is_digit(text[at + 1]);
    out += starts_group ? "$0" : text.substr(at, 1);
  }
  return out;
}

struct PatternMatch {
  std::string_view before;  ///< What lies between the previous match and this one.
  std::string_view after;
  /// The whole match, and then each group. One that took no part is empty.
  std::vector<std::string_view> groups;
};

/// Appends `replacement` with $1, $01, $&, $`, $' and $$ filled in.
void append_replacement(std::string& out, std::string_view replacement, const PatternMatch& match) {
  while (!replacement.empty()) {
    size_t length = 2;
    if (replacement.starts_with("$$")) {
      out += '$';
    } else if (replacement.starts_with("$&")) {
      out += match.groups[0];
    } else if (replacement.starts_with("$`")) {
      out += match.before;
    } else if (replacement.starts_with("$'")) {
      out += match.after;
    } else if (replacement.size() > 1 && replacement[0] == '$' && is_digit(replacement[1])) {
      if (replacement.size() > 2 && is_digit(replacement[2])) length = 3;
      const int64_t group = parse_integer(replacement.substr(1, length - 1)).value_or(0);
      if (group < std::ssize(match.groups)) out += match.groups[group];
    } else {
      out += replacement[0];
      length = 1;
    }
    replacement.remove_prefix(length);
  }
}

}  // namespace

class RenameRule::Matcher {
 public:
  Matcher(std::string_view pattern, const std::string& rule)
      : rule_(rule),
        code_(compile_pattern(pattern, rule)),
        found_(own_pcre2(pcre2_match_data_create_from_pattern(code_.get(), nullptr),
                         pcre2_match_data_free)),
        context_(own_pcre2(pcre2_match_context_create(nullptr), pcre2_match_context_free)) {
    pcre2_set_callout(context_.get(), spend_step, &meter_);
    pcre2_set_match_limit(context_.get(), std::numeric_limits<uint32_t>::max());
    pcre2_set_heap_limit(context_.get(), kBacktrackingKibibytes);
  }

  /// Steps are not saved up without bound, or a hard key after many easy ones would run for hours.
  void start_name() { steps_left_ = std::min(steps_left_ + kStepsOfName, kStepsOfRule); }

  /// The first match from `start` on. An empty match is not found twice in one place.
  std::optional<PatternMatch> find(std::string_view name, size_t start, bool follows_empty_match) {
    const uint32_t options = follows_empty_match ? PCRE2_NOTEMPTY_ATSTART : 0;
    const Search search{.name = name, .start = start, .options = options};
    int result = backtrack(search, std::min(steps_left_, kStepsOfFirstTry));
    if (result == PCRE2_ERROR_MATCHLIMIT) {
      if (proves_no_match(search)) return std::nullopt;
      result = backtrack(search, steps_left_);
    }
    if (result == PCRE2_ERROR_NOMATCH) return std::nullopt;
    if (result < 0) {
      throw_cannot_run(
          "--rename {} backtracks too much on the key {}; avoid a repeat inside a repeat, such as "
          "(a+)+",
          quote(rule_), quote(shorten(name, 80)));
    }
    const PCRE2_SIZE* bounds = pcre2_get_ovector_pointer(found_.get());
    PatternMatch match{.before = name.substr(start, bounds[0] - start),
                       .after = name.substr(bounds[1])};
    for (size_t group = 0; group < static_cast<size_t>(result); ++group) {
      const size_t begin = bounds[2 * group];
      const size_t end = bounds[2 * group + 1];
      match.groups.push_back(begin == PCRE2_UNSET ? "" : name.substr(begin, end - begin));
    }
    return match;
  }

 private:
  struct Search {
    std::string_view name;
    size_t start = 0;
    uint32_t options = 0;
  };

  /// Returns PCRE2's result, and leaves the groups of a match in `found_`.
  int backtrack(const Search& search, int64_t most_steps) {
    meter_ = {.steps_left = most_steps, .position = static_cast<int64_t>(search.start)};
    const int result = pcre2_match(code_.get(), pcre2_text(search.name), search.name.size(),
                                   search.start, search.options, found_.get(), context_.get());
    steps_left_ -= most_steps - meter_.steps_left;
    return result;
  }

  /// PCRE2's other matcher follows all choices at once, but knows neither groups nor references to
  /// them. It settles the usual hard case, a key that almost matches. False if it cannot tell.
  bool proves_no_match(const Search& search) {
    constexpr size_t kWorkspaceInts = 1800;
    // Each of its steps advances many choices.
    constexpr int64_t kStepCost = 10;
    std::vector<int> workspace(kWorkspaceInts);
    meter_ = {.steps_left = kStepsOfName,
              .step_cost = kStepCost,
              .position = static_cast<int64_t>(search.start)};
    const int result =
        pcre2_dfa_match(code_.get(), pcre2_text(search.name), search.name.size(), search.start,
                        search.options | PCRE2_DFA_SHORTEST, found_.get(), context_.get(),
                        workspace.data(), workspace.size());
    steps_left_ -= kStepsOfName - meter_.steps_left;
    return result == PCRE2_ERROR_NOMATCH;
  }

  std::string rule_;
  Pcre2Pointer<pcre2_code> code_;
  Pcre2Pointer<pcre2_match_data> found_;
  Pcre2Pointer<pcre2_match_context> context_;
  int64_t steps_left_ = kStepsOfRule;  ///< Of the rule.
  StepMeter meter_;                    ///< Of the search that is under way.
};

RenameRule::RenameRule(const std::string& rule) {
  const size_t equals = rule.rfind('=');
  if (equals == std::string::npos || equals == 0) {
    throw_cannot_run("--rename {} is not REGEX=TEXT", quote(rule));
  }
  matcher_ = std::make_unique<Matcher>(rule.substr(0, equals), rule);
  replacement_ = with_dollar_groups(rule.substr(equals + 1));
}

RenameRule::~RenameRule() = default;

std::string RenameRule::apply(const std::string& name) {
  matcher_->start_name();
  std::string renamed;
  size_t done = 0;
  bool follows_empty_match = false;
  while (const std::optional<PatternMatch> match =
             matcher_->find(name, done, follows_empty_match)) {
    renamed += match->before;
    append_replacement(renamed, replacement_, *match);
    require_key_length(renamed.size());
    done = name.size() - match->after.size();
    follows_empty_match = match->groups[0].empty();
  }
  return renamed.append(name, done);
}

}  // namespace shardkit
