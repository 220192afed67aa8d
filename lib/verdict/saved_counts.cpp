#include "lib/verdict/saved_counts.hpp"

#include "lib/base/json.hpp"
#include "lib/base/limits.hpp"
#include "lib/base/text.hpp"
#include "lib/read/previews.hpp"

namespace shardkit {

void add_saved_counts(const Checkpoint& step, const Runtime& runtime, SavedCounts& counts) {
  const Inventory& inventory = step.inventory();
  for (const Part& part : inventory.parts) {
    if (part.kind != PartKind::ordinary || part.role == PartRole::optimizer) continue;
    const std::shared_ptr<const StateDict> stored = step.stored(part).stored;
    if (!stored) continue;
    for (const std::string& key : frameworks().words(WordList::step_key)) {
      std::string text = value_as_text(*stored, key, runtime).value_or("");
      if (text.ends_with(".0")) text.resize(text.size() - 2);
      if (const auto count = parse_integer(text)) counts.emplace(key, *count);
    }
  }
  for (const StepFile& file : inventory.files) {
    if (!file.name.ends_with(".json") || file.name != name_of(file.name) ||
        frameworks().says_training_state(file.name) == nullptr) {
      continue;
    }
    counts.merge(find_integer_members(
        read_head(*inventory.folder.open_existing(file.name), limits::kJsonBytes)));
  }
}

bool counts_more(const SavedCounts& a, const SavedCounts& b) {
  for (const std::string& key : frameworks().words(WordList::step_key)) {
    if (a.contains(key) && b.contains(key)) return a.at(key) > b.at(key);
  }
  return false;
}

}  // namespace shardkit
