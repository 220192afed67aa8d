#include "lib/layout/layout.hpp"

#include <algorithm>
#include <map>
#include <queue>
#include <set>

#include "lib/base/text.hpp"
#include "lib/numeric/dtype.hpp"

namespace shardkit {
namespace {

size_t longest_of(const std::vector<size_t>& dims, const Shape& shape) {
  return *std::max_element(dims.begin(), dims.end(),
                           [&](size_t a, size_t b) { return shape[a] < shape[b]; });
}

/// Whether the chunks are those of a mesh with several sharded axes, which gives each rank one.
/// Chunks of one index on a dim are separate tensors in a stack, such as those of the layers.
bool shows_a_mesh(const Entry& entry, const std::vector<size_t>& dims) {
  std::set<int> ranks;
  std::set<size_t> cut_dims;
  for (size_t i = 0; i < entry.chunks().size(); ++i) {
    if (entry.boxes()[i].empty()) continue;
    if (!ranks.insert(entry.chunks()[i].rank).second) return false;
    for (const size_t dim : dims) {
      if (entry.boxes()[i].size(dim) > 1) cut_dims.insert(dim);
    }
  }
  return cut_dims.size() > 1;
}

/// Chooses the dim that --world-size cuts each tensor on.
class DimChooser {
 public:
  DimChooser(const StateDict& state_dict, const LayoutOptions& options)
      : options_(options),
        nothing_is_split_(
            std::all_of(state_dict.entries().begin(), state_dict.entries().end(),
                        [](const Entry& entry) { return entry.chunks().size() <= 1; })) {}

  /// Returns nothing if the tensor stays whole.
  std::optional<size_t> choose(const Entry& entry) {
    const Shape& shape = entry.shape;
    if (shape.empty() || volume(shape) == 0) return std::nullopt;
    if (options_.shard_largest_dim) {
      return std::max_element(shape.begin(), shape.end()) - shape.begin();
    }
    if (const std::optional<int64_t> dim = options_.shard_dim) {
      return std::clamp<int64_t>(*dim < 0 ? *dim + std::ssize(shape) : *dim, 0,
                                 std::ssize(shape) - 1);
    }
    if (entry.traits().split_dim) return entry.traits().split_dim;
    if (nothing_is_split_) return 0;
    const std::vector<size_t> dims = split_dims(entry);
    if (dims.empty()) return std::nullopt;
    if (dims.size() > 1 && shows_a_mesh(entry, dims)) split_on_several.push_back(entry.key);
    const auto long_enough = std::find_if(
        dims.begin(), dims.end(), [&](size_t dim) { return shape[dim] >= options_.world_size; });
    return long_enough != dims.end() ? *long_enough : longest_of(dims, shape);
  }

  std::vector<std::string> split_on_several;

 private:
  const LayoutOptions& options_;
  bool nothing_is_split_;
};

/// A loader reads whole records, so each tensor of a stack gets its own.
Holding hold_each_of_stack(const Entry& entry, size_t stacked_dims, int world_size) {
  const Box stack = whole_box(Dims(entry.shape).first(stacked_dims));
  if (volume(stack.sizes) <= 1) return hold_everywhere(entry);
  Holding holding{.boxes = BoxList(entry.shape.size())};
  Box box = whole_box(entry.shape);
  std::fill_n(box.sizes.begin(), stacked_dims, 1);
  for (int64_t i = 0; i < volume(stack.sizes); ++i) {
    std::ranges::copy(position_in(stack, i), box.offsets.begin());
    holding.add(box, static_cast<int>(i % world_size));
  }
  return holding;
}

/// Gives each chunk to the rank that has got the fewest bytes so far.
class ChunkDealer {
 public:
  explicit ChunkDealer(int world_size) : world_size_(world_size) {}

  Holding deal(const Entry& entry) {
    Holding holding{.boxes = BoxList(entry.shape.size())};
    for (size_t i = 0; i < entry.boxes().size(); ++i) {
      if (entry.boxes()[i].empty()) continue;
      const bool all_have_some = std::ssize(loads_) == world_size_;
      const auto [bytes, rank] = all_have_some ? loads_.top() : Load(0, loads_.size());
      if (all_have_some) loads_.pop();
      loads_.emplace(bytes + entry.box_bytes(entry.boxes()[i]), rank);
      holding.add(entry.boxes()[i], rank);
    }
    return holding;
  }

