#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "lib/io/file.hpp"
#include "lib/io/read_ahead.hpp"
#include "lib/read/compressed_records.hpp"
#include "lib/read/record_parser.hpp"
#include "lib/read/source.hpp"

namespace shardkit {

/// One thread's access to the bytes and headers of records. Damage throws Fault.
class RecordReader {
 public:
  explicit RecordReader(Source& source);

  [[nodiscard]] Source& source() const { return source_; }
  /// The parser of the origin that the chunk's record comes from.
  [[nodiscard]] RecordParser& parser_of(ChunkRef chunk);

  /// Reads as many of `records`, and of the headers of the records in `headers`, as fit a band.
  /// This ends the life of every Slice that stored() gave before. Returns what is left of the band,
  /// which the caller may use until the next call.
  std::span<char> read_ahead(std::span<const uint32_t> records,
                             std::span<const uint32_t> headers = {});

  /// A record's stored bytes, from memory if it was read ahead.
  [[nodiscard]] Slice stored(uint32_t record) const;

  /// A record's plain bytes, which outlive read_ahead(). They are in memory if they fit
  /// `memory_bytes`; else a compressed record is unpacked into scratch space, until drop_scratch().
  [[nodiscard]] std::unique_ptr<Readable> plain(ChunkRef chunk, int64_t memory_bytes);
  void drop_scratch() { scratch_.resize(0); }

  /// Gives `take` the plain bytes of a compressed record, a block at a time.
  void decompress(ChunkRef chunk, const std::function<void(std::string_view)>& take);

  /// A stream at the start of a compressed record. Give it back when done, to be used again.
  [[nodiscard]] std::unique_ptr<ZstdStream> open_stream(uint32_t record);
  void give_back(std::unique_ptr<ZstdStream> stream) { spare_stream_ = std::move(stream); }

  /// The header of a tensor chunk's record, checked against the index. Reads as little as it can,
  /// so the CRC of a large compressed record is left out.
  [[nodiscard]] TensorHeader peek_header(ChunkRef chunk);

  /// As peek_header(), but reads the whole header, from the record's plain bytes.
  [[nodiscard]] TensorHeader read_header(ChunkRef chunk, const Readable& plain);

  /// Checks every CRC of a record that is taken as a whole, and notes the result in the source.
  void verify(uint32_t record, const Readable& plain, std::span<const Checksummed> members);

  [[nodiscard]] uint32_t crc_of_range(const Readable& bytes, ByteRange range);

  /// Room for one request; each call reuses it.
  [[nodiscard]] std::span<char> block(int64_t most_bytes);

 private:
  [[nodiscard]] const Readable& file_of(uint32_t record) const;
  [[nodiscard]] Slice in_file(uint32_t record) const;
  [[nodiscard]] TensorHeader parse_head(ChunkRef chunk);

  Source& source_;
  const StateDict& state_dict_;
  std::vector<std::unique_ptr<RecordParser>> parsers_;  ///< One for each origin, made on demand.
  Buffer ahead_;
  ReadAhead held_;
  Buffer block_;
  ScratchFile scratch_;
  std::unique_ptr<ZstdStream> spare_stream_;
};

/// Each end of a record that is this long holds its share of the headers, as a rule.
constexpr int64_t kRecordEndBytes = 1024;

/// Enough of a compressed record to hold its headers, and all of a small one.
constexpr int64_t kHeadBytes = 8192;

/// Throws a `record-mismatch` Fault unless the header agrees with the index.
void require_match(const StateDict& state_dict, ChunkRef chunk, const TensorHeader& header);

/// The plain bytes of an object, with its CRCs checked. Throws DamagedError.
[[nodiscard]] std::unique_ptr<Readable> read_whole_record(RecordReader& reader, ChunkRef chunk);

}  // namespace shardkit
