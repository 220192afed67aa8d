/// The state dict: the entries of one part of a checkpoint. Every format translates to and from it.
///
/// A tensor is a list of chunks. A chunk is a box of the tensor, the rank that owns it, and a
/// strided view of a record. Many chunks may share a record, so unflattening an optimizer's flat
/// arrays makes new views and moves no data.
///
/// A state dict never changes. A transform returns a new one that shares the old one's files,
/// records and views.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "lib/base/errors.hpp"
#include "lib/base/huge_pages.hpp"
#include "lib/base/position_index.hpp"
#include "lib/state_dict/computation.hpp"
#include "lib/state_dict/entry.hpp"
#include "lib/state_dict/origin.hpp"
#include "lib/state_dict/repeated.hpp"

namespace shardkit {

/// A numbered list that only grows. A copy shares the items so far, and then grows by itself.
template <class T>
class SharedTable {
 public:
  [[nodiscard]] size_t size() const { return size_; }

  const T& operator[](size_t number) const {
    const Block* block = &blocks_.back();
    while (number < block->first) --block;
    return (*block->items)[number - block->first];
  }

  /// Returns the item's number.
  uint32_t add(T item) {
    own_items().push_back(std::move(item));
    ++size_;
    return static_cast<uint32_t>(size_ - 1);
  }

  /// Makes room for the first `count` items, if there are none yet.
  void reserve(size_t count) {
    if (size_ == 0) reserve_huge(own_items(), count);
  }

 private:
  struct Block {
    size_t first = 0;
    std::shared_ptr<std::vector<T>> items;
  };

  /// A block that another table can see never changes, so new items then start a block.
  std::vector<T>& own_items() {
    if (blocks_.empty() || blocks_.back().items.use_count() > 1) {
      blocks_.push_back({size_, std::make_shared<std::vector<T>>()});
    }
    return *blocks_.back().items;
  }

  std::vector<Block> blocks_;
  size_t size_ = 0;
};

struct DataFile {
  std::string name;
  std::shared_ptr<const Readable> content;  ///< Null if the file is missing or its path is unsafe.
  /// True if `content` was put together in memory from ranges of the file called `name`, so that
  /// its offsets are not that file's.
  bool synthetic = false;
  uint32_t origin = 0;  ///< The position of the file's origin, which the builder sets.

  [[nodiscard]] bool is_sequential() const { return content && content->is_sequential(); }
};

/// Some entries, by their stored keys. With neither field set, it is the whole state dict.
struct KeyScope {
  std::vector<std::string> keys;
  /// For a file whose keys are known only by how they start.
  std::string prefix;

  [[nodiscard]] bool is_everything() const { return keys.empty() && prefix.empty(); }
  [[nodiscard]] bool covers(const Entry& entry) const;
};

/// A finding from opening the state dict. It comes with the entries that it concerns, so that a
/// selection can leave it out along with them.
struct IndexFinding {
  Finding finding;
  KeyScope scope;
};

/// Only a StateDictBuilder makes a StateDict, and nothing changes it afterwards. So its keys are
/// distinct, every record, view and file that it refers to exists, and no sum of its sizes
/// overflows.
struct StateDict {
 public:
  /// The folders or files that the entries come from. There is at least one, and the first gives
  /// the state dict its path.
  [[nodiscard]] std::span<const Origin> origins() const { return origins_; }
  [[nodiscard]] const Origin& origin() const { return origins_[0]; }
  [[nodiscard]] const std::string& path() const { return origin().path; }
  /// The origin of the entry's first record, or of its first input. An entry with no record gets
  /// the first origin.
  [[nodiscard]] const Origin& origin_of(const Entry& entry) const;
  /// Whether other state dicts are inputs of this one, so that a file's name alone is ambiguous.
  [[nodiscard]] bool has_several_origins() const { return origins_.size() > 1; }
  [[nodiscard]] std::optional<int> world_size() const { return origin().world_size; }
  [[nodiscard]] bool has_data() const;
  [[nodiscard]] bool is_remote() const;
  /// The longest latency of any origin's store.
  [[nodiscard]] Latency latency() const;
  /// Throws Error if a file that was opened has changed since.
  void require_unchanged() const;

  [[nodiscard]] std::span<const Entry> entries() const { return entries_; }
  /// Gives each entry whose role is unknown the one that `role_of` tells. Call it before the state
  /// dict is shared.
  void give_roles(const std::function<EntryRole(const Entry&)>& role_of) {
    for (Entry& entry : entries_) {
      if (entry.role == EntryRole::unknown) entry.role = role_of(entry);
    }
  }
  /// Gives each entry the agreement that `agreement_of` tells. Call it before the state dict is
  /// shared.
  void mark_agreements(const std::function<Agreement(const Entry&)>& agreement_of) {
    for (Entry& entry : entries_) entry.agreement = agreement_of(entry);
  }
  /// Returns null if there is no such key.
  [[nodiscard]] const Entry* find(std::string_view key) const;
  /// Throws Error, suggesting the nearest keys, if there is no such key.
  [[nodiscard]] const Entry& entry(const std::string& key) const;
  [[nodiscard]] bool has_entry_in(const KeyScope& scope) const;
  /// `entry` must be one of entries().
  [[nodiscard]] size_t position_of(const Entry& entry) const { return &entry - entries_.data(); }
  /// The dicts and lists that hold no entry. Each is listed after those inside it.
  [[nodiscard]] std::span<const EmptyContainer> empty_containers() const {
    return empty_containers_;
  }

