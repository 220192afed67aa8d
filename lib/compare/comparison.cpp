#include "lib/compare/comparison.hpp"

#include <algorithm>
#include <cmath>
#include <deque>
#include <limits>

#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"
#include "lib/check/index_check.hpp"
#include "lib/compare/flattened.hpp"
#include "lib/geometry/box_index.hpp"
#include "lib/layout/layout.hpp"
#include "lib/layout/save_plan.hpp"
#include "lib/numeric/dtype.hpp"
#include "lib/read/previews.hpp"
#include "lib/state_dict/findings.hpp"

namespace shardkit {
namespace {

/// A tensor's non-empty chunks, sorted by their boxes, since writers list them in any order.
std::vector<uint32_t> sorted_chunks(const Entry& entry) {
  std::vector<uint32_t> order;
  if (!entry.is_tensor) return order;
  for (uint32_t i = 0; i < entry.chunks().size(); ++i) {
    if (!entry.boxes()[i].empty()) order.push_back(i);
  }
  std::sort(order.begin(), order.end(),
            [&](uint32_t a, uint32_t b) { return box_less(entry.boxes()[a], entry.boxes()[b]); });
  return order;
}

std::vector<RankPlan> stored_plans(const StateDict& state_dict, int world_size) {
  std::vector<const Entry*> entries;
  for (const Entry& entry : state_dict.entries()) entries.push_back(&entry);
  std::sort(entries.begin(), entries.end(),
            [](const Entry* a, const Entry* b) { return a->key < b->key; });
  std::vector<RankPlan> plans(world_size);
  for (const Entry* entry : entries) {
    for (const uint32_t chunk : sorted_chunks(*entry)) {
      plans[entry->chunks()[chunk].rank].push_back({entry, entry->boxes()[chunk]});
    }
  }
  return plans;
}

int64_t bytes_changing_owner(const Entry& a, const Entry& b) {
  const BoxIndex index(a.boxes());
  int64_t moved = 0;
  for (const uint32_t chunk : sorted_chunks(b)) {
    for (const uint32_t old : index.find(b.boxes()[chunk])) {
      if (a.chunks()[old].rank != b.chunks()[chunk].rank) {
        moved += b.box_bytes(intersection(a.boxes()[old], b.boxes()[chunk]));
      }
    }
  }
  return moved;
}

void compare_layouts(const Entry& a, const Entry& b, DiffReport& result) {
  const std::vector<uint32_t> of_a = sorted_chunks(a);
  const std::vector<uint32_t> of_b = sorted_chunks(b);
  const auto all_agree = [&](const auto& agree) {
    return std::equal(of_a.begin(), of_a.end(), of_b.begin(), of_b.end(), agree);
  };
  const bool same_boxes =
      all_agree([&](uint32_t i, uint32_t k) { return same_box(a.boxes()[i], b.boxes()[k]); });
  if (same_boxes &&
      all_agree([&](uint32_t i, uint32_t k) { return a.chunks()[i].rank == b.chunks()[k].rank; })) {
    return;
  }
  result.moved_bytes += bytes_changing_owner(a, b);
  const std::string before = describe_sharding(a);
  const std::string after = describe_sharding(b);
  std::string message = before;
  if (same_boxes) {
    message += ", on other ranks";
  } else if (before == after) {
    message += ", cut elsewhere";
  } else {
    message += " -> " + after;
  }
  result.differences.push_back({a.key, DifferenceKind::layout, message});
}

/// Replaces the message about a small value with its old and new value. For a step or a learning
/// rate, "500 -> 1000" says more than a count of differing elements.
void show_small_values(const StateDict& a, const StateDict& b, const Runtime& runtime,
                       DiffReport& report) {
  constexpr size_t kMostBytes = 40;
  std::vector<Difference*> changed;
  std::vector<const Entry*> in_a;
  std::vector<const Entry*> in_b;
  for (Difference& difference : report.differences) {
    if (difference.kind != DifferenceKind::values) continue;
    changed.push_back(&difference);
    in_a.push_back(&a.entry(difference.key));
    in_b.push_back(&b.entry(difference.key));
  }
  const std::vector<std::optional<std::string>> before =
      preview_values(a, in_a, kMostBytes, runtime);
  const std::vector<std::optional<std::string>> after =
      preview_values(b, in_b, kMostBytes, runtime);
  for (size_t i = 0; i < changed.size(); ++i) {
    if (before[i] && after[i] && before[i] != after[i]) {
      changed[i]->message = *before[i] + " -> " + *after[i];
    }
  }
}

/// Compares values, whichever side keeps a dict as one object.
void compare_contents(const StateDict& a, const StateDict& b, const CompareOptions& options,
                      const Runtime& runtime, DiffReport& result) {
  std::deque<Flattened> stages;
  const auto flatten_like = [&](const StateDict& source,
                                const StateDict& other) -> const StateDict& {
    with_path_context(source, [&] { stages.emplace_back(source, other, runtime); });
    return stages.back().state_dict();
  };
  const StateDict& a_so_far = flatten_like(a, b);
  const StateDict& flat_b = flatten_like(b, a_so_far);
  // The parts of B's objects may lie deeper than A's keys reach.
  const StateDict& flat_a = flatten_like(a_so_far, flat_b);
  const std::vector<EntryPair> pairs = match_entries(flat_a, flat_b, options, result);
  compare_values(flat_a, flat_b, pairs, options.tolerance, runtime, result);
  show_small_values(flat_a, flat_b, runtime, result);
}

}  // namespace

std::vector<EntryPair> match_entries(const StateDict& a, const StateDict& b,
                                     const CompareOptions& options, DiffReport& result) {
  std::vector<EntryPair> pairs;

  for (const Entry& entry : a.entries()) {
    const Entry* other = b.find(entry.key);
    const auto differs = [&](DifferenceKind kind) {
      const std::string after = other != nullptr ? " -> " + describe_entry(*other) : "";
      result.differences.push_back({entry.key, kind, describe_entry(entry) + after});
    };
    if (other == nullptr) {
      differs(DifferenceKind::removed);
    } else if (entry.is_tensor != other->is_tensor) {
      differs(DifferenceKind::dtype);
    } else if (entry.shape != other->shape) {
      differs(DifferenceKind::shape);
    } else {
      const bool comparable =
          entry.dtype == other->dtype ||
          (options.values && options.tolerance &&
           traits_of(entry.dtype).components == traits_of(other->dtype).components);
      if (!comparable) differs(DifferenceKind::dtype);
      if (comparable || !options.values) pairs.push_back({&entry, other});
    }
  }
  result.compared_keys = std::ssize(a.entries());
  for (const Entry& entry : b.entries()) {
    if (a.find(entry.key) != nullptr) continue;
    result.differences.push_back({entry.key, DifferenceKind::added, describe_entry(entry)});
    ++result.compared_keys;
  }
  return pairs;
}

void require_sound(const StateDict& state_dict, bool with_data, const Resources& resources) {
  with_path_context(state_dict, [&] {
    const Findings findings =
        with_data ? check_index(state_dict, resources) : check_structure(state_dict, resources);
    findings.require_no_errors();
  });
}

void sort_by_key(std::vector<Difference>& differences) {
  std::ranges::stable_sort(differences, natural_less, &Difference::key);
}

std::string_view to_string(DifferenceKind kind) {
  switch (kind) {
    case DifferenceKind::added: return "added";
    case DifferenceKind::removed: return "removed";
    case DifferenceKind::dtype: return "dtype";
    case DifferenceKind::shape: return "shape";
    case DifferenceKind::layout: return "layout";
    case DifferenceKind::replicas: return "replicas";
    case DifferenceKind::bytes: return "bytes";
    case DifferenceKind::values: break;
  }
  return "values";
}

DiffReport run_comparison(const StateDict& a, const StateDict& b, const CompareOptions& options,
                          const Runtime& runtime) {
  require_sound(a, options.values, runtime);
  require_sound(b, options.values, runtime);
  DiffReport result;
  if (options.values) {
    compare_contents(a, b, options, runtime, result);
  } else {
    for (const EntryPair& pair : match_entries(a, b, options, result)) {
      compare_layouts(*pair.a, *pair.b, result);
    }
    const int world_size = std::max(ranks_of(a), ranks_of(b));
    const PlanDelta delta = make_delta(stored_plans(a, world_size), stored_plans(b, world_size));
    for (int rank = 0; rank < world_size; ++rank) {
      if (delta[rank]) result.changed_ranks.push_back(rank);
    }
  }
  sort_by_key(result.differences);
  return result;
}

Change& Change::operator+=(const Change& other) {
  a_squares += other.a_squares;
  b_squares += other.b_squares;
  difference_squares += other.difference_squares;
  products += other.products;
  non_finite += other.non_finite;
  return *this;
}

double Change::relative_l2() const {
  if (non_finite > 0 || std::isinf(difference_squares)) {
    return std::numeric_limits<double>::infinity();
  }
  return difference_squares == 0 ? 0 : std::sqrt(difference_squares) / std::sqrt(a_squares);
}

std::optional<double> Change::cosine() const {
  const double ratio = products / std::sqrt(a_squares) / std::sqrt(b_squares);
  return std::isfinite(ratio) ? std::optional(std::clamp(ratio, -1.0, 1.0)) : std::nullopt;
}

void rank_by_change(std::vector<Difference>& differences) {
  const auto size_of = [](const Difference& difference) {
    if (!difference.numbers) return std::pair(false, -1.0);
    const Change& change = difference.numbers->change;
    return std::pair(change.non_finite > 0, change.relative_l2());
  };
  std::ranges::stable_sort(differences, std::greater(), size_of);
}

}  // namespace shardkit
