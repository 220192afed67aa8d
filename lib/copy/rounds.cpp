#include "lib/copy/rounds.hpp"

#include <algorithm>

#include "lib/base/limits.hpp"

namespace shardkit {
namespace {

void add_rounds(const CopyPlan& plan, std::span<const uint32_t> files, const PartBudget& budget,
                std::vector<Round>& rounds) {
  const auto parts_of = [&](uint32_t file) {
    return ceil_div(plan.files[file].size, budget.part_bytes);
  };
  const auto largest_round = [&](int64_t count) {
    int64_t parts = 0;
    for (const uint32_t file : files) parts += ceil_div(parts_of(file), count);
    return parts;
  };
  const int64_t most_parts = std::max(budget.round_parts, std::ssize(files));
  int64_t count = ceil_div(largest_round(1), most_parts);
  while (largest_round(count) > most_parts) ++count;

  const size_t group = rounds.size();
  for (int64_t number = 0; number < count; ++number) {
    Round round{.group = group};
    for (const uint32_t file : files) {
      const int64_t first = ceil_div(parts_of(file) * number, count);
      const int64_t end = ceil_div(parts_of(file) * (number + 1), count);
      if (first == end) continue;
      const int64_t offset = first * budget.part_bytes;
      const int64_t length = std::min(end * budget.part_bytes, plan.files[file].size) - offset;
      round.portion[file] = {offset, length};
      round.bytes += length;
      round.parts += end - first;
    }
    if (round.parts > 0) rounds.push_back(std::move(round));
  }
}

}  // namespace

PartBudget make_part_budget(const CopyPlan& plan, PartLimits limits, bool wants_long_rounds) {
  int64_t largest = 0;
  for (const OutputFile& file : plan.files) largest = std::max(largest, file.size);
  // What does not compress grows a little.
  if (plan.zstd_level) largest += largest / 16;
  const int64_t part_bytes = std::max(limits.usual_bytes, ceil_div(largest, limits.most_parts));
  const auto as_many_as = [&](int64_t usual_parts) {
    return std::max<int64_t>(1, usual_parts * limits.usual_bytes / part_bytes);
  };
  // Each file may also keep a part of the round before. With parts of 8 MiB, all take 1.6 GiB.
  constexpr int64_t kMostFiles = 96;
  constexpr int64_t kRoundParts = 16;
  constexpr int64_t kSpareParts = 8;
  return {.part_bytes = part_bytes,
          .most_files = as_many_as(kMostFiles),
          .round_parts = as_many_as(wants_long_rounds ? kMostFiles : kRoundParts),
          .spare_parts = as_many_as(kSpareParts)};
}

std::vector<Round> plan_rounds(const CopyPlan& plan, const PartBudget& budget) {
  std::vector<bool> has_slots(plan.files.size());
  for (const Slot& slot : plan.slots) has_slots[slot.file] = true;
  // Files are grouped by whether they have slots and whether they need several parts, so that small
  // files and copied ones do not take the room of the large data files.
  std::map<std::pair<bool, bool>, std::vector<uint32_t>> kinds;
  for (uint32_t file = 0; file < plan.files.size(); ++file) {
    const int64_t size = plan.files[file].size;
    if (size == 0 || (has_slots[file] && plan.zstd_level)) continue;
    kinds[{has_slots[file], size > budget.part_bytes}].push_back(file);
  }
  std::vector<Round> rounds;
  for (const auto& [kind, files] : kinds) {
    const auto [are_data, are_large] = kind;
    const int64_t together = are_data ? budget.most_files : budget.spare_parts;
    for (int64_t first = 0; first < std::ssize(files); first += together) {
      const int64_t count = std::min(together, std::ssize(files) - first);
      add_rounds(plan, std::span(files).subspan(first, count), budget, rounds);
    }
  }
  return rounds;
}

}  // namespace shardkit
