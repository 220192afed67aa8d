#include "lib/layout/load_plan.hpp"

#include <algorithm>
#include <unordered_map>

#include "lib/geometry/box_index.hpp"

namespace shardkit {
namespace {

/// PyTorch sweeps along the dim on which the boxes reach furthest.
size_t sweep_dim(const BoxList& stored, const BoxList& wanted) {
  size_t best = 0;
  int64_t furthest = 0;
  for (size_t dim = 0; dim < stored.ndim(); ++dim) {
    for (const BoxList* boxes : {&stored, &wanted}) {
      for (size_t i = 0; i < boxes->size(); ++i) {
        if ((*boxes)[i].end(dim) <= furthest) continue;
        furthest = (*boxes)[i].end(dim);
        best = dim;
      }
    }
  }
  return best;
}

std::optional<Finding> check_loadable(const Entry* stored, const Entry& wanted,
                                      bool allow_partial) {
  if (stored == nullptr) {
    Finding missing = make_finding(
        Code::missing_key, {.key = wanted.key,
                            .message = fmt::format("the checkpoint does not have it; {} is wanted",
                                                   describe_entry(wanted))});
    if (allow_partial) missing.severity = Severity::warning;
    return missing;
  }
  const bool fits = stored->is_tensor == wanted.is_tensor && stored->shape == wanted.shape;
  if (fits && stored->dtype == wanted.dtype) return std::nullopt;
  return make_finding(fits ? Code::dtype_change : Code::size_mismatch,
                      {.key = wanted.key,
                       .message = fmt::format("it is {}, but {} is wanted", describe_entry(*stored),
                                              describe_entry(wanted))});
}

/// Counts how many wanted boxes cross each stored one. Tensors of one shape are mostly stored alike
/// and share their wanted boxes, so the latest counts for each list of those are kept.
class CrossingCounts {
 public:
  /// The arguments must outlive this object. The result is valid until the next call.
  const std::vector<uint32_t>& of(const BoxList& stored, const BoxList& wanted) {
    const bool is_worth_keeping = wanted.size() > 1;
    Counted& counted = by_wanted_[is_worth_keeping ? wanted.numbers().data() : nullptr];
    if (counted.stored != nullptr && *counted.stored == stored && *counted.wanted == wanted) {
      return counted.counts;
    }
    counted = {&stored, &wanted, std::vector<uint32_t>(stored.size())};
    const BoxIndex index(stored);
    for (size_t k = 0; k < wanted.size(); ++k) {
      index.find(wanted[k], found_);
      for (const uint32_t chunk : found_) ++counted.counts[chunk];
    }
    return counted.counts;
  }

 private:
  struct Counted {
    const BoxList* stored = nullptr;
    const BoxList* wanted = nullptr;
    std::vector<uint32_t> counts;
  };

  std::unordered_map<const int64_t*, Counted> by_wanted_;
  std::vector<uint32_t> found_;
};

}  // namespace

std::vector<ReadItem> plan_reads(const BoxList& stored, const BoxList& wanted) {
  std::vector<ReadItem> reads;
  if (wanted.empty()) return reads;
  const BoxIndex index(stored);
  for (uint32_t box = 0; box < wanted.size(); ++box) {
    for (const uint32_t chunk : index.find(wanted[box])) {
      reads.push_back({chunk, box, intersection(stored[chunk], wanted[box])});
    }
  }
  if (stored.ndim() == 0) return reads;
  const size_t dim = sweep_dim(stored, wanted);
  const auto order = [&](const ReadItem& read) {
    return std::tuple(wanted[read.wanted].begin(dim), read.wanted, stored[read.stored].end(dim),
                      read.stored);
  };
  std::sort(reads.begin(), reads.end(),
            [&](const ReadItem& a, const ReadItem& b) { return order(a) < order(b); });
  return reads;
}

LoadPlan make_load_plan(const StateDict& stored, std::span<const Entry> wanted,
                        bool allow_partial) {
  LoadPlan plan;

  for (const Entry& entry : wanted) {
    const Entry* source = stored.find(entry.key);
    const std::optional<Finding> finding = check_loadable(source, entry, allow_partial);
    if (finding) plan.findings.add(*finding);
    if (source != nullptr && (!finding || finding->severity == Severity::warning)) {
      plan.entries.push_back({source, plan_reads(source->boxes(), entry.boxes())});
    }
  }
  return plan;
}

std::vector<Entry> entries_held_by(std::span<const Entry> entries, const Layout& layout,
                                   const KeyRanks& key_ranks, int rank) {
  std::vector<Entry> held;
  for (size_t i = 0; i < entries.size(); ++i) {
    const Holding& holding = layout.holdings[i];
    Entry local = entries[i].emptied();
    for (size_t k = 0; k < holding.boxes.size(); ++k) {
      const bool holds =
          holding.everywhere ? key_ranks[i].value_or(rank) == rank : holding.ranks[k] == rank;
      if (holds) local.add_chunk(holding.boxes[k], {.rank = rank});
    }
    if (!local.chunks().empty()) held.push_back(std::move(local));
  }
  return held;
}

int64_t bytes_to_load(std::span<const Entry> stored, const Layout& layout,
                      const KeyRanks& key_ranks, const RecordBytes& record_bytes) {
  int64_t total = 0;
  CrossingCounts crossings;
  for (size_t i = 0; i < stored.size(); ++i) {
    const Holding& holding = layout.holdings[i];
    const int64_t readers = holding.everywhere && !key_ranks[i] ? layout.world_size : 1;
    const std::vector<uint32_t>& counts = crossings.of(stored[i].boxes(), holding.boxes);
    for (uint32_t chunk = 0; chunk < counts.size(); ++chunk) {
      if (counts[chunk] > 0) total += readers * counts[chunk] * record_bytes(i, chunk);
    }
  }
  return total;
}

}  // namespace shardkit
