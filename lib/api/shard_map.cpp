#include "shardkit/inspect.hpp"

#include <optional>
#include <set>

#include "lib/base/text.hpp"
#include "lib/geometry/box_index.hpp"
#include "lib/geometry/coverage.hpp"
#include "lib/inventory/checkpoint.hpp"
#include "lib/layout/layout.hpp"

namespace shardkit {

struct ShardMap::State {
  Shape shape;
  std::vector<size_t> split_dims;
  /// The part of each chunk that lies inside the tensor, where there is such a part, and its owner.
  BoxList boxes;
  std::vector<int> ranks;
  std::optional<BoxIndex> index;
  std::vector<Box> gaps;
  std::vector<Box> overlaps;
};

ShardMap::ShardMap(const Checkpoint& checkpoint, const std::string& key) {
  const PartView part = checkpoint.readable_view(checkpoint.part_with_key(key));
  const Entry& entry = part.shown->entry(key);
  if (!entry.is_tensor) throw_cannot_run("{} is no tensor", quote(key));
  if (entry.unusable()) {
    throw_cannot_run("the index of {} is damaged, so it has no map", quote(key));
  }

  auto state = std::make_shared<State>();
  state->shape = entry.shape;
  state->split_dims = shardkit::split_dims(entry);
  state->boxes = BoxList(entry.shape.size());
  const Box whole = whole_box(entry.shape);
  for (size_t i = 0; i < entry.chunks().size(); ++i) {
    const BoxView box = entry.boxes()[i];
    if (box.empty() || !has_tame_bounds(box)) continue;
    const Box inside = intersection(box, whole);
    if (BoxView(inside).empty()) continue;
    state->boxes.push_back(inside);
    state->ranks.push_back(entry.chunks()[i].rank);
  }
  state->index.emplace(state->boxes);

  const Coverage coverage = find_coverage(entry.shape, state->boxes);
  state->gaps = coverage.gaps;
  for (const auto& [first, second] : coverage.overlaps) {
    state->overlaps.push_back(intersection(state->boxes[first], state->boxes[second]));
  }
  state_ = std::move(state);
}

const std::vector<size_t>& ShardMap::split_dims() const { return state_->split_dims; }

const std::vector<Box>& ShardMap::gaps() const { return state_->gaps; }

const std::vector<Box>& ShardMap::overlaps() const { return state_->overlaps; }

std::vector<int64_t> ShardMap::edges(size_t dim) const {
  if (dim >= state_->shape.size()) {
    throw_cannot_run("the shape {} has no dim {}", format_shape(state_->shape), dim);
  }
  std::set<int64_t> cuts{0, state_->shape[dim]};
  for (size_t i = 0; i < state_->boxes.size(); ++i) {
    cuts.insert({state_->boxes[i].begin(dim), state_->boxes[i].end(dim)});
  }
  return {cuts.begin(), cuts.end()};
}

std::vector<int> ShardMap::ranks_at(const Shape& element) const {
  const Box cell{element, Shape(element.size(), 1)};
  if (element.size() != state_->shape.size() || !within_bounds(cell, state_->shape)) {
    throw_cannot_run("the shape {} has no element {}", format_shape(state_->shape),
                     format_shape(element));
  }
  std::vector<int> ranks;
  for (const uint32_t chunk : state_->index->find(cell)) ranks.push_back(state_->ranks[chunk]);
  return ranks;
}

}  // namespace shardkit
