#include "lib/transform/parameter_names.hpp"

#include <algorithm>
#include <deque>
#include <mutex>
#include <set>
#include <utility>

#include "lib/base/text.hpp"
#include "lib/format/entry_roles.hpp"
#include "lib/format/frameworks.hpp"
#include "lib/transform/edit_records.hpp"
#include "lib/transform/rename.hpp"

namespace shardkit {
namespace {

constexpr std::string_view kGroupsName = "param_groups";

using NewNames = std::map<std::string, std::string, std::less<>>;

/// What the keys of an optimizer start with, if `key` lies in its groups or is all of it.
std::optional<std::string> optimizer_prefix(std::string_view key) {
  const size_t at = ("." + std::string(key) + ".").find(fmt::format(".{}.", kGroupsName));
  if (at != std::string::npos) return std::string(key.substr(0, at));
  const std::string_view name = last_name_of(key);
  if (std::ranges::count(frameworks().words(WordList::optimizer), name) == 0) return std::nullopt;
  return std::string(key) + ".";
}

bool may_list_parameters(std::string_view key, std::string_view prefix) {
  return key.size() <= prefix.size() + kGroupsName.size() || key.ends_with(".params") ||
         key.ends_with(".param_names");
}

struct Optimizer {
  std::string new_prefix;
  std::vector<const Entry*> lists;  ///< The objects in which its groups may list names.
  std::set<std::string> names;
  NewNames new_names;  ///< Only those that change.
};

bool has_weights(const StateDict& state_dict) {
  return std::ranges::count(state_dict.entries(), EntryRole::weight, &Entry::role) > 0;
}

/// Whether a weight that was called `name` in its model still is. PyTorch leaves the names of
/// wrappers out of an optimizer's keys, so those do not count.
bool keeps_name(const Entry& weight, const std::string& name) {
  if (weight.key != name && !weight.key.ends_with("." + name)) return false;
  const NestingPath path = weight.unpack_path();
  // The name may only seem to be there, with that of its dict as its start.
  if (path.size() == 2 && weight.key == name) return weight.stored_key() == name;
  if (path.size() < 2 || weight.stored_key().ends_with(path.back().text())) return true;
  std::string_view rest = path.back().text();
  while (rest.size() > name.size()) {
    const std::string_view outer = rest.substr(0, rest.find('.'));
    if (std::ranges::count(frameworks().words(WordList::module_wrapper), outer) == 0) return false;
    rest.remove_prefix(outer.size() + 1);
  }
  return true;
}

/// Tells what became of a parameter's name from what became of the keys that have it in them.
class NameFollower {
 public:
  NameFollower(const StateDict& renamed, const StateDict& weights,
               std::span<const std::string> rules, Unmatched& unmatched)
      : unmatched_(unmatched) {
    for (const std::string& rule : rules) rules_.emplace_back(complaint_of_unused_rule(rule), rule);
    for (const Entry& entry : renamed.entries()) by_stored_key_.emplace(entry.stored_key(), &entry);
    for (const Entry& entry : weights.entries()) {
      if (entry.role != EntryRole::weight) continue;
      for (std::string_view name = entry.stored_key();; name.remove_prefix(name.find('.') + 1)) {
        weights_by_ending_.emplace(name, &entry);
        if (name.find('.') == std::string_view::npos) break;
      }
    }
  }

  /// The parameter's new name, or nothing if its keys disagree about that.
  std::optional<std::string> follow(const std::string& name, const std::string& prefix,
                                    const std::string& new_prefix) {
    // The names that its state has, and its settings where each parameter has its own.
    std::set<std::optional<std::string>> in_keys;
    std::vector<const char*> dicts{"state."};
    // Under the groups, a number is the position of one.
    if (!parse_integer(name)) dicts.push_back("param_groups.");
    for (const char* dict : dicts) {
      const std::string start = prefix + dict + name + ".";
      for (auto found = by_stored_key_.lower_bound(start);
           found != by_stored_key_.end() && found->first.starts_with(start); ++found) {
        in_keys.insert(name_in(found->second->key, new_prefix + dict, name,
                               found->first.substr(start.size())));
      }
    }
    const std::optional<std::string> of_weight = name_of_weight(name);
    if (in_keys.empty()) return of_weight ? of_weight : name_by_rules(name, prefix, new_prefix);
    const bool is_left_behind = of_weight && *in_keys.begin() == name;
    return in_keys.size() == 1 && !is_left_behind ? *in_keys.begin() : std::nullopt;
  }

 private:
  /// For a name that no key shows the fate of: the rules get the key that its state would have, or,
  /// where there is no model, the name itself.
  std::optional<std::string> name_by_rules(const std::string& name, const std::string& prefix,
                                           const std::string& new_prefix) {
    const std::string key = prefix + "state." + name + ".step";
    const std::string new_key = apply_rules(key);
    if (new_key == key && weights_by_ending_.empty()) return apply_rules(name);
    return name_in(new_key, new_prefix + "state.", name, "step");
  }

  std::string apply_rules(std::string text) {
    for (auto& rule : rules_) {
      const std::string before = std::exchange(text, rule.second.apply(text));
      if (text == before) continue;
      std::erase_if(unmatched_, [&](const auto& option) { return option.complaint == rule.first; });
    }
    return text;
  }

