#include "lib/format/entry_roles.hpp"

#include <algorithm>
#include <map>
#include <set>
#include <unordered_map>

#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"
#include "lib/format/frameworks.hpp"
#include "lib/format/quantization.hpp"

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

/// What the keys of each optimizer's state and groups start with. A format that holds only tensors
/// has no groups, but most optimizers count the steps of each parameter.
std::vector<std::string> find_optimizer_prefixes(std::span<const Entry> entries) {
  std::set<std::string_view> optimizers;
  for (const Entry& entry : entries) {
    const std::string_view key = entry.key;
    if (!entry.is_tensor) {
      const size_t at = key.find(kParamGroups);
      if (at != key.npos && (at == 0 || key[at - 1] == '.')) optimizers.insert(key.substr(0, at));
    } else if (key.ends_with(".step") && entry.shape.size() <= 1) {
      const std::string_view state = parameter_and_slot(key);
      if (std::ranges::count(state, '.') < 2) continue;
      optimizers.insert(key.substr(0, key.size() - state.size()));
    }
  }
  std::vector<std::string> prefixes;
  for (const std::string_view optimizer : optimizers) {
    prefixes.push_back(std::string(optimizer).append(kState));
    prefixes.push_back(std::string(optimizer).append(kParamGroups).append("."));
  }
  return prefixes;
}

/// What the profiles say of the names between the keys' dots. They are asked about each series of
/// names only once, and neighbouring keys mostly share their names, which spares even looking those
/// up.
class KeyWords {
 public:
  /// Returns `weight` only for a key that says that it is in a model, and `unknown` if it says
  /// nothing.
  EntryRole role_of(std::string_view key) {
    EntryRole role = EntryRole::unknown;
    std::string_view rest = key;
    for (size_t depth = 0; !rest.empty(); ++depth) {
      if (depth == latest_.size()) latest_.emplace_back("", EntryRole::unknown);
      auto& [name, said] = latest_[depth];
      if (!starts_with_name(rest, name)) {
        name = rest.substr(0, rest.find('.'));
        said = look_up(name);
      }
      rest.remove_prefix(std::min(name.size() + 1, rest.size()));
      if (overrides(said, role)) role = said;
    }
    return role;
  }

  /// Whether any key so far has had a word that may come before a rank.
  [[nodiscard]] bool has_seen_rank_word() const { return has_seen_rank_word_; }

 private:
  /// Names are so short that a call of memcmp would take longer than this loop.
  static bool starts_with_name(std::string_view text, std::string_view name) {
    return std::ranges::mismatch(name, text).in1 == name.end() &&
           (text.size() == name.size() || text[name.size()] == '.');
  }

  /// An optimizer names its state after the parameter, whatever that is called, and a model may
  /// have a module that is called a scheduler.
  static bool overrides(EntryRole later, EntryRole earlier) {
    return later != EntryRole::unknown && earlier != EntryRole::optimizer_state &&
           (later != EntryRole::training_state || earlier != EntryRole::weight);
  }

  EntryRole look_up(std::string_view text) {
    if (std::ranges::all_of(text, is_digit)) return EntryRole::unknown;
    if (const auto known = by_name_.find(text); known != by_name_.end()) return known->second;
    const Name name(text);
    const auto [known, is_new] = by_series_.try_emplace(name.series(), EntryRole::unknown);
    if (!is_new) return known->second;
    has_seen_rank_word_ = has_seen_rank_word_ || frameworks().has_word(WordList::rank, name);
    const auto rule = std::ranges::find_if(
        frameworks().key_rules, [&](const KeyRule& one) { return name.matches(one.pattern); });
    if (rule != frameworks().key_rules.end()) known->second = rule->role;
    return by_name_[text] = known->second;
  }

  std::unordered_map<std::string_view, EntryRole> by_name_;
  std::unordered_map<std::string, EntryRole> by_series_;
  std::vector<std::pair<std::string_view, EntryRole>> latest_;  ///< By their place in a key.
  bool has_seen_rank_word_ = false;
};

/// The path of the dict that holds the entry. Without nesting, all entries are in one.
std::string dict_holding(const Entry& entry) {
  NestingPath path = entry.unpack_path();
  if (!path.empty()) path.pop_back();
  return join_path(path);
}

class RoleFinder {
 public:
  RoleFinder(std::span<const Entry> entries, EntryRole of_part)
      : entries_(entries),
        of_part_(of_part),
        optimizers_(find_optimizer_prefixes(entries)),
        quantization_(find_quantization(entries)) {
    KeyWords words;
    for (const Entry& entry : entries) by_words_.push_back(words.role_of(entry.key));
    is_bare_model_ =
        of_part == EntryRole::weight && std::ranges::count(by_words_, EntryRole::weight) == 0;
    if (words.has_seen_rank_word()) ranks_ = ranks_in_keys(entries);
  }

  EntryRole role_at(size_t position) {
    const Entry& entry = entries_[position];
    if (!ranks_.empty() && ranks_[position]) return EntryRole::per_rank_state;
    if (!entry.is_tensor) return EntryRole::setting;
    const EntryRole role = role_of_tensor(position);
    const bool counts = role == EntryRole::optimizer_state || !is_floating(entry.dtype);
    if (entry.shape.empty() && counts) return EntryRole::counter;
    if (role == EntryRole::training_state && is_of_a_module(entry)) return EntryRole::weight;
    if (role != EntryRole::weight) return role;
    const bool lies_apart = entry.shape.empty() && by_words_[position] != EntryRole::weight &&
                            !ends_like_a_parameter(entry.key) && !is_among_weights(entry);
    return lies_apart || tells_progress(entry) ? EntryRole::training_state : role;
  }

