#include <algorithm>
#include <map>
#include <set>

#include "lib/base/text.hpp"
#include "lib/check/index_check.hpp"
#include "lib/compare/flattened.hpp"
#include "lib/layout/load_plan.hpp"
#include "lib/verdict/checks.hpp"
#include "lib/verdict/group_match.hpp"

namespace shardkit {
namespace {

[[noreturn]] void throw_unreadable_reference(const StateDict& reference,
                                             const DamagedError& damage) {
  throw_cannot_run("the reference {} cannot be read: {}", printable(reference.path()),
                   damage.what());
}

/// The keys of the containers that an entry lies in, from the outermost.
std::vector<std::string> enclosing_keys(const Entry& entry) {
  std::vector<std::string> keys;
  const NestingPath path = entry.unpack_path();
  for (size_t depth = 0; depth + 1 < path.size(); ++depth) {
    const std::string& step = path[depth].text();
    keys.push_back(keys.empty() ? step : keys.back() + "." + step);
  }
  return keys;
}

/// The entries as PyTorch 2.3 and earlier made them: a container with no tensor in it is one
/// object.
std::vector<Entry> with_old_flattening(std::span<const Entry> entries) {
  std::set<std::string> holding_tensors;
  for (const Entry& entry : entries) {
    if (!entry.is_tensor) continue;
    for (std::string& key : enclosing_keys(entry)) holding_tensors.insert(std::move(key));
  }
  std::vector<Entry> old_entries;
  std::set<std::string> objects;
  for (const Entry& entry : entries) {
    const std::vector<std::string> keys = enclosing_keys(entry);
    const auto whole = std::find_if(keys.begin(), keys.end(), [&](const std::string& key) {
      return !holding_tensors.contains(key);
    });
    if (whole == keys.end()) {
      old_entries.push_back(entry);
    } else if (!objects.contains(*whole)) {
      objects.insert(*whole);
      old_entries.emplace_back(EntryInfo{.key = *whole, .is_tensor = false});
    }
  }
  return old_entries;
}

/// PyTorch's load planner flattens the whole state the old way, if that gives any key which the
/// checkpoint has and the new way does not give.
void fall_back_to_old_flattening(const StateDict& state_dict, const StateDict& reference,
                                 std::vector<Entry>& wanted) {
  std::vector<Entry> old_entries = with_old_flattening(wanted);
  const bool is_old = std::any_of(old_entries.begin(), old_entries.end(), [&](const Entry& entry) {
    return reference.find(entry.key) == nullptr && state_dict.find(entry.key) != nullptr;
  });
  if (is_old) wanted = std::move(old_entries);
}

/// The record, and the view of it, of a tensor that is stored whole. It is the same for the names
/// of a tied weight.
using StoredPlace = std::tuple<uint32_t, int64_t, Shape, Shape, DType>;

std::optional<StoredPlace> stored_place_of(const StateDict& state_dict, const Entry& entry) {
  if (entry.tensor_bytes() == 0 || entry.chunks().size() != 1) return std::nullopt;
  const Chunk& chunk = entry.chunks()[0];
  if (chunk.record == kNone || chunk.view == kNone) return std::nullopt;
  const View& view = state_dict.own_view(chunk);
  return StoredPlace(chunk.record, view.offset, view.strides, entry.shape, entry.dtype);
}

/// Leaves out the names of a tied weight that the checkpoint has under another of its names.
void drop_tied_names(const StateDict& state_dict, const StateDict& reference,
                     std::vector<Entry>& wanted) {
  std::set<StoredPlace> filled;
  for (const Entry& entry : reference.entries()) {
    const std::optional<StoredPlace> place = stored_place_of(reference, entry);
    if (place && state_dict.find(entry.key) != nullptr) filled.insert(*place);
  }
  std::erase_if(wanted, [&](const Entry& entry) {
    if (state_dict.find(entry.key) != nullptr) return false;
    const std::optional<StoredPlace> place = stored_place_of(reference, reference.entry(entry.key));
    return place && filled.contains(*place);
  });
}

/// What the job that saved `reference` would ask of `state_dict`.
std::vector<Entry> wanted_entries(const StateDict& state_dict, const StateDict& reference) {
  std::vector<Entry> wanted;
  for (const Entry& entry : reference.entries()) wanted.push_back(entry.emptied());
  const Origin& origin = state_dict.origin();
  // A format of bare tensors cannot give one of them two names, so its loaders tie weights again.
  // The loaders of other formats insist on every name.
  const bool has_only_bare_tensors = origin.has_data && origin.has_only_bare_records();
  if (has_only_bare_tensors) {
    drop_tied_names(state_dict, reference, wanted);
  } else if (origin.loads_in_any_layout) {
    fall_back_to_old_flattening(state_dict, reference, wanted);
  }
  return wanted;
}

}  // namespace

void check_against(const StateDict& state_dict, const StateDict& reference, bool allow_partial,
                   const Runtime& runtime, Findings& findings) {
  const Findings of_reference = check_structure(reference, runtime);
  if (reference.incomplete() && of_reference.has_errors()) {
    throw_unreadable_reference(reference, DamagedError(of_reference.listed()));
  }
  // A lost file has been reported already, and its keys need not each be reported as missing.
  const bool is_damaged = findings.has_errors();
  if (state_dict.incomplete() && is_damaged) return;

  // The job has a dict where an old reference has an object, and asks for the keys in that dict.
  std::optional<Flattened> flattened;
  GroupsOfOptimizers wanted_groups;
  try {
    flattened.emplace(reference, state_dict, runtime);
    wanted_groups = read_listed_groups(reference, runtime);
  } catch (const DamagedError& damage) {
    throw_unreadable_reference(reference, damage);
  }
  const std::vector<Entry> wanted = wanted_entries(state_dict, flattened->state_dict());
  findings.add(make_load_plan(state_dict, wanted, allow_partial).findings);
  if (wanted_groups.empty() || is_damaged || !runtime.team->leads()) return;
  try {
    check_groups_match(read_listed_groups(state_dict, runtime), wanted_groups, findings);
  } catch (const DamagedError& damage) {
    for (const Finding& finding : damage.findings()) findings.add(finding);
  }
}

}  // namespace shardkit
