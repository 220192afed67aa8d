#pragma once

#include <mutex>
#include <span>

#include "lib/copy/copy_plan.hpp"
#include "lib/copy/write_queue.hpp"
#include "lib/numeric/cast.hpp"
#include "lib/read/source.hpp"
#include "lib/support/bytes.hpp"

namespace shardkit {

/// Fills the slots of a plan from a source, uncompressed. Threads and team members fill separate
/// ranges, so their number changes no byte.
class Copier {
 public:
  /// The source has learnt its forms. Both must outlive the copier.
  Copier(Source& source, const CopyPlan& plan);

  /// Collective. Does this member's share of items [begin, end).
  void copy_items(size_t begin, size_t end, Writable& files);

  void copy_attachments(Writable& files);

  /// Collective. Gives the leader the CRC of every slot and the losses of every item.
  void pool_results();

  [[nodiscard]] const std::vector<uint32_t>& crcs() const { return crcs_; }
  [[nodiscard]] const std::vector<CastLosses>& losses() const { return losses_; }

 private:
  class Scatterer;

  void copy_boxes(std::span<const CopyItem> items, Writable& files);
  void copy_excerpts(std::span<const CopyItem> items, Writable& files);
  /// Shows each block to `inspect`, if that is set.
  void copy_range(const Readable& from, ByteRange range, uint32_t file, int64_t offset,
                  Buffer& buffer, Writable& files,
                  const std::function<void(std::string_view)>& inspect = {});
  void copy_attachment(const Attachment& attachment, Buffer& buffer, Writable& files);
  void queue_frame(const CopyItem& item, size_t index, uint32_t crc, WriteQueue& queue);
  void frame_the_rest(std::span<const CopyItem> items, Writable& files);

  Source& source_;
  const CopyPlan& plan_;

  ProgressMeter progress_;
  CrcLedger ledger_;
  std::vector<uint32_t> crcs_;
  std::mutex losses_mutex_;
  std::vector<CastLosses> losses_;
};

}  // namespace shardkit
