#include "lib/compare/flattened.hpp"

#include <algorithm>
#include <set>

#include "lib/state_dict/builder.hpp"

namespace shardkit {
namespace {

/// The keys of a state dict, for asking what lies beneath one.
class KeyTree {
 public:
  explicit KeyTree(const StateDict& state_dict) {
    for (const Entry& entry : state_dict.entries()) keys_.insert(entry.key);
    for (const EmptyContainer& empty : state_dict.empty_containers()) {
      keys_.insert(join_path(empty.path) + ".");
    }
  }

  [[nodiscard]] bool has_container(const std::string& key) const {
    const std::string prefix = key + ".";
    const auto next = keys_.lower_bound(prefix);
    return next != keys_.end() && next->starts_with(prefix);
  }

 private:
  std::set<std::string> keys_;
};

bool is_one_whole_record(const StateDict& state_dict, const Entry& entry) {
  if (entry.unusable() || entry.chunks().size() != 1) return false;
  const Chunk& chunk = entry.chunks()[0];
  return state_dict.can_read(chunk.record) && !state_dict.record(chunk.record).bare &&
         chunk.view == kNone && same_dims(entry.boxes()[0].sizes(), entry.shape);
}

/// The objects where `other` has a container, and the entries that only one side calls a tensor.
std::set<const Entry*> entries_to_flatten(const StateDict& source, const StateDict& other) {
  std::set<const Entry*> chosen;
  std::vector<const Entry*> unmatched;
  for (const Entry& entry : source.entries()) {
    if (!is_one_whole_record(source, entry)) continue;
    const Entry* match = other.find(entry.key);
    if (match != nullptr && match->is_tensor != entry.is_tensor) chosen.insert(&entry);
    if (match == nullptr && !entry.is_tensor) unmatched.push_back(&entry);
  }
  if (chosen.empty() && unmatched.empty()) return chosen;
  const KeyTree theirs(other);
  for (const Entry* entry : unmatched) {
    if (theirs.has_container(entry->key)) chosen.insert(entry);
  }
  // The parts of an entry could otherwise get keys that are taken.
  const KeyTree ours(source);
  std::erase_if(chosen, [&](const Entry* entry) { return ours.has_container(entry->key); });
  return chosen;
}

void add_parts(StateDictBuilder& builder, const StateDict& parts) {
  const AdoptedStorage adopted = builder.adopt_storage_of(parts);
  for (const Entry& entry : parts.entries()) builder.add_entry(adopted.renumbered(entry));
  for (const EmptyContainer& empty : parts.empty_containers()) builder.add_empty_container(empty);
}

}  // namespace

Flattened::Flattened(const StateDict& source, const StateDict& other, Runtime runtime)
    : original_(source), runtime_(std::move(runtime)) {
  const std::set<const Entry*> chosen = entries_to_flatten(source, other);
  if (chosen.empty()) return;
  source_.emplace(source, runtime_);
  reader_.emplace(*source_);
  StateDictBuilder builder = StateDictBuilder::sharing_storage_of(source);
  for (const Entry& entry : source.entries()) {
    const std::optional<StateDict> parts =
        chosen.contains(&entry) ? flatten_entry(entry, *reader_) : std::nullopt;
    if (parts) {
      add_parts(builder, *parts);
    } else {
      builder.add_entry(entry);
    }
  }
  result_ = std::move(builder).finish();
}

std::optional<StateDict> flatten_entry(const Entry& entry, RecordReader& reader) {
  const StateDict& source = reader.source().state_dict();
  if (!is_one_whole_record(source, entry)) return std::nullopt;
  const ChunkRef chunk{&entry, 0};
  RecordParser& parser = reader.parser_of(chunk);
  DataFile record{.name = source.file_of(chunk.chunk()).name, .synthetic = true};
  with_file_context(source, chunk, [&] {
    // None of the record is kept in memory, since any number of records may be open at once.
    record.content = reader.plain(chunk, /*memory_bytes=*/0);
    reader.verify(chunk.chunk().record, *record.content,
                  parser.read_contents(*record.content).members);
  });
  const Origin& origin = source.origin_of(entry);
  StateDictBuilder builder(
      {.path = origin.path, .folder = origin.folder, .make_parser = origin.make_parser});
  // The object may hold itself, or two of its parts would get one key. It is sound all the same.
  if (refusal_of([&] { parser.add_flattened(builder, record, {entry.key}); })) return std::nullopt;
  StateDict parts = std::move(builder).finish();
  if (!parts.findings().empty()) return std::nullopt;
  return parts;
}

}  // namespace shardkit
