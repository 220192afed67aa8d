#include "lib/layout/save_plan.hpp"

#include <algorithm>
#include <queue>
#include <unordered_map>

#include "lib/base/huge_pages.hpp"
#include "lib/base/text.hpp"

namespace shardkit {
namespace {

/// An item is known by its key and offsets.
size_t hash_of(const WriteItem& item) {
  return hash_text(item.entry->key) * 31 + hash_dims(item.box.offsets());
}

bool is_same_item(const WriteItem& a, const WriteItem& b) {
  return (a.entry == b.entry || a.entry->key == b.entry->key) &&
         same_dims(a.box.offsets(), b.box.offsets());
}

/// One distinct item, and the ranks that could write it.
struct Candidate {
  const WriteItem* item = nullptr;
  /// The item's first holder, until the owners are chosen.
  int owner = 0;
  /// Empty while the item has just one holder, as for most items.
  std::vector<int> holders;
};

void add_holder(Candidate& candidate, const WriteItem& item, int rank) {
  if (candidate.item != nullptr && candidate.item->box.empty() != item.box.empty()) {
    // Of an empty box and a non-empty one at the same offsets, only the non-empty one is written.
    if (item.box.empty()) return;
    candidate = {};
  } else if (candidate.item != nullptr && !item.box.empty() &&
             !same_box(candidate.item->box, item.box)) {
    throw_cannot_run("ranks hold {} and {} of {}, which overlap", to_string(candidate.item->box),
                     to_string(item.box), quote(item.entry->key));
  }
  if (candidate.item == nullptr) {
    candidate.owner = rank;
  } else {
    if (candidate.holders.empty()) candidate.holders.push_back(candidate.owner);
    candidate.holders.push_back(rank);
  }
  candidate.item = &item;
}

/// A double, since weighing each chunk as its whole tensor can pass 64 bits.
double weight_of(const EntryInfo& entry, Dims sizes) {
  const int64_t count = volume(sizes);
  return entry.is_tensor && count > 0 ? static_cast<double>(count * element_bytes(entry.dtype)) : 1;
}

/// Finds the lowest of the ranks that have the least load, without a look at every rank.
class LightestRank {
 public:
  /// `loads` must outlive this object, and may only grow.
  explicit LightestRank(const std::vector<double>& loads) : loads_(loads) {
    for (int rank = 0; rank < std::ssize(loads); ++rank) queue_.emplace(loads[rank], rank);
  }

  int find() {
    while (true) {
      const auto [load, rank] = queue_.top();
      if (load == loads_[rank]) return rank;
      queue_.pop();
      queue_.emplace(loads_[rank], rank);
    }
  }

 private:
  using Load = std::pair<double, int>;

