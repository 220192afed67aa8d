#include "lib/format/entry_roles.hpp"

#include <algorithm>
#include <map>
#include <unordered_map>

#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"
#include "lib/format/frameworks.hpp"

namespace shardkit {
namespace {

// Every PyTorch optimizer saves a dict with these two items.
constexpr std::string_view kState = "state.";
constexpr std::string_view kParamGroups = "param_groups";

/// By series, then by rank: the position of the entry.
using PerRankKeys = std::map<std::string, std::map<int64_t, size_t>>;

PerRankKeys find_per_rank_keys(std::span<const Entry> entries) {
  PerRankKeys found;
  for (size_t i = 0; i < entries.size(); ++i) {
    if (auto key = frameworks().rank_in_key(entries[i].key)) {
      found[std::move(key->series)].emplace(key->rank, i);
    }
  }
  // A matrix has a rank too, and a lone "rank_8" is more likely that.
  std::erase_if(found, [](const auto& series) {
    const auto& [name, members] = series;
    return members.size() == 1 && !members.contains(0) &&
           !frameworks().has_word(WordList::sure_rank, Name(name));
  });
  return found;
}

/// What the keys of each optimizer's state start with.
std::vector<std::string> find_optimizer_states(std::span<const Entry> entries) {
  std::vector<std::string> prefixes;
  for (const Entry& entry : entries) {
    const size_t at = entry.is_tensor ? std::string::npos : entry.key.find(kParamGroups);
    if (at == std::string::npos || (at > 0 && entry.key[at - 1] != '.')) continue;
    const std::string prefix = entry.key.substr(0, at).append(kState);
    if (std::ranges::count(prefixes, prefix) == 0) prefixes.push_back(prefix);
  }
  return prefixes;
}

/// What the profiles say of the names between the keys' dots. They are asked about each name only
/// once, and neighbouring keys mostly share their names, which spares even looking those up.
class KeyWords {
 public:
  EntryRole role_of(std::string_view key) {
    EntryRole role = EntryRole::weight;
    for (size_t depth = 0; !key.empty(); ++depth) {
      const std::string_view name = key.substr(0, key.find('.'));
      key.remove_prefix(std::min(name.size() + 1, key.size()));
      if (depth == latest_.size()) latest_.emplace_back("", EntryRole::unknown);
      if (latest_[depth].first != name) latest_[depth] = {name, look_up(name)};
      // An optimizer names its state after the parameter, whatever that is called.
      if (latest_[depth].second != EntryRole::unknown && role != EntryRole::optimizer_state) {
        role = latest_[depth].second;
      }
    }
    return role;
  }

  /// Whether any key so far has had a word that may come before a rank.
  [[nodiscard]] bool has_seen_rank_word() const { return has_seen_rank_word_; }

 private:
  EntryRole look_up(std::string_view text) {
    if (std::ranges::all_of(text, is_digit)) return EntryRole::unknown;
    const auto [known, is_new] = known_.try_emplace(text, EntryRole::unknown);
    if (!is_new) return known->second;
    const Name name(text);
    has_seen_rank_word_ = has_seen_rank_word_ || frameworks().has_word(WordList::rank, name);
    for (const KeyRule& rule : frameworks().key_rules) {
      if (name.matches(rule.pattern)) return known->second = rule.role;
    }
    return EntryRole::unknown;
  }

  std::unordered_map<std::string_view, EntryRole> known_;
  std::vector<std::pair<std::string_view, EntryRole>> latest_;  ///< By their place in a key.
  bool has_seen_rank_word_ = false;
};

}  // namespace

void give_roles(StateDict& state_dict, bool is_optimizer) {
  const std::span<const Entry> entries = state_dict.entries();
  if (std::ranges::count(entries, EntryRole::unknown, &Entry::role) == 0) return;
  KeyWords words;
  std::vector<EntryRole> by_words;
  for (const Entry& entry : entries) by_words.push_back(words.role_of(entry.key));
  const KeyRanks ranks = words.has_seen_rank_word() ? ranks_in_keys(entries) : KeyRanks();
  const std::vector<std::string> optimizers = find_optimizer_states(entries);
  state_dict.give_roles([&](const Entry& entry) {
    const size_t position = state_dict.position_of(entry);
    if (!ranks.empty() && ranks[position]) return EntryRole::per_rank_state;
    if (!entry.is_tensor) return EntryRole::setting;
    const auto holds_it = [&](const std::string& state) { return entry.key.starts_with(state); };
    const EntryRole role = is_optimizer || std::ranges::any_of(optimizers, holds_it)
                               ? EntryRole::optimizer_state
                               : by_words[position];
    const bool counts = role == EntryRole::optimizer_state || !is_floating(entry.dtype);
    return entry.shape.empty() && counts ? EntryRole::counter : role;
  });
}

std::string_view to_string(EntryRole role) {
  constexpr std::array kNames = {"unknown",         "weight",  "buffer",         "scale",
                                 "optimizer_state", "counter", "per_rank_state", "setting"};
  return kNames.at(static_cast<size_t>(role));
}

std::string_view parameter_and_slot(std::string_view key) {
  if (key.starts_with(kState)) return key;
  const size_t dot = key.find("." + std::string(kState));
  return dot == std::string_view::npos ? "" : key.substr(dot + 1);
}

bool lists_parameters(const Entry& entry) {
  return !entry.is_tensor && glob_matches("*param_groups.*params", entry.key);
}

KeyRanks ranks_in_keys(std::span<const Entry> entries) {
  KeyRanks ranks(entries.size());
  for (const auto& [series, members] : find_per_rank_keys(entries)) {
    for (const auto& [rank, entry] : members) ranks[entry] = rank;
  }
  return ranks;
}

void warn_of_rank_holes(const StateDict& state_dict, Findings& warnings) {
  for (const auto& [series, members] : find_per_rank_keys(state_dict.entries())) {
    std::vector<int64_t> present;
    for (const auto& [rank, entry] : members) present.push_back(rank);
    const std::optional<int64_t> hole = first_hole(present);
    if (!hole) continue;
    warnings.add(make_finding(
        Code::rank_hole,
        {.message = fmt::format("{} is there for ranks {}, but not for rank {}", printable(series),
                                shorten(format_runs(present), 80), *hole)}));
  }
}

}  // namespace shardkit
