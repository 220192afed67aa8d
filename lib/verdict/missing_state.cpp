#include "lib/verdict/missing_state.hpp"

#include <algorithm>
#include <map>
#include <set>
#include <unordered_map>

#include "lib/base/json.hpp"
#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"
#include "lib/read/record_reader.hpp"
#include "lib/verdict/key_names.hpp"
#include "lib/verdict/selection.hpp"

namespace shardkit {
namespace {

constexpr std::string_view kGroupsItem = "param_groups.";
constexpr std::string_view kStateItem = "state.";

/// One of an optimizer's `param_groups`. A flattened optimizer has one for each parameter, under
/// that parameter's name and with no list.
struct ParamGroup {
  std::string_view name;
  const Entry* list = nullptr;
  const Entry* learning_rate = nullptr;
  const Entry* momentum = nullptr;
  /// The sum of the hashes of its settings' names, which tells one kind of optimizer from another.
  size_t kind = 0;
  std::vector<std::string> parameters;
};

struct ParamGroups {
  std::vector<ParamGroup> groups;
  PositionIndex by_name;
};

/// The groups of each optimizer, by what its keys start with.
std::map<std::string_view, ParamGroups> find_param_groups(const StateDict& state_dict) {
  std::map<std::string_view, ParamGroups> optimizers;
  for (const Entry& entry : state_dict.entries()) {
    const std::string_view key = entry.key;
    const size_t at = entry.shape.empty() ? key.find(kGroupsItem) : std::string_view::npos;
    if (at == std::string_view::npos || (at > 0 && key[at - 1] != '.')) continue;
    const std::string_view rest = key.substr(at + kGroupsItem.size());
    const size_t dot = rest.rfind('.');
    if (dot == std::string_view::npos) continue;
    const std::string_view name = rest.substr(0, dot);
    const std::string_view setting = rest.substr(dot + 1);

    ParamGroups& optimizer = optimizers[key.substr(0, at)];
    std::vector<ParamGroup>& groups = optimizer.groups;
    const size_t position = optimizer.by_name.find_or_add(
        hash_text(name), groups.size(), [&](size_t other) { return groups[other].name == name; });
    if (position == groups.size()) groups.push_back({.name = name});
    ParamGroup& group = groups[position];
    group.kind += hash_text(setting);
    if (setting == "params") group.list = &entry;
    if (setting == "lr") group.learning_rate = &entry;
    if (setting == "momentum") group.momentum = &entry;
  }
  return optimizers;
}

class MissingStateFinder {
 public:
  MissingStateFinder(const PartView& view, const Runtime& runtime)
      : state_dict_(*view.stored), selection_(view), runtime_(runtime) {
    for (const EmptyContainer& empty : state_dict_.empty_containers()) {
      empty_keys_.push_back(join_path(empty.path));
    }
  }

  /// Throws DamagedError if a record that it needs is damaged.
  void look_at(std::string_view prefix, std::vector<ParamGroup>& groups) {
    const std::string state_prefix = std::string(prefix).append(kStateItem);
    const std::vector<std::string_view> state_keys = list_state_keys(state_prefix);
    if (!is_asked_for(state_keys)) return;

    std::unordered_map<std::string_view, bool> has_state;
    for (ParamGroup& group : groups) {
      group.parameters = read_parameters(group);
      for (const std::string& name : group.parameters) has_state[name] = false;
    }
    size_t with_state = 0;
    for (std::string_view key : state_keys) {
      // The parameter's name is followed by that of a slot, which may have dots of its own.
      auto found = has_state.end();
      for (size_t end = key.size(); found == has_state.end() && end != std::string_view::npos;
           end = key.rfind('.')) {
        key = key.substr(0, end);
        found = has_state.find(key);
      }
      if (found != has_state.end() && !std::exchange(found->second, true)) ++with_state;
    }
    // State that goes by other names than the lists says nothing about those.
    if (with_state > 0 && with_state < has_state.size()) {
      note_missing(state_prefix, groups, has_state, with_state);
    }
  }

  void report(Findings& findings) const {
    const bool is_frozen = unused_.empty();
    const std::vector<std::string>& keys = is_frozen ? frozen_ : unused_;
    if (keys.empty()) return;
    const Finding finding =
        make_finding(Code::missing_state,
                     {.message = fmt::format(
                          "the optimizer has no state for {} that it lists, so a job that does "
                          "not freeze {} cannot load it: {}",
                          count_of(std::ssize(keys), "parameter"),
                          keys.size() == 1 ? "that" : "them", summarize_keys(keys))});
    findings.add(is_frozen ? as_note(finding) : finding);
  }

 private:
  /// What follows the prefix in the keys of an optimizer's state, also of its empty dicts.
  [[nodiscard]] std::vector<std::string_view> list_state_keys(const std::string& prefix) const {
    std::vector<std::string_view> keys;
    const auto add = [&](std::string_view key) {
      if (key.starts_with(prefix)) keys.push_back(key.substr(prefix.size()));
    };
    for (const Entry& entry : state_dict_.entries()) add(entry.key);
    for (const std::string& key : empty_keys_) add(key);
    return keys;
  }

