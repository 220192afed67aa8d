#include "lib/layout/layout.hpp"

#include <algorithm>

#include "lib/base/text.hpp"
#include "lib/layout/sharding.hpp"

namespace shardkit {
namespace {

size_t longest_of(const std::vector<size_t>& dims, const Shape& shape) {
  return *std::max_element(dims.begin(), dims.end(),
                           [&](size_t a, size_t b) { return shape[a] < shape[b]; });
}

/// Chooses the dim that --world-size cuts each tensor on.
class DimChooser {
 public:
  DimChooser(const StateDict& state_dict, const LayoutOptions& options)
      : options_(options),
        nothing_is_split_(
            std::all_of(state_dict.entries().begin(), state_dict.entries().end(),
                        [](const Entry& entry) { return entry.chunks().size() <= 1; })) {}

  /// None if it stays whole.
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
    if (dims.size() > 1) split_on_several.push_back(entry.key);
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

Holding hold_chunked(const Shape& shape, size_t dim, int world_size) {
  Holding holding{.boxes = BoxList(shape.size())};
  const auto count = static_cast<size_t>(std::min<int64_t>(world_size, shape[dim]));
  holding.boxes.reserve(count);
  holding.ranks.reserve(count);
  Box box = whole_box(shape);
  for (int rank = 0; rank < world_size; ++rank) {
    const Interval piece = torch_chunk(shape[dim], world_size, rank);
    if (piece.size == 0) break;
    box.offsets[dim] = piece.begin;
    box.sizes[dim] = piece.size;
    holding.add(box, rank);
  }
  return holding;
}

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

void warn_of_uneven_splits(std::span<const std::string> keys, Findings& warnings) {
  warnings.warn_of_keys(
      Code::uneven_split,
      "fully_shard would refuse this layout, since it splits unevenly on a dim other than 0", keys);
}

Layout layout_for_world_size(const StateDict& state_dict, const LayoutOptions& options,
                             Findings& warnings) {
  Layout layout{.world_size = options.world_size};
  layout.holdings.reserve(state_dict.entries().size());
  DimChooser chooser(state_dict, options);
  std::vector<std::string> uneven;
  for (const Entry& entry : state_dict.entries()) {
    const std::optional<size_t> dim = chooser.choose(entry);
    layout.holdings.push_back(dim ? hold_chunked(entry.shape, *dim, layout.world_size)
                                  : hold_everywhere(entry));
    if (dim && fully_shard_refuses(entry.shape, Shape{layout.world_size},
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

Layout layout_like(const StateDict& state_dict, const StateDict& model, bool exact) {
  const std::string misfit =
      fmt::format("{} does not fit {}", printable(model.path()), printable(state_dict.path()));
  Layout layout{.world_size = ranks_of(model)};

  for (const Entry& entry : state_dict.entries()) {
    const Entry* found = model.find(entry.key);
    if (found == nullptr) {
      if (exact || entry.is_tensor) throw_cannot_run("{}: it has no {}", misfit, quote(entry.key));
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
  for (const Entry& other : model.entries()) {
    if (exact && state_dict.find(other.key) == nullptr) {
      throw_cannot_run("{}: only it has {}", misfit, quote(other.key));
    }
  }
  return layout;
}

}  // namespace shardkit
