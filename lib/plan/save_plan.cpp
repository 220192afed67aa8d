#include "lib/plan/save_plan.hpp"

#include <algorithm>
#include <numeric>
#include <unordered_map>

#include "lib/text/format.hpp"

namespace shardkit {
namespace {

/// Both the hash and the equality of items, which are known by their key and offsets.
struct ItemIdentity {
  size_t operator()(const WriteItem* item) const {
    return std::hash<std::string>()(item->entry->key) * 31 + hash_dims(item->box.offsets());
  }
  bool operator()(const WriteItem* a, const WriteItem* b) const {
    return a->entry->key == b->entry->key && same_dims(a->box.offsets(), b->box.offsets());
  }
};

/// One distinct item, and the ranks that could write it.
struct Candidate {
  const WriteItem* item = nullptr;
  std::vector<int> holders;
  int owner = 0;
};

void add_holder(Candidate& candidate, const WriteItem& item, int rank) {
  if (candidate.item != nullptr && candidate.item->box.empty() != item.box.empty()) {
    // Of an empty box and a non-empty one at the same offsets, only the non-empty one is written.
    if (item.box.empty()) return;
    candidate.holders.clear();
  } else if (candidate.item != nullptr && !item.box.empty() &&
             !same_box(candidate.item->box, item.box)) {
    throw_cannot_run("ranks hold {} and {} of {}, which overlap", to_string(candidate.item->box),
                     to_string(item.box), quote(item.entry->key));
  }
  candidate.item = &item;
  candidate.holders.push_back(rank);
}

void choose_owners(std::vector<Candidate>& candidates, size_t world_size, Balance balance) {
  std::vector<Candidate*> order;
  for (Candidate& candidate : candidates) order.push_back(&candidate);
  if (balance == Balance::by_bytes) {
    std::stable_partition(order.begin(), order.end(), [](const Candidate* candidate) {
      return !candidate->item->everywhere && candidate->holders.size() == 1;
    });
  }
  std::vector<int> all_ranks(world_size);
  std::iota(all_ranks.begin(), all_ranks.end(), 0);
  // Doubles, since weighing each chunk as its whole tensor can pass 64 bits.
  std::vector<double> loads(world_size);
  for (Candidate* candidate : order) {
    const WriteItem& item = *candidate->item;
    const std::vector<int>& holders = item.everywhere ? all_ranks : candidate->holders;
    candidate->owner = balance == Balance::lowest_rank
                           ? holders[0]
                           : *std::min_element(holders.begin(), holders.end(),
                                               [&](int a, int b) { return loads[a] < loads[b]; });
    const int64_t count =
        volume(balance == Balance::by_bytes ? item.box.sizes() : Dims(item.entry->shape));
    loads[candidate->owner] += item.entry->is_tensor && count > 0
                                   ? static_cast<double>(count * element_bytes(item.entry->dtype))
                                   : 1;
  }
}

ItemType item_type_of(const Entry& entry, const Holding& holding) {
  if (!entry.is_tensor) return ItemType::bytes;
  return holding.everywhere ? ItemType::tensor : ItemType::shard;
}

}  // namespace

std::vector<RankPlan> local_plans(std::span<const Entry> entries, const Layout& layout) {
  std::vector<RankPlan> plans(layout.world_size);
  for (size_t i = 0; i < entries.size(); ++i) {
    const Holding& holding = layout.holdings[i];
    const ItemType type = item_type_of(entries[i], holding);
    if (holding.ranks.empty()) {
      plans[0].push_back({&entries[i], holding.boxes[0], type, /*everywhere=*/true});
    }
    for (size_t k = 0; k < holding.ranks.size(); ++k) {
      plans[holding.ranks[k]].push_back({&entries[i], holding.boxes[k], type});
    }
  }
  return plans;
}

void deduplicate(std::vector<RankPlan>& plans, Balance balance) {
  std::vector<Candidate> candidates;
  std::vector<size_t> candidate_of_item;
  std::unordered_map<const WriteItem*, size_t, ItemIdentity, ItemIdentity> known;
  for (int rank = 0; rank < std::ssize(plans); ++rank) {
    for (const WriteItem& item : plans[rank]) {
      const auto [found, is_new] = known.try_emplace(&item, candidates.size());
      if (is_new) candidates.emplace_back();
      add_holder(candidates[found->second], item, rank);
      candidate_of_item.push_back(found->second);
    }
  }
  choose_owners(candidates, plans.size(), balance);

  std::vector<RankPlan> kept(plans.size());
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

SavePlan make_global_plan(std::vector<RankPlan>& plans) {
  SavePlan global{.world_size = static_cast<int>(plans.size())};
  std::unordered_map<std::string_view, size_t> by_key;
  for (int rank = 0; rank < global.world_size; ++rank) {
    for (WriteItem& item : plans[rank]) {
      const auto [known, is_new] = by_key.try_emplace(item.entry->key, global.entries.size());
      if (is_new) global.entries.emplace_back(*item.entry);
      Entry& entry = global.entries[known->second];
      if (!is_new && item.type != ItemType::shard) {
        throw_cannot_run("{} is planned twice", quote(entry.key));
      }
      if (static_cast<const EntryInfo&>(entry) != *item.entry) {
        throw_cannot_run("ranks disagree on {}: it is {} and {}", quote(entry.key),
                         describe_entry(entry), describe_entry(*item.entry));
      }
      if (entry.is_tensor) item.hint = static_cast<int>(entry.chunks().size());
      entry.add_chunk(item.box, {.rank = rank});
    }
  }
  return global;
}

SavePlan make_save_plan(std::span<const Entry> entries, const Layout& layout, Balance balance) {
  std::vector<RankPlan> plans = local_plans(entries, layout);
  deduplicate(plans, balance);
  SavePlan unordered = make_global_plan(plans);
  std::unordered_map<std::string_view, size_t> positions;
  for (const Entry& entry : entries) positions.emplace(entry.key, positions.size());
  SavePlan plan{.world_size = layout.world_size, .entries = std::vector<Entry>(entries.size())};
  for (Entry& entry : unordered.entries) {
    const size_t position = positions.at(entry.key);
    plan.entries[position] = std::move(entry);
  }
  return plan;
}

}  // namespace shardkit