 private:
  using Load = std::pair<int64_t, int>;  ///< Bytes, and the rank.

  int world_size_;
  std::priority_queue<Load, std::vector<Load>, std::greater<>> loads_;
};

Holding hold_chunked(const Shape& shape, size_t dim, int world_size) {
  Holding holding{.boxes = BoxList(shape.size())};
  const auto count = static_cast<size_t>(std::min<int64_t>(world_size, shape[dim]));
  holding.boxes.reserve(count);
  holding.ranks.reserve(count);
  Box box = whole_box(shape);
  for (int rank = 0; rank < world_size; ++rank) {
    const Interval shard = torch_chunk(shape[dim], world_size, rank);
    if (shard.size == 0) break;
    box.offsets[dim] = shard.begin;
    box.sizes[dim] = shard.size;
    holding.add(box, rank);
  }
  return holding;
}

/// Tensors of one shape that are cut alike share their holding, which may have thousands of boxes.
class EvenHoldings {
 public:
  explicit EvenHoldings(int world_size) : world_size_(world_size) {}

  /// With no `dim`, the entry stays whole.
  const Holding& of(const Entry& entry, std::optional<size_t> dim) {
    const auto known = known_.find(std::tie(entry.shape, dim));
    if (known != known_.end()) return known->second;
    Holding holding = dim ? hold_chunked(entry.shape, *dim, world_size_) : hold_everywhere(entry);
    return known_.emplace(std::tuple(entry.shape, dim), std::move(holding)).first->second;
  }