  const std::vector<double>& loads_;
  std::priority_queue<Load, std::vector<Load>, std::greater<>> queue_;
};

void choose_owners(std::vector<Candidate>& candidates, std::vector<double>& loads,
                   Balance balance) {
  if (balance == Balance::lowest_rank) return;
  std::vector<Candidate*> order;
  for (Candidate& candidate : candidates) order.push_back(&candidate);
  if (balance == Balance::by_bytes) {
    std::stable_partition(order.begin(), order.end(), [](const Candidate* candidate) {
      return !candidate->item->everywhere && candidate->holders.empty();
    });
  }
  LightestRank lightest(loads);
  for (Candidate* candidate : order) {
    const WriteItem& item = *candidate->item;
    if (item.everywhere) {
      candidate->owner = lightest.find();
    } else if (!candidate->holders.empty()) {
      candidate->owner =
          std::ranges::min(candidate->holders, {}, [&](int rank) { return loads[rank]; });
    }
    loads[candidate->owner] += weight_of(
        *item.entry, balance == Balance::by_bytes ? item.box.sizes() : Dims(item.entry->shape));
  }
}

ItemType item_type_of(const Entry& entry, const Holding& holding) {
  if (!entry.is_tensor) return ItemType::bytes;
  return holding.everywhere ? ItemType::tensor : ItemType::shard;
}

/// Whether the boxes ascend, as those of an even split do. They then all differ in their offsets.
bool has_rising_offsets(const BoxList& boxes) {
  for (size_t i = 1; i < boxes.size(); ++i) {
    if (!std::ranges::lexicographical_compare(boxes[i - 1].offsets(), boxes[i].offsets())) {
      return false;
    }
  }
  return true;
}

/// Adds to each rank's plan the boxes that it holds of one entry. The items point into the
/// arguments.
void add_write_items(const Entry& entry, uint32_t position, const Holding& holding,
                     std::vector<RankPlan>& plans) {
  const ItemType type = item_type_of(entry, holding);
  const bool is_unique = has_rising_offsets(holding.boxes);
  if (holding.ranks.empty()) {
    plans[0].push_back({&entry, holding.boxes[0], type, /*everywhere=*/true, is_unique, position});
  }
  for (size_t k = 0; k < holding.ranks.size(); ++k) {
    plans[holding.ranks[k]].push_back(
        {&entry, holding.boxes[k], type, /*everywhere=*/false, is_unique, position});
  }
}

/// A holding is settled if each box has one holder, and the ranks are in order. Its chunks then
/// need no planning, and serve every entry that shares the holding.
class SettledChunks {
 public:
  /// Returns an empty list unless the holding is settled. `holding` must outlive this object.
  SharedVector<Chunk> of(const Holding& holding) {
    if (holding.boxes.size() < 2) return list(holding);
    auto& [first, chunks] = by_boxes_[holding.boxes.numbers().data()];
    if (first == nullptr || first->ranks != holding.ranks) {
      first = &holding;
      chunks = list(holding);
    }
    return chunks;
  }

 private:
  static SharedVector<Chunk> list(const Holding& holding) {
    SharedVector<Chunk> chunks;
    if (std::ranges::is_sorted(holding.ranks) && has_rising_offsets(holding.boxes)) {
      chunks.reserve(holding.ranks.size());
      for (const int rank : holding.ranks) chunks.push_back({.rank = rank});
    }
    return chunks;
  }

