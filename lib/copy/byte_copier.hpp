#pragma once

#include <span>

#include "lib/base/bytes.hpp"
#include "lib/copy/portion.hpp"
#include "lib/read/record_reader.hpp"

namespace shardkit {

/// Copies the bytes of a plan that go as they are: its excerpts and its attachments. Each call does
/// this member's share of what `portion` has of them.
class ByteCopier {
 public:
  /// All three must outlive it.
  ByteCopier(Source& source, const CopyPlan& plan, ProgressMeter& progress)
      : source_(source), plan_(plan), progress_(progress) {}

  void copy_excerpts(std::span<const CopyItem* const> items, const Portion* portion,
                     const Team& team, Writable& files);
  void copy_attachments(std::span<const size_t> numbers, const Portion* portion, const Team& team,
                        Writable& files);

  /// Collective. Checks the attachments that members copied in parts. Later copies check none.
  void finish_checks();

 private:
  /// The part of an excerpt that is to be written.
  struct Wanted {
    ChunkRef chunk;
    ByteRange in_record;
    uint32_t file = 0;
    int64_t offset_in_file = 0;

    [[nodiscard]] bool is_of_record_of(const Wanted& other) const {
      return chunk.entry == other.chunk.entry && chunk.copy == other.chunk.copy;
    }
  };

  [[nodiscard]] std::vector<Wanted> list_wanted(std::span<const CopyItem* const> items,
                                                const Portion* portion) const;
  void copy_batch(std::span<const Wanted> batch, RecordReader& reader, Buffer& buffer,
                  Writable& files);
  /// Shows each block to `inspect`, if that is set.
  void copy_range(const Readable& from, ByteRange range, uint32_t file, int64_t offset,
                  Buffer& buffer, Writable& files,
                  const std::function<void(std::string_view)>& inspect = {});
  void copy_attachment(size_t number, ByteRange range, Buffer& buffer, Writable& files);
  void check_attachment(const Provenance& from, uint32_t crc);

  Source& source_;
  const CopyPlan& plan_;
  ProgressMeter& progress_;
  CrcLedger ledger_;
  bool are_checks_finished_ = false;
};

}  // namespace shardkit
