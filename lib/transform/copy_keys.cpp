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

StateDict copy_entries(const StateDict& all, const StateDict& selected,
                       std::span<const std::string> rules) {
  StateDictBuilder builder = StateDictBuilder::sharing_storage_of(selected);
  builder.keep_findings_of(selected);
  for (const Entry& entry : selected.entries()) builder.add_entry(entry);
  for (const std::string& text : rules) {
    const auto [key, new_key] = parse_copy_rule(text);
    const Entry* original = all.find(key);
    if (original == nullptr) continue;
    if (builder.so_far().find(new_key) != nullptr) {
      throw_cannot_run(
          "--copy cannot add {}, which is there already; to replace it, --exclude it too",
          quote(new_key));
    }
    Entry copy = original->copied_to(new_key, path_of_copy(all, *original, new_key));
    require_own_place(builder.so_far(), copy);
    copy.set_copy_of(original->stored_key());
    builder.add_entry(std::move(copy));
    if (selected.find(key) != nullptr) continue;
    // The findings about the original were left out with it.
    for (const IndexFinding& found : all.findings()) {
      if (!found.scope.is_everything() && found.scope.covers(*original)) {
        builder.report(found.finding, {.keys = {new_key}});
      }
    }
  }
  return std::move(builder).finish();
}

void require_keys_to_copy(std::span<const StateDict* const> state_dicts,
                          std::span<const std::string> rules) {
  for (const std::string& text : rules) {
    const std::string key = parse_copy_rule(text).key;
    const auto may_have_it = [&](const StateDict* one) {
      return one->incomplete() || one->find(key) != nullptr;
    };
    if (std::ranges::any_of(state_dicts, may_have_it)) continue;
    throw_cannot_run("--copy {} matches no key{}", quote(key),
                     hint_for_unmatched(*state_dicts[0], key));
  }
}

}  // namespace shardkit
