#include "lib/layout/mesh.hpp"

#include <algorithm>
#include <set>

#include "lib/base/limits.hpp"
#include "lib/base/text.hpp"

namespace shardkit {
namespace {

/// The indices of one dim that a rank holds, in order.
using IndexSet = std::vector<Interval>;

int64_t count_indices(const IndexSet& set) {
  int64_t count = 0;
  for (const Interval& run : set) count += run.size;
  return count;
}

/// The part of `held` that `rank` keeps when `placement` shards it over `ranks`. The cuts are made
/// by position among the held indices, as if they lay end to end.
IndexSet apply_placement(const IndexSet& held, const Placement& placement, int64_t ranks,
                         int64_t rank) {
  const int64_t count = count_indices(held);
  IndexSet kept;
  auto run = held.begin();
  int64_t before_run = 0;  // How many held indices come before `run`.
  for (int64_t i = 0; i < placement.split_factor; ++i) {
    const Interval split = torch_chunk(count, placement.split_factor, i);
    if (split.size == 0) break;
    const Interval part = torch_chunk(split.size, ranks, rank);
    for (int64_t at = split.begin + part.begin, end = at + part.size; at < end;) {
      while (at >= before_run + run->size) {
        before_run += run->size;
        ++run;
      }
      const Interval taken{run->begin + at - before_run,
                           std::min(end, before_run + run->size) - at};
      if (!kept.empty() && kept.back().begin + kept.back().size == taken.begin) {
        kept.back().size += taken.size;
      } else {
        kept.push_back(taken);
      }
      at += taken.size;
    }
  }
  return kept;
}

/// The integers between the brackets of "shard(dim=0)" or "stridedshard(0,2)".
std::optional<std::vector<int64_t>> placement_arguments(std::string_view text) {
  if (text.empty() || text == "()") return std::vector<int64_t>();
  if (!text.starts_with('(') || !text.ends_with(')')) return std::nullopt;
  std::vector<int64_t> numbers;
  for (const std::string& part : split(text.substr(1, text.size() - 2), ',')) {
    std::string_view argument = part;
    for (const std::string_view label : {"dim=", "split_factor=", "sf="}) {
      const bool suits_position = numbers.empty() ? label == "dim=" : label != "dim=";
      if (suits_position && argument.starts_with(label)) {
        argument.remove_prefix(label.size());
      }
    }
    const std::optional<int64_t> number = parse_integer(argument);
    if (!number) return std::nullopt;
    numbers.push_back(*number);
  }
  return numbers;
}

}  // namespace

Interval torch_chunk(int64_t length, int64_t count, int64_t index) {
  const int64_t step = ceil_div(length, count);
  if (step == 0 || index > (length - 1) / step) return {length, 0};
  return {index * step, std::min(step, length - index * step)};
}

Placement parse_placement(std::string_view text) {
  std::string plain = lower_case(text);
  std::erase_if(plain, [](char letter) { return letter == ' ' || letter == '\t'; });
  std::string name = plain.substr(0, plain.find('('));
  const auto arguments = placement_arguments(std::string_view(plain).substr(name.size()));
  std::erase(name, '_');
  const auto has_arguments = [&](size_t count) { return arguments && arguments->size() == count; };
  if ((name == "replicate" || name == "r") && has_arguments(0)) return {};
  if ((name == "shard" || name == "s") && has_arguments(1)) return {.dim = (*arguments)[0]};
  if (name == "stridedshard" && has_arguments(2)) {
    const Placement placement{.dim = (*arguments)[0], .split_factor = (*arguments)[1]};
    if (placement.split_factor < 1 || placement.split_factor > limits::kRanks) {
      throw_invalid("the split factor of {} must be from 1 to {}", quote(text), limits::kRanks);
    }
    return placement;
  }
  throw_invalid(
      "{} is no placement; write Replicate, Shard(DIM) or StridedShard(DIM, SPLIT_FACTOR)",
      quote(shorten(text, 60)));
}

std::string to_string(const Placement& placement) {
  if (!placement.dim) return "Replicate";
  if (placement.split_factor == 1) return fmt::format("Shard({})", *placement.dim);
  return fmt::format("StridedShard({},{})", *placement.dim, placement.split_factor);
}

std::vector<Placement> normalize(std::span<const Placement> placements, size_t ndim) {
  std::vector<Placement> normal(placements.begin(), placements.end());
  const auto count = static_cast<int64_t>(ndim);
  for (Placement& placement : normal) {
    if (!placement.dim) continue;
    if (*placement.dim < -count || *placement.dim >= count) {
      throw_invalid("{} needs a dim that a tensor of {} does not have", to_string(placement),
                    count_of(count, "dim"));
    }
    if (*placement.dim < 0) *placement.dim += count;
  }
  return normal;
}

std::optional<size_t> only_sharded_dim(std::span<const Placement> placements) {
  std::set<size_t> dims;
  for (const Placement& placement : placements) {
    if (placement.dim) dims.insert(*placement.dim);
  }
  return dims.size() == 1 ? std::optional(*dims.begin()) : std::nullopt;
}

std::vector<Box> boxes_at(Dims shape, Dims mesh_sizes, std::span<const Placement> placements,
                          Dims coordinate) {
  constexpr size_t kMostBoxes = 1 << 16;
  std::vector<Box> boxes;
  boxes.push_back(whole_box(shape));
  IndexSet held;
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    held.assign(1, {0, shape[dim]});
    for (size_t axis = 0; axis < placements.size(); ++axis) {
      if (placements[axis].dim == dim) {
        held = apply_placement(held, placements[axis], mesh_sizes[axis], coordinate[axis]);
      }
    }
    if (held.empty()) held.push_back({shape[dim], 0});
    if (boxes.size() * held.size() > kMostBoxes) {
      throw_damage(Code::limit, "a rank's shard falls into more pieces than the limit of {}",
                   kMostBoxes);
    }
    if (held.size() > 1) {
      std::vector<Box> copies;
      for (const Box& box : boxes) copies.insert(copies.end(), held.size(), box);
      boxes = std::move(copies);
    }
    for (size_t i = 0; i < boxes.size(); ++i) {
      boxes[i].offsets[dim] = held[i % held.size()].begin;
      boxes[i].sizes[dim] = held[i % held.size()].size;
    }
  }
  if (BoxView(boxes[0]).empty()) boxes.resize(1);
  return boxes;
}

bool fully_shard_refuses(Dims shape, Dims mesh_sizes, std::span<const Placement> placements,
                         size_t axis) {
  const int64_t dim = placements[axis].dim.value_or(0);
  if (dim == 0) return false;
  std::set<int64_t> lengths{shape[dim]};
  for (size_t later = axis + 1; later < placements.size(); ++later) {
    if (placements[later].dim != dim) continue;
    std::set<int64_t> local;
    for (const int64_t length : lengths) {
      for (int64_t rank = 0; rank < mesh_sizes[later]; ++rank) {
        local.insert(torch_chunk(length, mesh_sizes[later], rank).size);
      }
    }
    lengths = std::move(local);
  }
  return std::any_of(lengths.begin(), lengths.end(),
                     [&](int64_t length) { return length % mesh_sizes[axis] != 0; });
}

}  // namespace shardkit
