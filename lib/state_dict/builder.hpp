#pragma once

#include <map>
#include <string>
#include <utility>

#include "lib/state_dict/state_dict.hpp"

namespace shardkit {

/// Whether a tensor's sizes are not negative, and keep it within the limit of bytes.
[[nodiscard]] bool has_sane_size(const EntryInfo& tensor);

/// Where the records and views of one state dict have come to lie in another.
struct AdoptedStorage {
  uint32_t first_record = 0;
  uint32_t first_view = 0;

  /// Renumbers an entry of the adopted state dict, so that it refers to the adopted storage.
  [[nodiscard]] Entry renumbered(Entry entry) const;
  [[nodiscard]] Chunk renumbered(Chunk chunk) const;
};

/// The one way to make a StateDict. What a file gets wrong becomes a finding or a Fault; what a
/// caller gets wrong, such as a chunk whose record was never added, throws std::logic_error.
class StateDictBuilder {
 public:
  /// The first call must be add_origin().
  StateDictBuilder() = default;
  explicit StateDictBuilder(Origin origin);

  /// Starts a transform. The builder has all that `source` has but its entries, its findings and
  /// what its files repeat. It shares the storage, so chunks of `source` stay valid.
  [[nodiscard]] static StateDictBuilder sharing_storage_of(const StateDict& source);

  /// Starts from all that `source` has, as its reader left it.
  [[nodiscard]] static StateDictBuilder revising(const StateDict& source);

  /// The files that are added from now on belong to `origin`.
  void add_origin(Origin origin);
  /// The latest origin, for its reader to fill in.
  [[nodiscard]] Origin& origin() { return state_dict_.origins_.back(); }
  [[nodiscard]] const Origin& origin() const { return state_dict_.origins_.back(); }
  /// The origin that gives the state dict its path.
  [[nodiscard]] Origin& first_origin() { return state_dict_.origins_.front(); }
  /// What has been added so far. References into it are valid until the next change.
  [[nodiscard]] const StateDict& so_far() const { return state_dict_; }

  /// The entries that have been added since the latest origin was.
  [[nodiscard]] std::span<const Entry> entries_of_origin() const {
    return state_dict_.entries().subspan(first_entry_of_origin_);
  }

  /// Adds the origins, files, records and views of `other`, but none of its entries.
  AdoptedStorage adopt_storage_of(const StateDict& other);
  /// The same, but its files become those of the latest origin, with `prefix` before their names.
  AdoptedStorage merge_storage_of(const StateDict& other, const std::string& prefix);

  // Each of these returns the number by which records and chunks refer to what it added.
  uint32_t add_file(DataFile file);
  uint32_t add_file(DataFile file, uint32_t origin);
  uint32_t add_record(const Record& record);
  /// Adds a computed record. A chunk in it must have the record's dtype and a view of its own.
  uint32_t add_computed(ComputedRecord record);
  uint32_t add_view(View view);
  void reserve_records(size_t count) { state_dict_.records_.reserve(count); }
  void reserve_entries(size_t count);

  /// Adds an entry and returns its position. Throws Error if its key is taken. If its size is past
  /// the limits, that is reported and it is marked unusable.
  size_t add_entry(Entry entry);
  void add_entries(std::vector<Entry> entries);
  /// Leaves the builder without entries, for those of another form to be added.
  [[nodiscard]] std::vector<Entry> take_entries();
  /// Puts an entry in the place of the one with its key.
  void replace_entry(Entry entry);
  void add_empty_container(EmptyContainer container);
  /// Replaces the empty containers that a transform took over from its source.
  void set_empty_containers(std::vector<EmptyContainer> containers) {
    state_dict_.empty_containers_ = std::move(containers);
  }

  /// Serves formats in which several files each describe some chunks of an entry. Returns the
  /// position of the entry with this key, which is added without its chunks if it is new. If `file`
  /// disagrees with an earlier one on the dtype, shape or scale, that is reported and the entry is
  /// marked unusable.
  size_t declare(const Entry& entry, const std::string& file);
  /// What declare() would return for an entry that has no scale, if it has been declared just so
  /// before. That spares making the entry for every file.
  [[nodiscard]] std::optional<size_t> find_declared(const EntryInfo& entry) const;
  /// Adds a chunk to a declared entry. If the entry has that box already, the chunk becomes a
  /// replica.
  void add_chunk(size_t entry, BoxView box, Chunk chunk);

  /// Each of these states what a file stores beside the entries. The value of a counter is no NaN.
  void add_counter_copy(CounterCopy copy);
  void add_working_copy(WorkingCopy copy);
  void add_unlisted(Entry entry);
  /// Keeps the value unless it repeats the first of its key and kind. The first copy of an entry,
  /// on rank 0, is the entry itself.
  void add_keyless(KeylessValue value);

  /// Adds a finding that concerns its key, or the whole state dict if it has none.
  void report(Finding finding);
  void report(Finding finding, KeyScope scope);
  /// Takes back the findings of one code.
  void withdraw(Code code);
  /// Lets a transform keep each finding of `source`, with its scope.
  void keep_findings_of(const StateDict& source);
  /// Sets StateDict::incomplete(). The caller must have reported the reason.
  void mark_incomplete() { state_dict_.incomplete_ = true; }

  [[nodiscard]] StateDict finish() &&;

 private:
  /// Checks an entry that is to have this position, and indexes it.
  void admit(Entry& entry, size_t position);
  void check_entry(Entry& entry);
  void check_chunk(const Entry& entry, BoxView box, const Chunk& chunk) const;
  uint32_t append_record(const Record& record);
  /// Adds the records and views of `other`, whose files were the last to be added.
  AdoptedStorage adopt_records_of(const StateDict& other);
  void limit_total_size();
  void widen_empty_scopes();

  StateDict state_dict_;
  bool is_transform_ = false;
  size_t first_entry_of_origin_ = 0;
  struct DeclaredBox {
    uint32_t entry = 0;
    uint32_t chunk = 0;
  };
  std::vector<DeclaredBox> boxes_;  ///< The boxes that add_chunk() has added.
  PositionIndex by_box_;
  std::map<std::pair<std::string, KeylessKind>, std::string> first_keyless_digests_;
};

}  // namespace shardkit
