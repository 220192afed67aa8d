#include "lib/state_dict/state_dict.hpp"

#include <algorithm>
#include <unordered_set>

#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"

namespace shardkit {
namespace {

void list_inputs(const StateDict& state_dict, const Entry& entry,
                 std::unordered_set<const ComputedRecord*>& seen,
                 std::vector<const Entry*>& inputs) {
  for_each_copy(entry, [&](ChunkRef copy) {
    const ComputedRecord* computed = state_dict.computed(copy.chunk().record);
    if (computed == nullptr || !seen.insert(computed).second) return;
    for (const Entry& input : computed->inputs) {
      list_inputs(state_dict, input, seen, inputs);
      inputs.push_back(&input);
    }
  });
}

}  // namespace

bool KeyScope::covers(const Entry& entry) const {
  if (!prefix.empty()) return entry.stored_key().starts_with(prefix);
  return keys.empty() || std::find(keys.begin(), keys.end(), entry.stored_key()) != keys.end();
}

const Origin& StateDict::origin_of(const Entry& entry) const {
  for (const Chunk& chunk : entry.chunks()) {
    if (chunk.record == kNone) continue;
    const ComputedRecord* made = computed(chunk.record);
    if (made == nullptr) return origins_[file_of(chunk).origin];
    if (!made->inputs.empty()) return origin_of(made->inputs[0]);
  }
  return origin();
}

bool StateDict::has_data() const {
  return std::all_of(origins_.begin(), origins_.end(),
                     [](const Origin& one) { return one.has_data; });
}

bool StateDict::is_remote() const {
  return std::any_of(origins_.begin(), origins_.end(),
                     [](const Origin& one) { return one.folder.store().is_remote(); });
}

Latency StateDict::latency() const {
  Latency longest = Latency::memory;
  for (const Origin& one : origins_) longest = std::max(longest, one.folder.requests().latency);
  return longest;
}

void StateDict::require_unchanged() const {
  for (const Origin& one : origins_) {
    if (!one.is_single_file) {
      one.folder.store().require_unchanged();
      continue;
    }
    for (const std::string& name : one.index_files) {
      one.folder.store().require_file_unchanged(one.folder.path_of(name));
    }
  }
}

const Entry* StateDict::find(std::string_view key) const {
  const std::optional<size_t> position =
      by_key_.find(hash_text(key), [&](size_t other) { return entries_[other].key == key; });
  return position ? &entries_[*position] : nullptr;
}

const Entry& StateDict::entry(const std::string& key) const {
  if (const Entry* found = find(key)) return *found;
  throw_cannot_run("{} has no key {}{}", printable(path()), quote(key),
                   hint_for_unmatched(*this, key));
}

bool StateDict::has_entry_in(const KeyScope& scope) const {
  return std::any_of(entries_.begin(), entries_.end(),
                     [&](const Entry& one) { return scope.covers(one); });
}

std::vector<const Entry*> StateDict::inputs_of(std::span<const Entry> entries) const {
  std::vector<const Entry*> inputs;
  if (computed_depth_ == 0) return inputs;
  std::unordered_set<const ComputedRecord*> seen;
  for (const Entry& entry : entries) list_inputs(*this, entry, seen, inputs);
  return inputs;
}

std::vector<const Entry*> StateDict::with_inputs(std::span<const Entry> entries) const {
  std::vector<const Entry*> all = inputs_of(entries);
  all.reserve(all.size() + entries.size());
  for (const Entry& entry : entries) all.push_back(&entry);
  return all;
}

bool StateDict::can_read(uint32_t record) const {
  if (record == kNone) return false;
  if (const ComputedRecord* made = computed(record)) return made->inputs_can_be_read;
  const Record& where = records_[record];
  const DataFile& file = files_[where.file];
  return where.codec != Codec::unknown && file.content &&
         range_within(where.stored, file.content->size());
}

int64_t StateDict::stored_bytes(const Chunk& chunk) const {
  return chunk.record == kNone ? 0 : records_[chunk.record].stored.length;
}

bool StateDict::is_sequential(uint32_t record) const {
  if (record == kNone || records_[record].file == kNone) return false;
  return files_[records_[record].file].is_sequential();
}

bool StateDict::is_compressed(const Entry& entry) const {
  return std::any_of(entry.chunks().begin(), entry.chunks().end(), [&](const Chunk& chunk) {
    return chunk.record != kNone &&
           (records_[chunk.record].codec != Codec::none || is_sequential(chunk.record));
  });
}

std::vector<std::string> keys_where(const StateDict& state_dict,
                                    const std::function<bool(const Entry&)>& matches) {
  std::vector<std::string> keys;
  for (const Entry& entry : state_dict.entries()) {
    if (matches(entry)) keys.push_back(entry.key);
  }
  return keys;
}

std::string hint_for_unmatched(const StateDict& state_dict, const std::string& glob) {
  std::vector<std::string_view> keys;
  for (const Entry& entry : state_dict.entries()) {
    if (std::string hint = subtree_hint(glob, entry.key); !hint.empty()) return hint;
    keys.push_back(entry.key);
  }
  if (std::string hint = has_wildcards(glob) ? "" : did_you_mean(glob, keys); !hint.empty()) {
    return hint;
  }
  // That finding tells why an optimizer's state does not have its usual keys.
  for (const IndexFinding& found : state_dict.findings()) {
    if (has_code(found.finding, Code::megatron_optimizer)) return "; " + found.finding.message;
  }
  return "";
}

}  // namespace shardkit
