/// The per-chunk objects of a DCP index, taken into flat tables while the pickle is decoded, so
/// that an index of a million chunks never exists as a graph of objects.
#pragma once

#include <vector>

#include "formats/pickle/decode.hpp"
#include "lib/base/limits.hpp"
#include "lib/geometry/box.hpp"
#include "lib/state_dict/record.hpp"
#include "lib/state_dict/state_dict.hpp"

namespace shardkit::dcp {

/// Holds a table for each of the three kinds of object that an index has one of for each chunk.
/// Objects are recognised by their fields, so a framework's own classes do as well as PyTorch's.
class IndexRows final : public pickle::Condenser {
 public:
  /// A range in the table of numbers, which numbers() looks up.
  struct Numbers {
    uint32_t begin = 0;
    uint32_t count = 0;

    /// Stands for None, which an object's key has as its offsets. Those of a scalar are empty.
    static constexpr Numbers none() { return {kNone, 0}; }

    friend bool operator==(Numbers, Numbers) = default;
  };
  /// A string of the pickle, in half the room of a string_view.
  using Name = Numbers;
  /// A ChunkStorageMetadata.
  struct ChunkRow {
    Numbers offsets;
    Numbers sizes;
  };
  /// A MetadataIndex.
  struct KeyRow {
    Name key;
    Numbers offsets;
    int hint = -1;  ///< The chunk's likely position in its tensor's list; -1 if none is given.
  };
  /// A _StorageInfo.
  struct StorageRow {
    ByteRange bytes;
    Name file;
    Codec codec = Codec::none;
  };

  explicit IndexRows(std::string_view pickled);

  int64_t condense(pickle::Value object) override;

  // These three take a token from condense() or a whole object, and throw Fault on anything else.
  [[nodiscard]] ChunkRow chunk(pickle::Value value);
  [[nodiscard]] KeyRow key(pickle::Value value);
  [[nodiscard]] StorageRow storage(pickle::Value value);

  /// Frees the table of chunks; chunk() may not be called again.
  void free_chunk_rows() { chunks_ = std::vector<ChunkRow>(); }

  [[nodiscard]] std::string_view text(Name name) const {
    return pickled_.substr(name.begin, name.count);
  }

  /// The result is valid until the next row is read.
  [[nodiscard]] Dims numbers(Numbers range) const {
    return Dims(numbers_).subspan(range.begin, range.count);
  }

 private:
  /// A token is the number of its row times kTableCount, plus its table.
  enum Table : int64_t { kChunks, kKeys, kStorages, kTableCount };

  /// Stores the numbers of `shape` and updates `latest`, unless they equal those of `latest`, which
  /// is then returned. That saves much room, since neighbouring chunks mostly have the same sizes
  /// and the records of one rank the same offsets.
  Numbers add_numbers(pickle::Value shape, Numbers& latest);
  [[nodiscard]] Name name_in_pickle(pickle::Value text) const;

  template <class Row>
  static const Row& look_up(pickle::Value token, Table table, const std::vector<Row>& rows);
  template <class Row>
  static int64_t store_row(Row row, Table table, std::vector<Row>& rows);

  std::string_view pickled_;
  std::vector<int64_t> numbers_;
  Numbers latest_offsets_;
  Numbers latest_sizes_;
  std::vector<ChunkRow> chunks_;
  std::vector<KeyRow> keys_;
  std::vector<StorageRow> storages_;
  WorkBudget budget_;
  bool stopped_condensing_ = false;
};

/// A record, and what the index says about which chunk it holds.
struct PlacedRecord {
  IndexRows::Numbers offsets;
  /// The chunk's likely position in its tensor's list; -1 if none is given.
  int hint = -1;
  int rank = 0;
  uint32_t record = 0;
};

/// Gives each chunk of the entry the record that PyTorch's reader would find for it.
void attach_records(Entry& entry, std::span<const PlacedRecord> records, const IndexRows& rows);

}  // namespace shardkit::dcp
