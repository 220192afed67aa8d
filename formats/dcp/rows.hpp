#pragma once

#include <vector>

#include "formats/pickle/decode.hpp"
#include "lib/base/limits.hpp"
#include "lib/geometry/box.hpp"
#include "lib/state_dict/record.hpp"

namespace shardkit::dcp {

/// The three kinds of object that an index has one of for each chunk, as rows of flat tables.
/// Objects are recognised by their fields, so a framework's own classes do as well as PyTorch's.
class IndexRows final : public pickle::Condenser {
 public:
  /// A run of the table of numbers, which numbers() looks up.
  struct Numbers {
    uint32_t begin = 0;
    uint32_t count = 0;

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
    int hint = -1;  ///< Where the chunk probably is in its tensor's list; -1 if it does not say.
  };
  /// A _StorageInfo.
  struct StorageRow {
    ByteRange bytes;
    Name file;
    Codec codec = Codec::none;
  };

  explicit IndexRows(std::string_view pickled);

  int64_t condense(pickle::Value object) override;

  // Each takes a token or a whole object, and throws Fault on anything else.
  [[nodiscard]] ChunkRow chunk(pickle::Value value);
  [[nodiscard]] KeyRow key(pickle::Value value);
  [[nodiscard]] StorageRow storage(pickle::Value value);

  /// Frees the table of chunks; chunk() may not be called again.
  void forget_chunks() { chunks_ = std::vector<ChunkRow>(); }

  [[nodiscard]] std::string_view text(Name name) const {
    return pickled_.substr(name.begin, name.count);
  }

  /// Valid until the next row is read.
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
  bool gave_up_ = false;
};

}  // namespace shardkit::dcp
