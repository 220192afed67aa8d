#include "lib/transform/copy_keys.hpp"

#include <algorithm>

#include "lib/model/builder.hpp"
#include "lib/support/limits.hpp"
#include "lib/text/format.hpp"
#include "lib/transform/rename.hpp"

namespace shardkit {

CopyRule parse_copy_rule(const std::string& text) {
  const std::vector<std::string> halves = split(text, '=');
  if (halves.size() != 2 || halves[0].empty() || halves[1].empty()) {
    throw_cannot_run("--copy takes KEY=NEW_KEY, not {}", quote(text));
  }
  require_key_length(halves[1].size());
  return {halves[0], halves[1]};
}

Checkpoint copy_entries(const Checkpoint& all, const Checkpoint& selected,
                        std::span<const std::string> rules) {
  CheckpointBuilder builder = CheckpointBuilder::sharing_storage_of(selected);
  for (const IndexFinding& found : selected.findings()) builder.report(found.finding, found.scope);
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
    const NestingPath path = original->unpack_path();
    Entry copy =
        original->copied_to(new_key, path.empty() ? path : keep_ends_of_path(path, new_key));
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

void require_keys_to_copy(std::span<const Checkpoint* const> checkpoints,
                          std::span<const std::string> rules) {
  for (const std::string& text : rules) {
    const std::string key = parse_copy_rule(text).key;
    const auto may_have_it = [&](const Checkpoint* one) {
      return one->incomplete() || one->find(key) != nullptr;
    };
    if (std::ranges::any_of(checkpoints, may_have_it)) continue;
    throw_cannot_run("--copy {} matches no key{}", quote(key),
                     hint_for_unmatched(*checkpoints[0], key));
  }
}

}  // namespace shardkit
