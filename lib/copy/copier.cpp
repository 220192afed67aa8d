#include "lib/copy/copier.hpp"

#include <algorithm>
#include <numeric>

#include "lib/copy/scatterer.hpp"
#include "lib/read/scan.hpp"

namespace shardkit {
namespace {

/// A slot whose frame reaches into a portion, or whose data does.
struct TouchedSlot {
  const CopyItem* item = nullptr;
  size_t index = 0;
  bool had_crc = false;
};

}  // namespace

Copier::Copier(Source& source, const CopyPlan& plan, ProgressMeter& progress)
    : source_(source),
      plan_(plan),
      progress_(progress),
      bytes_(source, plan, progress),
      tally_(plan) {}

void Copier::copy_items(Writable& files) {
  const Team& team = *source_.runtime().team;
  std::vector<const CopyItem*> items;
  for (const CopyItem& item : plan_.items) items.push_back(&item);
  bytes_.copy_excerpts(items, nullptr, team, files);
  copy_boxes(items, nullptr, team, files);
  if (plan_.frame) frame_the_rest(files);
}

void Copier::copy_attachments(Writable& files) {
  std::vector<size_t> numbers(plan_.attachments.size());
  std::iota(numbers.begin(), numbers.end(), 0);
  bytes_.copy_attachments(numbers, nullptr, *source_.runtime().team, files);
}

void Copier::copy_portion(const Portion& portion, Writable& files) {
  if (!index_) index_.emplace(plan_);
  const std::vector<const CopyItem*> items = index_->items_in(portion);
  std::vector<TouchedSlot> touched;
  for (const CopyItem* item : items) {
    for (size_t index = 0; plan_.frame && index < item->boxes.size(); ++index) {
      const Slot& slot = plan_.slots[item->first_slot + index];
      if (clip(&portion, slot.file, slot.framed()).length == 0) continue;
      touched.push_back({item, index, tally_.crc(item->first_slot + index).has_value()});
    }
  }

  bytes_.copy_attachments(index_->attachments_in(portion), &portion, solo_team(), files);
  bytes_.copy_excerpts(items, &portion, solo_team(), files);
  copy_boxes(items, &portion, solo_team(), files);

  for (const auto& [item, index, had_crc] : touched) {
    const std::optional<uint32_t> crc = tally_.crc(item->first_slot + index);
    if (!crc) continue;
    const Slot& slot = plan_.slots[item->first_slot + index];
    const Frame frame = plan_.frame(*item, index, *crc);
    if (had_crc) {
      write_within(portion, slot.file, slot.framed().offset, frame.head, files);
    } else {
      files.write_bytes(slot.file, slot.framed().offset, frame.head);
    }
    write_within(portion, slot.file, slot.data.offset + slot.data.length, frame.tail, files);
  }
}

void Copier::copy_boxes(std::span<const CopyItem* const> items, const Portion* portion,
                        const Team& team, Writable& files) {
  std::vector<const CopyItem*> walked;
  std::vector<WalkItem> walk;
  const auto add = [&](const CopyItem* item, std::optional<Box> region) {
    walked.push_back(item);
    walk.push_back({.entry = item->entry,
                    .targets = &item->boxes,
                    .widest_element_bytes = element_bytes(item->dtype),
                    .region = std::move(region)});
  };
  for (const CopyItem* item : items) {
    if (item->boxes.empty()) continue;
    if (portion == nullptr || holds_item(*portion, plan_, *item)) {
      add(item, std::nullopt);
      continue;
    }
    const std::vector<Box> regions = regions_for(*portion, plan_, *item);
    if (!regions.empty()) source_.expect_overlapping_reads(*item->entry);
    for (const Box& region : regions) add(item, region);
  }

  PerWorker<Scatterer> scatterers(source_.budget().workers);
  const auto scatterer = [&](int worker) -> Scatterer& {
    return scatterers.get(worker, plan_, portion, source_.budget(), tally_, files);
  };
  const auto take = [&](int worker, const Tile& tile) {
    scatterer(worker).take(*walked[tile.item], tile);
  };
  const auto flush = [&](int worker) { scatterer(worker).flush(); };
  // Whole tensors fill one file after another, so threads on neighbouring tasks would wait for one
  // file. Compressed records are still read in order, so that each can be let go soon.
  const bool spreads_threads =
      plan_.files.size() > 1 && !source_.state_dict().has_zstd() &&
      std::ranges::all_of(walked, [](const CopyItem* item) { return item->boxes.size() == 1; });
  walk_tensors(source_, walk, {.take = take, .flush = flush, .spreads_threads = spreads_threads},
               progress_, team);
}

/// The leader frames the slots that no one member completed: shared ones, and empty ones.
void Copier::frame_the_rest(Writable& files) {
  Team& team = *source_.runtime().team;
  const std::vector<size_t> shared = tally_.finish_shared_slots(team);
  if (!team.leads()) return;
  WriteQueue queue(files, source_.budget().band_bytes);
  for (const size_t slot : shared) {
    const CopyItem& item = plan_.item_of(slot);
    queue_frame(plan_, item, slot - item.first_slot, tally_.crcs()[slot], queue);
  }
  for (const CopyItem& item : plan_.items) {
    for (size_t index = 0; index < item.boxes.size(); ++index) {
      if (item.boxes[index].empty()) queue_frame(plan_, item, index, /*crc=*/0, queue);
    }
  }
  queue.flush();
}

void Copier::finish() {
  bytes_.finish_checks();
  verify_rest(source_);
  tally_.pool(*source_.runtime().team);
}

}  // namespace shardkit