 private:
  int world_size_;
  std::map<std::tuple<Shape, std::optional<size_t>>, Holding, std::less<>> known_;
};

}  // namespace

Holding hold_everywhere(const EntryInfo& entry) {
  return {.boxes = whole_box_list(entry.shape), .everywhere = true};
}

Holding hold_as_stored(const Entry& entry, int world_size) {
  if (const auto stacked = entry.traits().stacked_dims) {
    return hold_each_of_stack(entry, *stacked, world_size);
  }
  Holding holding{.boxes = BoxList(entry.shape.size())};
  for (size_t i = 0; i < entry.chunks().size(); ++i) {
    if (entry.boxes()[i].empty()) continue;
    holding.add(entry.boxes()[i], entry.chunks()[i].rank % world_size);
  }
  if (holding.boxes.empty()) {
    holding.add(whole_box(entry.shape),
                entry.chunks().empty() ? 0 : entry.chunks()[0].rank % world_size);
  }
  holding.everywhere = holding.boxes.size() == 1;
  return holding;
}

Layout layout_as_stored(const StateDict& state_dict) {
  return layout_like(state_dict, state_dict, /*exact=*/true);
}

bool fully_shard_may_cut(const Entry& entry) {
  return entry.role == EntryRole::weight && is_floating(entry.dtype);
}

void warn_of_uneven_splits(std::span<const std::string> keys, Findings& warnings) {
  warnings.warn_of_keys(Code::uneven_split,
                        "these are split unevenly on a dim other than 0, which the fully_shard of "
                        "PyTorch 2.14 refuses and that of 2.16 takes",
                        keys);
}

Layout layout_for_world_size(const StateDict& state_dict, const LayoutOptions& options,
                             Findings& warnings) {
  Layout layout{.world_size = options.world_size};
  layout.holdings.reserve(state_dict.entries().size());
  DimChooser chooser(state_dict, options);
  // A dim that the source was cut on may be that of tensor or expert parallelism, or of a stack.
  const bool chooses_dims = options.shard_dim || options.shard_largest_dim;
  std::vector<std::string> uneven;
  ChunkDealer dealer(layout.world_size);
  EvenHoldings even(layout.world_size);
  for (const Entry& entry : state_dict.entries()) {
    if (entry.traits().keeps_chunks && !chooses_dims && entry.tensor_bytes() > 0) {
      layout.holdings.push_back(dealer.deal(entry));
      continue;
    }
    const std::optional<size_t> dim = chooser.choose(entry);
    layout.holdings.push_back(even.of(entry, dim));
    if (dim && chooses_dims && fully_shard_may_cut(entry) &&
        fully_shard_refuses(entry.shape, Shape{layout.world_size},
                            std::vector<Placement>{{.dim = *dim}}, /*axis=*/0)) {
      uneven.push_back(entry.key);
    }
  }
  if (layout.world_size > 1) {
    warnings.warn_of_keys(
        Code::mesh_lost,
        "tensors that were split on several dims are now split on one; use --layout to keep a mesh",
        chooser.split_on_several);
  }
  warn_of_uneven_splits(uneven, warnings);
  return layout;
}

Layout layout_like(const StateDict& state_dict, const StateDict& like, bool exact) {
  const std::string misfit =
      fmt::format("{} does not fit {}", printable(like.path()), printable(state_dict.path()));
  Layout layout{.world_size = ranks_of(like)};

  for (const Entry& entry : state_dict.entries()) {
    const Entry* found = like.find(entry.key);
    if (found == nullptr) {
      // A counter stays whole as an object does, so it needs no pattern.
      if (exact || (entry.is_tensor && entry.role != EntryRole::counter)) {
        throw_cannot_run("{}: it has no {}", misfit, quote(entry.key));
      }
      layout.holdings.push_back(hold_everywhere(entry));
      continue;
    }
    const Entry& other = *found;
    if (other.is_tensor != entry.is_tensor || other.shape != entry.shape ||
        (exact && other.dtype != entry.dtype)) {
      throw_cannot_run("{}: it has {} as {}, not {}", misfit, quote(entry.key),
                       describe_entry(other), describe_entry(entry));
    }
    layout.holdings.push_back(hold_as_stored(other, layout.world_size));
  }
  for (const Entry& other : like.entries()) {
    if (exact && state_dict.find(other.key) == nullptr) {
      throw_cannot_run("{}: only it has {}", misfit, quote(other.key));
    }
  }
  return layout;
}

std::vector<size_t> split_dims(const Entry& entry) {
  // Empty chunks count only if the others show no cut. A tensor of one row on four ranks has three
  // empty chunks, and is still split by rows.
  for (const bool of_empty : {false, true}) {
    std::vector<size_t> dims;
    for (size_t dim = 0; dim < entry.boxes().ndim(); ++dim) {
      for (size_t i = 0; i < entry.boxes().size(); ++i) {
        if (entry.boxes()[i].begin(dim) == 0 || entry.boxes()[i].empty() != of_empty) continue;
        dims.push_back(dim);
        break;
      }
    }
    if (!dims.empty()) return dims;
  }
  return {};
}

std::string describe_sharding(const Entry& entry) {
  int64_t chunks = 0;
  for (size_t i = 0; i < entry.boxes().size(); ++i) chunks += entry.boxes()[i].empty() ? 0 : 1;
  if (chunks <= 1) return "whole";
  const std::vector<size_t> dims = split_dims(entry);
  if (dims.empty()) return count_of(chunks, "chunk");
  if (dims.size() == 1) return fmt::format("dim {} in {}", dims[0], chunks);
  std::vector<std::string> names;
  std::vector<std::string> counts;
  double cells = 1;
  for (const size_t dim : dims) {
    std::set<int64_t> cuts;
    for (size_t i = 0; i < entry.boxes().size(); ++i) {
      if (!entry.boxes()[i].empty()) cuts.insert(entry.boxes()[i].begin(dim));
    }
    names.push_back(std::to_string(dim));
    counts.push_back(std::to_string(cuts.size()));
    cells *= static_cast<double>(cuts.size());
  }
  if (cells != static_cast<double>(chunks)) return fmt::format("irregular in {}", chunks);
  return fmt::format("dims {} in {}", join(names, ","), join(counts, "x"));
}

int ranks_of(const StateDict& state_dict) {
  int ranks = state_dict.world_size().value_or(1);
  for (const Entry& entry : state_dict.entries()) {
    for_each_copy(entry, [&](ChunkRef chunk) { ranks = std::max(ranks, chunk.chunk().rank + 1); });
  }
  return ranks;
}

std::vector<RankLoad> loads_by_rank(std::span<const Entry> entries, int world_size) {
  std::vector<RankLoad> loads(world_size);
  for (const Entry& entry : entries) {
    for_each_copy(entry, [&](ChunkRef chunk) {
      loads[chunk.chunk().rank].bytes += entry.box_bytes(chunk.box());
      ++loads[chunk.chunk().rank].items;
    });
  }
  return loads;
}

}  // namespace shardkit