  std::unordered_map<const int64_t*, std::pair<const Holding*, SharedVector<Chunk>>> by_boxes_;
};

}  // namespace

void deduplicate(std::vector<RankPlan>& plans, Balance balance, std::vector<double> loads) {
  std::vector<Candidate> candidates;
  std::vector<uint32_t> candidate_of_item;
  size_t count = 0;
  for (const RankPlan& plan : plans) count += plan.size();
  reserve_huge(candidates, count);
  candidate_of_item.reserve(count);
  PositionIndex known;
  for (int rank = 0; rank < std::ssize(plans); ++rank) {
    for (const WriteItem& item : plans[rank]) {
      const auto is_it = [&](size_t other) { return is_same_item(*candidates[other].item, item); };
      const size_t position = item.is_unique
                                  ? candidates.size()
                                  : known.find_or_add(hash_of(item), candidates.size(), is_it);
      if (position == candidates.size()) candidates.emplace_back();
      add_holder(candidates[position], item, rank);
      candidate_of_item.push_back(position);
    }
  }
  loads.resize(plans.size());
  choose_owners(candidates, loads, balance);

  std::vector<size_t> counts(plans.size());
  for (const Candidate& candidate : candidates) ++counts[candidate.owner];
  std::vector<RankPlan> kept(plans.size());
  for (size_t rank = 0; rank < kept.size(); ++rank) kept[rank].reserve(counts[rank]);
  auto next = candidate_of_item.begin();
  for (int rank = 0; rank < std::ssize(plans); ++rank) {
    for (WriteItem item : plans[rank]) {
      const Candidate& candidate = candidates[*next];
      ++next;
      const bool stands_for_owner = item.everywhere;
      item.everywhere = false;
      if ((stands_for_owner || candidate.owner == rank) &&
          item.box.empty() == candidate.item->box.empty()) {
        kept[candidate.owner].push_back(item);
      }
    }
  }
  plans = std::move(kept);
}

SavePlan make_global_plan(std::vector<RankPlan>& plans, std::vector<Entry> known) {
  const size_t known_count = known.size();
  SavePlan global{.world_size = static_cast<int>(plans.size()), .entries = std::move(known)};
  std::unordered_map<std::string_view, size_t> by_key;
  const auto look_up = [&](const EntryInfo& info) -> Entry& {
    const auto [found, is_new] = by_key.try_emplace(info.key, global.entries.size());
    Entry& entry = is_new ? global.entries.emplace_back(info) : global.entries[found->second];
    if (static_cast<const EntryInfo&>(entry) != info) {
      throw_cannot_run("ranks disagree on {}: it is {} and {}", quote(entry.key),
                       describe_entry(entry), describe_entry(info));
    }
    return entry;
  };
  for (int rank = 0; rank < global.world_size; ++rank) {
    for (WriteItem& item : plans[rank]) {
      Entry& entry = item.entry_position < known_count ? global.entries[item.entry_position]
                                                       : look_up(*item.entry);
      if (!entry.chunks().empty() && item.type != ItemType::shard) {
        throw_cannot_run("{} is planned twice", quote(entry.key));
      }
      if (entry.is_tensor) item.hint = static_cast<int>(entry.chunks().size());
      entry.add_chunk(item.box, {.rank = rank});
    }
  }
  return global;
}

SavePlan make_save_plan(std::span<const Entry> entries, const Layout& layout, Balance balance) {
  std::vector<SharedVector<Chunk>> settled(entries.size());
  std::vector<RankPlan> plans(layout.world_size);
  std::vector<double> loads(layout.world_size);
  SettledChunks settled_chunks;
  for (uint32_t i = 0; i < entries.size(); ++i) {
    const Holding& holding = layout.holdings[i];
    // Under PyTorch's rule, every item bears on the owners of those that come after it.
    if (balance != Balance::as_pytorch) settled[i] = settled_chunks.of(holding);
    if (settled[i].empty()) add_write_items(entries[i], i, holding, plans);
    for (size_t k = 0; k < settled[i].size(); ++k) {
      loads[holding.ranks[k]] += weight_of(entries[i], holding.boxes[k].sizes());
    }
  }
  deduplicate(plans, balance, std::move(loads));

  std::vector<Entry> known;
  reserve_huge(known, entries.size());
  for (size_t i = 0; i < entries.size(); ++i) {
    Entry& planned = known.emplace_back(static_cast<const EntryInfo&>(entries[i]));
    if (!settled[i].empty()) planned.set_chunks(layout.holdings[i].boxes, std::move(settled[i]));
  }
  return make_global_plan(plans, std::move(known));
}

bool same_plan(const RankPlan& a, const RankPlan& b) {
  return std::equal(a.begin(), a.end(), b.begin(), b.end(),
                    [](const WriteItem& x, const WriteItem& y) {
                      return x.type == y.type && x.hint == y.hint && same_box(x.box, y.box) &&
                             *x.entry == *y.entry;
                    });
}

PlanDelta make_delta(std::span<const RankPlan> cached, std::span<const RankPlan> current) {
  PlanDelta delta(current.size());
  for (size_t rank = 0; rank < current.size(); ++rank) {
    if (rank >= cached.size() || !same_plan(cached[rank], current[rank])) {
      delta[rank] = current[rank];
    }
  }
  return delta;
}

std::vector<RankPlan> merge_delta(std::span<const RankPlan> cached, const PlanDelta& delta) {
  std::vector<RankPlan> merged;
  for (size_t rank = 0; rank < delta.size(); ++rank) {
    const std::optional<RankPlan>& change = delta[rank];
    if (!change && rank >= cached.size()) throw_cannot_run("rank {} has no cached plan", rank);
    merged.push_back(change ? *change : cached[rank]);
  }
  return merged;
}

}  // namespace shardkit
