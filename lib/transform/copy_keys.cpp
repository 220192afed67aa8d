#include "lib/transform/copy_keys.hpp"

#include <algorithm>

#include "lib/base/limits.hpp"
#include "lib/base/text.hpp"
#include "lib/state_dict/builder.hpp"
#include "lib/transform/rename.hpp"

namespace shardkit {
namespace {

/// How many of the dicts and lists on `path` would also hold `key`.
size_t count_shared_containers(const NestingPath& path, std::string_view key) {
  size_t count = 0;
  while (count + 1 < path.size() && key.starts_with(path[count].text() + ".")) {
    key.remove_prefix(path[count].text().size() + 1);
    ++count;
  }
  return count;
}

/// A copy goes into the innermost dict or list that its key names. Beneath that, it is nested as
/// the original is.
NestingPath path_of_copy(const StateDict& all, const Entry& original, const std::string& key) {
  NestingPath model = original.unpack_path();
  if (model.empty()) return model;
  size_t deepest = count_shared_containers(model, key);
  for (const Entry& entry : all.entries()) {
    const NestingPath path = entry.unpack_path();
    const size_t shared = count_shared_containers(path, key);
    if (shared <= deepest) continue;
    deepest = shared;
    model.assign(path.begin(), path.begin() + static_cast<std::ptrdiff_t>(shared) + 1);
  }
  return keep_ends_of_path(model, key);
}

/// Throws if the copy's path lies inside another entry's, or the reverse. PyTorch would let one of
/// the two replace the other when it nests them again.
void require_own_place(const StateDict& state_dict, const Entry& copy) {
  const NestingPath path = copy.unpack_path();
  if (path.empty()) return;
  for (const Entry& entry : state_dict.entries()) {
    const NestingPath other = entry.unpack_path();
    const auto [end, other_end] =
        std::ranges::mismatch(path, other, {}, &PathStep::text, &PathStep::text);
    if (other.empty() || (end != path.end() && other_end != other.end())) continue;
    throw_cannot_run("--copy cannot add {}, since it and {} would lie one inside the other",
                     quote(copy.key), quote(entry.key));
  }
}

}  // namespace

CopyRule parse_copy_rule(const std::string& text) {
  const std::vector<std::string> halves = split(text, '=');
  if (halves.size() != 2 || halves[0].empty() || halves[1].empty()) {
    throw_cannot_run("--copy takes KEY=NEW_KEY, not {}", quote(text));
  }
  require_key_length(halves[1].size());
  return {halves[0], halves[1]};
}

StateDict copy_entry(const StateDict& all, const Entry& original, const StateDict& selected,
                     const std::string& new_key) {
  if (selected.find(new_key) != nullptr) {
    throw_cannot_run(
        "--copy cannot add {}, which is there already; to replace it, --exclude it too",
        quote(new_key));
  }
  Entry copy = original.copied_to(new_key, path_of_copy(all, original, new_key));
  require_own_place(selected, copy);
  StateDictBuilder builder = StateDictBuilder::sharing_storage_of(selected);
  builder.keep_findings_of(selected);
  for (const Entry& entry : selected.entries()) builder.add_entry(entry);
  builder.add_entry(std::move(copy));
  if (selected.find(original.key) == nullptr) {
    // The findings about the original were left out with it.
    for (const IndexFinding& found : all.findings()) {
      if (!found.scope.is_everything() && found.scope.covers(original)) {
        builder.report(found.finding, {.keys = {new_key}});
      }
    }
  }
  return std::move(builder).finish();
}

}  // namespace shardkit
