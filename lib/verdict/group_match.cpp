#include "lib/verdict/group_match.hpp"

#include <algorithm>
#include <set>

#include "lib/base/json.hpp"
#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"
#include "lib/format/entry_roles.hpp"
#include "lib/read/record_reader.hpp"

namespace shardkit {
namespace {

constexpr std::string_view kAllGroups = "param_groups";

/// Where an object lists parameters: in all of an optimizer's groups, or in one.
struct ListPlace {
  std::string prefix;
  std::optional<int64_t> group;
};

std::optional<ListPlace> place_of_list(const Entry& entry) {
  if (entry.is_tensor) return std::nullopt;
  std::string_view key = entry.key;
  std::optional<int64_t> group;
  if (last_name_of(key) == "params") {
    group = parse_integer(last_name_of(module_of(key)));
    if (!group) return std::nullopt;
    key = module_of(module_of(key));
  }
  if (last_name_of(key) != kAllGroups) return std::nullopt;
  return ListPlace{std::string(key.substr(0, key.size() - kAllGroups.size())), group};
}

Json read_as_json(RecordReader& reader, const Entry& entry) {
  const ChunkRef chunk{&entry, 0};
  const std::unique_ptr<Readable> record = read_whole_record(reader, chunk);
  try {
    return parse_json(reader.parser_of(chunk).value_as_json(*record));
  } catch (const Fault&) {
    // The record is sound, and a value that JSON cannot spell is no list of parameters.
    return nullptr;
  }
}

void add_listed_group(ListedGroups& groups, int64_t position, const Json& list) {
  if (!list.is_array()) return;
  std::vector<std::string>& names = groups.names[position];
  for (const Json& item : list) names.push_back(item.is_string() ? item.get<std::string>() : "");
}

/// The groups of `wanted` that set_state_dict() gives settings to. Each loaded group serves the
/// last of them that has one of its names.
std::set<int64_t> groups_with_settings(const ListedGroups& stored, const ListedGroups& wanted) {
  std::map<std::string_view, int64_t> group_of_name;
  for (const auto& [position, names] : wanted.names) {
    for (const std::string& name : names) group_of_name[name] = position;
  }
  std::set<int64_t> served;
  for (const auto& [position, names] : stored.names) {
    if (!stored.are_loaded_whole && !wanted.names.contains(position)) continue;
    int64_t last = -1;
    for (const std::string& name : names) {
      const auto found = group_of_name.find(name);
      if (found != group_of_name.end()) last = std::max(last, found->second);
    }
    if (!names.empty()) served.insert(last);
    for (const auto& [other, listed] : wanted.names) {
      if (names.empty() && listed.empty()) served.insert(other);
    }
  }
  return served;
}

void check_optimizer(const std::string& prefix, const ListedGroups& stored,
                     const ListedGroups& wanted, Findings& findings) {
  // A job that numbers its parameters does not load them by name.
  for (const auto& [position, names] : wanted.names) {
    if (std::ranges::count(names, "") > 0) return;
  }
  const std::set<int64_t> served = groups_with_settings(stored, wanted);
  for (const auto& [position, names] : wanted.names) {
    const auto same = stored.names.find(position);
    // A list that is not there is a missing key.
    if (same == stored.names.end() && !stored.are_loaded_whole) continue;
    // Where an optimizer has no state, PyTorch pairs the groups by their positions.
    const bool has_its_size = same != stored.names.end() && same->second.size() == names.size();
    if (wanted.has_state ? served.contains(position) : has_its_size) continue;
    findings.add(make_finding(
        Code::group_mismatch,
        {.key = fmt::format("{}{}.{}.params", prefix, kAllGroups, position),
         .message = "no group of the checkpoint gives its settings to this one, which has " +
                    (names.empty() ? "no parameters" : summarize_keys(names))}));
  }
}

}  // namespace

GroupsOfOptimizers read_listed_groups(const StateDict& state_dict, const Runtime& runtime) {
  Runtime alone = without_progress(runtime);
  alone.team = &solo_team();
  std::optional<Source> source;
  std::optional<RecordReader> reader;
  GroupsOfOptimizers optimizers;
  for (const Entry& entry : state_dict.entries()) {
    const std::optional<ListPlace> place = place_of_list(entry);
    if (!place || entry.unusable() || entry.chunks().empty() ||
        !state_dict.can_read(entry.chunks()[0].record)) {
      continue;
    }
    if (!reader) reader.emplace(source.emplace(state_dict, alone));
    const Json value = read_as_json(*reader, entry);
    reader->drop_scratch();
    ListedGroups& groups = optimizers[place->prefix];
    groups.are_loaded_whole = !place->group || !state_dict.origin().loads_in_any_layout;
    if (place->group) add_listed_group(groups, *place->group, value);
    for (size_t i = 0; !place->group && value.is_array() && i < value.size(); ++i) {
      if (!value[i].contains("params")) continue;
      add_listed_group(groups, static_cast<int64_t>(i), value[i]["params"]);
    }
  }
  for (const Entry& entry : state_dict.entries()) {
    const std::string_view state = parameter_and_slot(entry.key);
    if (state.empty()) continue;
    const auto found = optimizers.find(entry.key.substr(0, entry.key.size() - state.size()));
    if (found != optimizers.end()) found->second.has_state = true;
  }
  return optimizers;
}

void check_groups_match(const GroupsOfOptimizers& stored, const GroupsOfOptimizers& wanted,
                        Findings& findings) {
  for (const auto& [prefix, groups] : wanted) {
    const auto found = stored.find(prefix);
    if (found != stored.end()) check_optimizer(prefix, found->second, groups, findings);
  }
}

}  // namespace shardkit