  /// A job asks for state by key, or else by its parameters' names. A file that is loaded whole and
  /// numbers its parameters loads whatever state it has.
  [[nodiscard]] bool is_asked_for(std::span<const std::string_view> state_keys) const {
    if (state_keys.empty()) return false;
    return state_dict_.origin().loads_in_any_layout ||
           std::ranges::any_of(state_keys, [](std::string_view key) {
             return !std::ranges::all_of(key.substr(0, key.rfind('.')), is_digit) &&
                    key.find('.') != std::string_view::npos;
           });
  }

  std::vector<std::string> read_parameters(const ParamGroup& group) {
    if (group.list == nullptr) {
      const bool is_flattened =
          group.learning_rate != nullptr && !std::ranges::all_of(group.name, is_digit);
      if (!is_flattened || !selection_.has(*group.learning_rate)) return {};
      return {std::string(group.name)};
    }
    const Json list = read_setting(*group.list);
    std::vector<std::string> names;
    for (size_t i = 0; list.is_array() && i < list.size(); ++i) {
      if (list[i].is_string()) names.push_back(list[i].get<std::string>());
      if (list[i].is_number_integer() && state_dict_.origin().loads_in_any_layout) {
        names.push_back(dump_json(list[i]));
      }
    }
    return names;
  }

  /// Returns null for an entry that the options leave out, or that has no value in JSON.
  Json read_setting(const Entry& entry) {
    if (entry.is_tensor || entry.unusable() || !selection_.has(entry) || entry.chunks().empty() ||
        !state_dict_.can_read(entry.chunks()[0].record)) {
      return nullptr;
    }
    if (!reader_) reader_.emplace(source_.emplace(state_dict_, runtime_));
    const ChunkRef chunk{&entry, 0};
    const std::unique_ptr<Readable> record = read_whole_record(*reader_, chunk);
    try {
      return parse_json(reader_->parser_of(chunk).value_as_json(*record));
    } catch (const Fault&) {
      // The record has passed its CRCs, so its value is only of a kind that no optimizer lists.
      return nullptr;
    }
  }

  void note_missing(const std::string& state_prefix, std::span<const ParamGroup> groups,
                    const std::unordered_map<std::string_view, bool>& has_state,
                    size_t with_state) {
    const auto keeps_state = [&](const ParamGroup& group) {
      return std::ranges::any_of(group.parameters, [&](auto& name) { return has_state.at(name); });
    };
    std::set<size_t> kinds_with_state;
    for (const ParamGroup& group : groups) {
      if (keeps_state(group)) kinds_with_state.insert(group.kind);
    }
    KeyNames adapters(WordList::adapter);
    const bool trains_adapter = std::ranges::any_of(
        has_state, [&](const auto& one) { return one.second && adapters.are_in(one.first); });
    // A job that trains so few of its parameters has frozen the rest.
    constexpr size_t kListedPerTrained = 10;
    const bool trains_few = with_state * kListedPerTrained <= has_state.size();

    for (const ParamGroup& group : groups) {
      // Plain SGD keeps no state, be it another optimizer's group or one without momentum.
      if (!keeps_state(group) &&
          (!kinds_with_state.contains(group.kind) ||
           (group.momentum != nullptr && read_setting(*group.momentum) == 0))) {
        continue;
      }
      for (const std::string& name : group.parameters) {
        if (has_state.at(name)) continue;
        const bool seems_frozen = trains_adapter ? !adapters.are_in(name) : trains_few;
        (seems_frozen ? frozen_ : unused_).push_back(state_prefix + name);
      }
    }
  }

  const StateDict& state_dict_;
  const Selection selection_;
  const Runtime& runtime_;
  std::vector<std::string> empty_keys_;
  std::optional<Source> source_;
  std::optional<RecordReader> reader_;
  std::vector<std::string> unused_;
  std::vector<std::string> frozen_;
};

}  // namespace

void check_missing_state(const Part& part, const PartView& view, ValidationLevel level,
                         const Runtime& runtime, Findings& findings) {
  // A piece or a rank's own file may list parameters whose state is in another.
  if (level < ValidationLevel::headers || !runtime.team->leads() || !view.stored ||
      !view.stored->has_data() || part.kind != PartKind::ordinary || findings.has_errors()) {
    return;
  }
  std::map<std::string_view, ParamGroups> optimizers = find_param_groups(*view.stored);
  // Each optimizer costs a pass over the keys. A job that has very many has one for each parameter.
  constexpr size_t kMostOptimizers = 64;
  if (optimizers.empty() || optimizers.size() > kMostOptimizers) return;
  Runtime alone = without_progress(runtime);
  alone.team = &solo_team();
  MissingStateFinder finder(view, alone);
  try {
    for (auto& [prefix, optimizer] : optimizers) finder.look_at(prefix, optimizer.groups);
    finder.report(findings);
  } catch (const DamagedError& damage) {
    for (const Finding& finding : damage.findings()) findings.add(finding);
  }
}

}  // namespace shardkit
