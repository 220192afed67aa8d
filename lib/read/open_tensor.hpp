#pragma once

#include <memory>

#include "lib/read/record_reader.hpp"

namespace shardkit {

/// The tensor data of one record, open for reading. Damage throws Fault.
///
/// A compressed record is streamed if the memory allows and the reads go forward. Otherwise it is
/// unpacked once, into memory or scratch space, so no order of reads costs more than two passes. A
/// record that chunks share comes from the source's UnpackedRecords.
class OpenTensor {
 public:
  enum class Use : std::uint8_t {
    chunks,
    whole,  ///< The record is only checked, once, so no other thread will want its plain bytes.
  };

  /// `reader` must outlive the tensor. The tensor holds no more than `memory_bytes`.
  OpenTensor(RecordReader& reader, ChunkRef chunk, int64_t memory_bytes, Use use = Use::chunks);

  [[nodiscard]] const TensorHeader& header() const { return header_; }
  [[nodiscard]] int64_t memory_bytes() const;

  /// Whether the record's CRC is left to the caller's reads; a compressed one checks its own.
  [[nodiscard]] bool checked_by_caller() const { return !compressed_ && header_.data.crc != 0; }

  /// `offset` counts from the start of the tensor data.
  void read(int64_t offset, std::span<char> into);

  /// Notes that so many bytes of a chunk are done with, so that a shared record can be let go.
  void note_delivered(int64_t bytes) const;

  /// Reads a streamed record to its end, and checks it.
  void finish();

 private:
  bool start_streaming();
  void unpack();
  void borrow_from(UnpackedRecords& lender);
  void pull_data(std::span<char> into);
  void skip_to(int64_t offset);

  RecordReader& reader_;
  ChunkRef chunk_;
  uint32_t record_;
  bool compressed_;
  int64_t allowed_bytes_;
  TensorHeader header_;
  std::shared_ptr<const Readable> unpacked_;
  UnpackedRecords* lender_ = nullptr;  ///< Where `unpacked_` comes from, if it is shared.

  std::unique_ptr<ZstdStream> stream_;
  std::string head_;
  int64_t streamed_ = 0;
  uint32_t streamed_crc_ = 0;
};

}  // namespace shardkit