  /// The name in `key`, which was once a prefix, `name`, a dot and `slot`.
  static std::optional<std::string> name_in(std::string_view key, const std::string& new_start,
                                            const std::string& name, std::string_view slot) {
    for (auto count = std::ranges::count(slot, '.'); count >= 0; --count) {
      key = key.substr(0, key.rfind('.'));
    }
    if (key.starts_with(new_start)) return std::string(key.substr(new_start.size()));
    return key == name || key.ends_with("." + name) ? std::optional(name) : std::nullopt;
  }

  /// The new name of the weight that was called so, if it has one. Several models may have such a
  /// weight, and the optimizer is then taken for that of one whose weight kept its name.
  [[nodiscard]] std::optional<std::string> name_of_weight(const std::string& name) const {
    std::optional<std::string> new_name;
    for (auto [found, end] = weights_by_ending_.equal_range(name); found != end; ++found) {
      const Entry& weight = *found->second;
      if (keeps_name(weight, name)) return std::nullopt;
      const std::string_view stored = weight.stored_key();
      const std::string_view model = stored.substr(0, stored.size() - name.size());
      if (!new_name && weight.key.starts_with(model)) new_name = weight.key.substr(model.size());
    }
    return new_name;
  }

  Unmatched& unmatched_;
  std::deque<std::pair<std::string, RenameRule>> rules_;  ///< Each after its complaint.
  std::map<std::string_view, const Entry*> by_stored_key_;
  std::multimap<std::string_view, const Entry*> weights_by_ending_;
};

}  // namespace

std::optional<StateDict> follow_renamed_parameters(const StateDict& renamed,
                                                   std::span<const std::string> rules,
                                                   const FindWeights& find_weights, Edits& edits,
                                                   Unmatched& unmatched, const Runtime& runtime) {
  std::map<std::string, Optimizer> optimizers;
  std::map<const Entry*, Optimizer*> optimizer_of;
  std::vector<const Entry*> lists;
  // A flattened optimizer lists nothing, but has each parameter's settings under its name.
  std::vector<std::pair<const Entry*, std::string>> settings;
  for (const Entry& entry : renamed.entries()) {
    const std::string& key = entry.stored_key();
    const std::optional<std::string> prefix =
        entry.is_tensor ? std::nullopt : optimizer_prefix(key);
    if (!prefix) continue;
    Optimizer& optimizer = optimizers[*prefix];
    optimizer.new_prefix = optimizer_prefix(entry.key).value_or(*prefix);
    optimizer_of[&entry] = &optimizer;
    if (may_list_parameters(key, *prefix)) {
      optimizer.lists.push_back(lists.emplace_back(&entry));
    } else if (key.ends_with(".lr")) {
      const std::string rest = key.substr(prefix->size() + kGroupsName.size() + 1);
      const std::string name = rest.substr(0, rest.rfind('.'));
      if (!name.empty() && !parse_integer(name)) settings.emplace_back(&entry, name);
    }
  }
  if (lists.empty() && settings.empty()) return std::nullopt;

  Source source(renamed, runtime);
  std::mutex mutex;
  static_cast<void>(edit_records(
      source, lists, [&](const Entry& entry, RecordParser& parser, const auto& record) {
        const std::vector<std::string> names = parser.parameter_names(*record);
        const std::lock_guard lock(mutex);
        optimizer_of.at(&entry)->names.insert(names.begin(), names.end());
        return nullptr;
      }));

  const std::shared_ptr<const StateDict> model =
      find_weights && !has_weights(renamed) ? find_weights() : nullptr;
  NameFollower follower(renamed, model ? *model : renamed, rules, unmatched);
  for (auto& [prefix, optimizer] : optimizers) {
    bool is_stale = false;
    for (const std::string& name : optimizer.names) {
      const std::optional<std::string> new_name =
          follower.follow(name, prefix, optimizer.new_prefix);
      is_stale = is_stale || !new_name;
      if (new_name && new_name != name) optimizer.new_names.emplace(name, *new_name);
    }
    if (!is_stale) continue;
    for (const Entry* list : optimizer.lists) edits.stale_names.push_back(list->key);
  }
  for (const auto& [entry, name] : settings) {
    const std::string prefix = optimizer_prefix(entry->stored_key()).value_or("");
    if (!follower.follow(name, prefix, optimizer_of.at(entry)->new_prefix)) {
      edits.stale_names.push_back(entry->key);
    }
  }

  return edit_records(source, lists,
                      [&](const Entry& entry, RecordParser& parser, const auto& record) {
                        std::shared_ptr<const Readable> edited =
                            parser.with_parameter_names(record, optimizer_of.at(&entry)->new_names);
                        // The writers that follow `edits` get each list as an entry of its own.
                        const std::string& key = entry.stored_key();
                        if (edited && (key.ends_with(".params") || key.ends_with(".param_names"))) {
                          const std::lock_guard lock(mutex);
                          edits.new_values[key] = parser.value_as_json(*edited);
                        }
                        return edited;
                      });
}

}  // namespace shardkit