 private:
  EntryRole role_of_tensor(size_t position) {
    const std::string& key = entries_[position].key;
    const auto holds_it = [&](const std::string& prefix) { return key.starts_with(prefix); };
    if (of_part_ == EntryRole::optimizer_state || std::ranges::any_of(optimizers_, holds_it)) {
      return EntryRole::optimizer_state;
    }
    const EntryRole said = by_words_[position];
    if (said == EntryRole::training_state && ends_like_a_parameter(key)) return EntryRole::weight;
    if (said != EntryRole::unknown && said != EntryRole::weight) {
      return is_parameter_of_its_own(key) ? EntryRole::weight : said;
    }
    if (quantization_[position] == InQuantization::scale) return EntryRole::scale;
    return said == EntryRole::weight || ends_like_a_parameter(key) ? EntryRole::weight : of_part_;
  }

  /// A module may be called "scheduler". If no key marks a model off from the rest, an array of
  /// floats in the very dict of the weights is that module's.
  bool is_of_a_module(const Entry& entry) {
    return is_bare_model_ && is_floating(entry.dtype) && volume(entry.shape) > 1 &&
           !module_of(entry.key).empty() && is_among_weights(entry) &&
           !dicts_of_weights_.value().empty();
  }

  /// A layer may be called "optim_head". What an optimizer keeps for a parameter differs from that
  /// layer's weight in that its key ends like the key of another.
  bool is_parameter_of_its_own(std::string_view key) {
    const std::string_view top = key.substr(0, key.find('.'));
    if (!ends_like_a_parameter(key) || !parameter_and_slot(key).empty() ||
        std::ranges::count(frameworks().words(WordList::optimizer), top) > 0) {
      return false;
    }
    if (!layers_) layers_ = find_layers();
    return !layers_->empty() && !layers_->contains(last_name_of(module_of(key)));
  }

  /// Empty if the model is a single layer, since the keys of its parameters then name none.
  [[nodiscard]] std::set<std::string_view> find_layers() const {
    std::set<std::string_view> layers;
    for (size_t i = 0; i < entries_.size(); ++i) {
      const bool is_in_model = by_words_[i] == EntryRole::weight;
      if (!is_in_model && by_words_[i] != EntryRole::unknown) continue;
      const std::string& key = entries_[i].key;
      if (!ends_like_a_parameter(key)) continue;
      if (std::ranges::count(key, '.') == (is_in_model ? 1 : 0)) return {};
      layers.insert(last_name_of(module_of(key)));
    }
    return layers;
  }

  /// A module's state dict holds its learned scalars beside its other weights, while a job keeps
  /// its own numbers beside that dict.
  bool is_among_weights(const Entry& tensor) {
    if (!dicts_of_weights_) {
      dicts_of_weights_.emplace();
      for (size_t i = 0; i < entries_.size(); ++i) {
        const Entry& entry = entries_[i];
        if (entry.is_tensor && is_floating(entry.dtype) && !entry.shape.empty() &&
            role_of_tensor(i) == EntryRole::weight) {
          dicts_of_weights_->insert(dict_holding(entry));
        }
      }
    }
    return dicts_of_weights_->empty() || dicts_of_weights_->contains(dict_holding(tensor));
  }

  std::span<const Entry> entries_;
  EntryRole of_part_;
  std::vector<std::string> optimizers_;
  std::vector<InQuantization> quantization_;
  std::vector<EntryRole> by_words_;
  bool is_bare_model_ = false;
  KeyRanks ranks_;
  /// The last names of the model's layers. They are found when a key needs them.
  std::optional<std::set<std::string_view>> layers_;
  std::optional<std::set<std::string>> dicts_of_weights_;  ///< Found when a key needs them.
};

}  // namespace

void give_roles(StateDict& state_dict, EntryRole of_part) {
  const std::span<const Entry> entries = state_dict.entries();
  if (std::ranges::count(entries, EntryRole::unknown, &Entry::role) == 0) return;
  RoleFinder finder(entries, of_part);
  state_dict.give_roles(
      [&](const Entry& entry) { return finder.role_at(state_dict.position_of(entry)); });
}

EntryRole role_by_words(std::string_view key) {
  const EntryRole role = KeyWords().role_of(key);
  const bool is_of_a_layer = role == EntryRole::training_state && ends_like_a_parameter(key);
  return role == EntryRole::unknown || is_of_a_layer ? EntryRole::weight : role;
}

EntryRole role_apart_from_rank(const Entry& entry) {
  if (entry.role != EntryRole::per_rank_state) return entry.role;
  const EntryRole role = role_by_words(entry.key);
  // A rank's shard of the model has the names of parameters, unlike its random state.
  return role != EntryRole::weight || ends_like_a_parameter(entry.key) ? role
                                                                       : EntryRole::training_state;
}

bool ends_like_a_parameter(std::string_view key) {
  return std::ranges::count(frameworks().words(WordList::parameter), last_name_of(key)) > 0;
}

bool ends_like_a_counter(std::string_view key) {
  return std::ranges::count(frameworks().words(WordList::counter), last_name_of(key)) > 0;
}

bool tells_progress(const Entry& entry) {
  if (!entry.is_tensor || std::ranges::any_of(entry.shape, [](auto size) { return size != 1; })) {
    return false;
  }
  return ends_like_a_counter(entry.key) ||
         frameworks().matches_word(WordList::progress, Name(last_name_of(entry.key)));
}

std::string_view to_string(EntryRole role) {
  constexpr std::array kNames = {"unknown",        "weight",          "buffer",
                                 "scale",          "optimizer_state", "counter",
                                 "per_rank_state", "setting",         "training_state"};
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
