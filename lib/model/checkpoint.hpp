/// The one model that every format translates to and from.
#pragma once

#include <functional>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <variant>
#include <vector>

#include "lib/geometry/box.hpp"
#include "lib/io/store.hpp"
#include "lib/model/record.hpp"

namespace shardkit {

constexpr uint32_t kNone = std::numeric_limits<uint32_t>::max();

/// Who holds one box of an entry, and where its bytes are.
struct Chunk {
  int rank = 0;
  uint32_t record = kNone;  ///< None in a plan, and where the index has lost it.
  uint32_t view = kNone;    ///< None if the record's own header gives it.
};

/// A further copy of a chunk, stored by another rank.
struct Replica {
  uint32_t of = 0;
  Chunk chunk;
};

/// The way to an entry through nested dicts (by name) and lists (by position).
using PathStep = std::variant<std::string, int64_t>;
using NestingPath = std::vector<PathStep>;

/// A dict or list of the source with no entry anywhere in it, such as the state of plain SGD.
struct EmptyContainer {
  NestingPath path;
  bool is_list = false;
  bool has_integer_key = false;  ///< As Entry::integer_steps, for its last step.
};

/// An object has one chunk, whose box has no dims.
struct Entry : EntryInfo {
  BoxList boxes;
  std::vector<Chunk> chunks;  ///< One for each box.
  std::vector<Replica> replicas;
  NestingPath path;  ///< Empty if the source records no nesting.
  /// The steps of `path` that name a dict's item by an integer, which a path spells as text.
  std::vector<size_t> integer_steps;
  std::string stored_key;  ///< `key` before any renaming.
  /// The dim that the source is known to be split on, where its boxes would mislead.
  std::optional<size_t> split_dim;
  std::optional<Quantization> quantization;  ///< Of bare records.
  /// A flat piece from each rank, end to end, with whatever padding that job needed.
  bool joined_from_ranks = false;
  bool unwrapped = false;  ///< Of bare records: as TensorHeader::unwrapped.
  bool requires_grad = false;
  bool pin_memory = false;
  /// Its index is at fault, as a finding says, so its boxes are not to be judged or used.
  bool unusable = false;

  void add_chunk(BoxView box, Chunk chunk) {
    boxes.push_back(box);
    chunks.push_back(chunk);
  }

  /// Of the whole tensor; 0 for an object.
  [[nodiscard]] int64_t tensor_bytes() const;
  [[nodiscard]] int64_t box_bytes(BoxView box) const;
};

[[nodiscard]] Entry make_entry(EntryInfo info);

/// "float32 [4, 2]", or "an object".
[[nodiscard]] std::string describe_entry(const EntryInfo& entry);

/// One stored copy of one chunk. An entry's chunks come first, then its replicas.
struct ChunkRef {
  const Entry* entry = nullptr;
  uint32_t copy = 0;

  [[nodiscard]] bool is_replica() const { return copy >= entry->chunks.size(); }
  [[nodiscard]] const Replica& replica() const {
    return entry->replicas[copy - entry->chunks.size()];
  }
  [[nodiscard]] const Chunk& chunk() const {
    return is_replica() ? replica().chunk : entry->chunks[copy];
  }
  [[nodiscard]] BoxView box() const { return entry->boxes[is_replica() ? replica().of : copy]; }
};

template <class Visit>
void for_each_copy(const Entry& entry, const Visit& visit) {
  const size_t count = entry.chunks.size() + entry.replicas.size();
  for (uint32_t copy = 0; copy < count; ++copy) visit(ChunkRef{&entry, copy});
}

struct DataFile {
  std::string name;
  std::shared_ptr<const Readable> content;  ///< Null if it is missing or its path is unsafe.
  /// Made up in memory from parts of the file called `name`, so its offsets are not that file's.
  bool synthetic = false;
};

/// Something that opening the checkpoint found.
struct IndexFinding {
  Finding finding;
  /// The stored keys that it concerns; none if it concerns the whole checkpoint.
  std::vector<std::string> keys;
};

/// What a format keeps for its own writer, beyond the model.
class Carried {
 public:
  virtual ~Carried() = default;
};

struct Checkpoint {
  std::string format;
  std::string likely_writer;
  std::string path;  ///< Of the folder, or of the one file.
  Folder folder;
  std::optional<int> world_size;
  /// How many threads may read and check its index.
  int index_threads = 1;

  std::vector<Entry> entries;
  std::vector<EmptyContainer> empty_containers;  ///< Each after those inside it.
  std::vector<Record> records;
  std::vector<View> views;
  std::vector<DataFile> files;
  std::vector<IndexFinding> findings;

  /// Whether a file beneath `folder` is not the format's own, and so belongs in a rewrite.
  /// Unset if the checkpoint is a single file.
  std::function<bool(const std::string& name)> is_side_file;
  std::unique_ptr<RecordParser> (*make_parser)() = nullptr;
  std::shared_ptr<const Carried> carried;
  /// A plan file has boxes and owners but no records.
  bool has_data = true;
  /// A file that describes it could not be read, as a finding says. Gaps are then no news.
  bool incomplete = false;

  uint32_t add_file(DataFile file);
  uint32_t add_record(const Record& record);
  uint32_t add_view(View view);
  /// Adds a finding that concerns its key, or the whole checkpoint if it has none.
  void report(Finding finding);
  /// Adds `entry`, marked unusable and reported if its sizes are past the limits.
  Entry& add_entry(Entry entry);

  /// Whether the record lies whole in a file that is there, under a codec that we have.
  [[nodiscard]] bool can_read(uint32_t record) const;
  /// The stored length of a chunk's record, or 0 if it has none.
  [[nodiscard]] int64_t stored_bytes(const Chunk& chunk) const;
  /// Whether any chunk of the entry is.
  [[nodiscard]] bool is_compressed(const Entry& entry) const;
  /// The file of a chunk that has a record.
  [[nodiscard]] const DataFile& file_of(const Chunk& chunk) const {
    return files[records[chunk.record].file];
  }
  /// Of one of `entries`.
  [[nodiscard]] size_t position_of(const Entry& entry) const { return &entry - entries.data(); }
  /// Throws, suggesting the nearest keys, if there is none.
  [[nodiscard]] const Entry& entry(const std::string& key) const;
};

using EntriesByKey = std::unordered_map<std::string_view, const Entry*>;
[[nodiscard]] EntriesByKey entries_by_key(const std::vector<Entry>& entries);

/// The keys of the entries that `matches` accepts.
[[nodiscard]] std::vector<std::string> keys_where(const Checkpoint& checkpoint,
                                                  const std::function<bool(const Entry&)>& matches);

/// The key that DCP makes of a path.
[[nodiscard]] std::string join_path(const NestingPath& path);

/// The entry's path, or just its key if the source records none.
[[nodiscard]] NestingPath path_or_key(const Entry& entry);

}  // namespace shardkit
