#pragma once

#include <optional>
#include <span>

#include "lib/copy/byte_copier.hpp"
#include "lib/copy/tally.hpp"

namespace shardkit {

/// Fills the slots of a plan from a source, uncompressed. Threads and team members fill separate
/// ranges, so their number changes no byte.
class Copier {
 public:
  /// The source has learnt its forms. All three must outlive the copier.
  Copier(Source& source, const CopyPlan& plan, ProgressMeter& progress);

  /// Both are collective, and copy this member's share.
  void copy_items(Writable& files);
  void copy_attachments(Writable& files);

  /// Fills a portion without the team. It leaves out the frames whose CRCs are not known yet. When
  /// it completes a slot that began in an earlier portion, it also writes that slot's head. It may
  /// be filled again only when the CRCs of all its slots are known.
  void copy_portion(const Portion& portion, Writable& files);

  /// Collective. Checks all of the source that the copy has not, and pools the tally.
  void finish();

  [[nodiscard]] Tally& tally() { return tally_; }

 private:
  void copy_boxes(std::span<const CopyItem* const> items, const Portion* portion, const Team& team,
                  Writable& files);
  void frame_the_rest(Writable& files);

  Source& source_;
  const CopyPlan& plan_;
  ProgressMeter& progress_;
  ByteCopier bytes_;
  Tally tally_;
  std::optional<PlanIndex> index_;  ///< Made for the first portion.
};

}  // namespace shardkit
