/// Filling the files of a CopyPlan with tensors, records and attachments.
#pragma once

#include <optional>
#include <span>

#include "lib/base/bytes.hpp"
#include "lib/copy/output_ranges.hpp"
#include "lib/copy/output_sums.hpp"
#include "lib/read/record_reader.hpp"

namespace shardkit {

/// Copies the bytes of a plan that go as they are: its excerpts and its attachments. Each call
/// copies this member's share of those that lie within `ranges`.
class ByteCopier {
 public:
  /// All three arguments must outlive the copier.
  ByteCopier(Source& source, const CopyPlan& plan, ProgressMeter& progress)
      : source_(source), plan_(plan), progress_(progress) {}

  void copy_excerpts(std::span<const CopyItem* const> items, const OutputRanges* ranges,
                     const Team& team, Writable& files);
  void copy_attachments(std::span<const size_t> numbers, const OutputRanges* ranges,
                        const Team& team, Writable& files);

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
                                                const OutputRanges* ranges) const;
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

/// Fills the slots of a plan from a source, uncompressed. Threads and team members fill separate
/// ranges, so their number changes no byte.
class Copier {
 public:
  /// Requires read_storage_layouts(source), which loads each tensor's strides. All three arguments
  /// must outlive the copier.
  Copier(Source& source, const CopyPlan& plan, ProgressMeter& progress);

  /// Collective. Each of these copies this member's share.
  void copy_items(Writable& files);
  void copy_attachments(Writable& files);

  /// Fills `ranges` without the team. It leaves out the frames whose CRCs are not known yet. When
  /// it completes a slot that an earlier call began, it also writes that slot's head. The same
  /// ranges may be filled again only when the CRCs of all their slots are known.
  void copy_ranges(const OutputRanges& ranges, Writable& files);

  /// Collective. Checks whatever of the source the copy has not checked, and pools the members'
  /// sums.
  void finish();

  [[nodiscard]] OutputSums& sums() { return sums_; }

 private:
  void copy_boxes(std::span<const CopyItem* const> items, const OutputRanges* ranges,
                  const Team& team, Writable& files);
  void frame_the_rest(Writable& files);

  Source& source_;
  const CopyPlan& plan_;
  ProgressMeter& progress_;
  ByteCopier bytes_;
  OutputSums sums_;
  std::optional<PlanIndex> index_;  ///< Made by the first copy_ranges().
};

}  // namespace shardkit