  // Only a state dict that a reader made has these three. A transform leaves them behind.
  [[nodiscard]] std::span<const CounterCopy> counter_copies() const { return counter_copies_; }
  [[nodiscard]] std::span<const WorkingCopy> working_copies() const { return working_copies_; }
  /// What the files hold and no entry shows, such as padding. A job loads these records too, so
  /// they must be sound, but their values mean nothing.
  [[nodiscard]] std::span<const Entry> unlisted() const { return unlisted_; }

  [[nodiscard]] std::span<const IndexFinding> findings() const { return findings_; }
  /// True if one of the index files could not be read. A finding says which, and that explains any
  /// gaps.
  [[nodiscard]] bool incomplete() const { return incomplete_; }

  // The storage also has the files and records of entries that a transform has left out.
  [[nodiscard]] size_t file_count() const { return files_.size(); }
  [[nodiscard]] size_t record_count() const { return records_.size(); }
  [[nodiscard]] const DataFile& file(uint32_t number) const { return files_[number]; }
  /// Throws std::logic_error for kNone, which even a sound state dict has for an empty chunk.
  [[nodiscard]] const Record& record(uint32_t number) const {
    if (number == kNone) throw std::logic_error("a chunk that has no record is read");
    return records_[number];
  }
  /// How a record is computed. Returns null for a stored record, and for kNone.
  [[nodiscard]] const ComputedRecord* computed(uint32_t record) const {
    if (computed_depth_ == 0 || record == kNone) return nullptr;
    const uint32_t number = records_[record].computed;
    return number == kNone ? nullptr : &computed_[number];
  }
  /// The longest chain of computed records, each an input of the one before. 0 if there are none.
  [[nodiscard]] int computed_depth() const { return computed_depth_; }
  /// The inputs of the computed records that `entries` view, and their inputs in turn. Each is
  /// listed once, and after its own inputs.
  [[nodiscard]] std::vector<const Entry*> inputs_of(std::span<const Entry> entries) const;
  /// inputs_of(), and then `entries` themselves: all that reading them depends on.
  [[nodiscard]] std::vector<const Entry*> with_inputs(std::span<const Entry> entries) const;
  /// Whether any record is compressed with zstd.
  [[nodiscard]] bool has_zstd() const { return has_zstd_; }
  /// Whether any chunk has a view of its own.
  [[nodiscard]] bool has_views() const { return views_.size() > 0; }

  /// The file of a chunk that has a stored record.
  [[nodiscard]] const DataFile& file_of(const Chunk& chunk) const {
    const uint32_t number = record(chunk.record).file;
    if (number == kNone) throw std::logic_error("a computed record is in no file");
    return files_[number];
  }
  /// Where a chunk's elements lie in the tensor data of its record, whose header is `header`.
  [[nodiscard]] View view_of(const Chunk& chunk, const TensorHeader& header) const {
    View view = chunk.view == kNone ? header.view : views_[chunk.view];
    if (std::exchange(view.within_tensor_of, 0) > 0) view.offset += header.view.offset;
    return view;
  }
  /// The view of a chunk that has one of its own.
  [[nodiscard]] const View& own_view(const Chunk& chunk) const { return views_[chunk.view]; }
  /// Whether the record lies whole in a file that is there, under a codec that we can decode. For a
  /// computed one, whether all records of its inputs do.
  [[nodiscard]] bool can_read(uint32_t record) const;
  /// The stored length of a chunk's record, or 0 if it has none.
  [[nodiscard]] int64_t stored_bytes(const Chunk& chunk) const;
  /// Whether the record is stored, and in a file that is unpacked as it is read.
  [[nodiscard]] bool is_sequential(uint32_t record) const;
  /// Whether any chunk of the entry has a codec or is sequential. Inputs do not count.
  [[nodiscard]] bool is_compressed(const Entry& entry) const;

 private:
  friend class StateDictBuilder;
  StateDict() = default;

  std::vector<Origin> origins_;
  SharedTable<DataFile> files_;
  SharedTable<Record> records_;
  SharedTable<View> views_;
  SharedTable<ComputedRecord> computed_;
  int computed_depth_ = 0;
  bool has_zstd_ = false;

  std::vector<Entry> entries_;
  PositionIndex by_key_;
  std::vector<EmptyContainer> empty_containers_;
  std::vector<CounterCopy> counter_copies_;
  std::vector<WorkingCopy> working_copies_;
  std::vector<Entry> unlisted_;

  std::vector<IndexFinding> findings_;
  bool incomplete_ = false;
};

/// The keys of the entries that `matches` accepts.
[[nodiscard]] std::vector<std::string> keys_where(const StateDict& state_dict,
                                                  const std::function<bool(const Entry&)>& matches);

/// A hint for a key or glob that matches nothing: how to name the keys beneath it if there are any,
/// or else the nearest keys. It starts with a semicolon, or is empty.
[[nodiscard]] std::string hint_for_unmatched(const StateDict& state_dict, const std::string& glob);

}  // namespace shardkit
