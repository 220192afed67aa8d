#include "lib/transform/rearrange.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <mutex>
#include <set>

#include "lib/base/text.hpp"
#include "lib/geometry/box_index.hpp"
#include "lib/numeric/dtype.hpp"
#include "lib/read/record_reader.hpp"
#include "lib/transform/computed.hpp"

namespace shardkit {
namespace {

/// The axes that lie on one dim, from the outermost to the innermost.
std::vector<size_t> axes_on(const AxisMap& map, Dims sizes, size_t dim) {
  std::vector<size_t> axes;
  for (size_t axis = 0; axis < map.steps.size(); ++axis) {
    if (map.steps[axis].dim == dim && sizes[axis] > 1) axes.push_back(axis);
  }
  std::ranges::sort(axes, std::greater(), [&](size_t axis) { return map.steps[axis].length; });
  return axes;
}

Shape position_of(const AxisMap& map, Dims point) {
  Shape position = map.origin;
  for (size_t axis = 0; axis < point.size(); ++axis) {
    position[map.steps[axis].dim] += point[axis] * map.steps[axis].length;
  }
  return position;
}

Box bounds_of(const AxisMap& map, Dims sizes) {
  Box bounds{map.origin, Shape(map.origin.size(), 1)};
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    bounds.sizes[map.steps[axis].dim] += (sizes[axis] - 1) * map.steps[axis].length;
  }
  return bounds;
}

/// How many of the points that `axes` count lie before `limit` on their dim.
int64_t count_before(const AxisMap& map, Dims sizes, std::span<const size_t> axes, int64_t limit) {
  if (limit <= 0) return 0;
  if (axes.empty()) return 1;
  int64_t in_one_step = 1;
  for (const size_t axis : axes.subspan(1)) in_one_step *= sizes[axis];
  const int64_t length = map.steps[axes[0]].length;
  const int64_t steps = std::min(limit / length, sizes[axes[0]] - 1);
  return steps * in_one_step + count_before(map, sizes, axes.subspan(1), limit - steps * length);
}

/// The boxes, over the axes, of the elements that lie in `box` of the tensor.
std::vector<Box> axis_boxes_in(const AxisMap& map, Dims sizes, BoxView box) {
  std::vector<Box> found{whole_box(sizes)};
  for (size_t dim = 0; dim < box.ndim(); ++dim) {
    const std::vector<size_t> axes = axes_on(map, sizes, dim);
    const int64_t begin = count_before(map, sizes, axes, box.begin(dim) - map.origin[dim]);
    const int64_t end = count_before(map, sizes, axes, box.end(dim) - map.origin[dim]);
    if (begin >= end) return {};
    Shape counts;
    for (const size_t axis : axes) counts.push_back(sizes[axis]);
    std::vector<Box> narrowed;
    for (const Box& part : boxes_of_flat_range(counts, begin, end)) {
      for (Box so_far : found) {
        for (size_t i = 0; i < axes.size(); ++i) {
          so_far.offsets[axes[i]] = part.offsets[i];
          so_far.sizes[axes[i]] = part.sizes[i];
        }
        narrowed.push_back(std::move(so_far));
      }
    }
    found = std::move(narrowed);
  }
  return found;
}

/// A box over the axes, and where its elements lie in a record.
struct Block {
  Box box;
  View view;
};

/// How a block falls into boxes of the target, each with a view of its own.
struct Splitting {
  Shape sizes;    ///< The sizes of each box.
  Shape strides;  ///< The strides of each view.
  /// For each axis: how many boxes lie along it.
  Shape counts;
};

/// A box takes in the axes of a dim from the innermost on, for as long as each continues the last
/// both in the target and in the record.
Splitting split_block(const Block& block, const AxisMap& to) {
  const size_t ndim = to.origin.size();
  Splitting splitting{
      .sizes = Shape(ndim, 1), .strides = Shape(ndim, 1), .counts = block.box.sizes};
  for (size_t dim = 0; dim < ndim; ++dim) {
    int64_t& size = splitting.sizes[dim];
    const std::vector<size_t> axes = axes_on(to, block.box.sizes, dim);
    for (auto axis = axes.rbegin(); axis != axes.rend(); ++axis) {
      const int64_t stride = block.view.strides[*axis];
      if (to.steps[*axis].length != size || (size > 1 && stride != size * splitting.strides[dim])) {
        break;
      }
      if (size == 1) splitting.strides[dim] = stride;
      size *= block.box.sizes[*axis];
      splitting.counts[*axis] = 1;
    }
  }
  return splitting;
}

bool is_plain_copy(const Rearrangement& tensor) {
  if (tensor.moves.size() != 1) return false;
  const Move& move = tensor.moves[0];
  if (move.source->shape != tensor.info.shape || move.from.origin != move.to.origin) return false;
  for (size_t axis = 0; axis < move.sizes.size(); ++axis) {
    if (move.sizes[axis] > 1 && move.from.steps[axis] != move.to.steps[axis]) return false;
  }
  return true;
}

class Rearranger {
 public:
  Rearranger(StateDictBuilder& builder, int64_t most_views)
      : builder_(builder), most_views_(most_views) {}

  /// A record's header may put its chunk in any order, so a view of it must start from that.
  void read_headers(const StateDict& state_dict, const std::set<const Entry*>& entries,
                    const Runtime& runtime) {
    std::vector<ChunkRef> chunks;
    for (const Entry* entry : entries) {
      if (is_quantized(entry->dtype)) throw_cannot_run("{} is quantized", quote(entry->key));
      for_each_copy(*entry, [&](ChunkRef chunk) {
        if (!chunk.has_own_view() && !chunk.box().empty()) chunks.push_back(chunk);
      });
    }
    Source source(state_dict, runtime);
    PerWorker<RecordReader> readers(source.budget().workers);
    std::mutex mutex;
    parallel_for(chunks.size(), source.budget().workers, [&](int worker, size_t index) {
      runtime.check_cancelled();
      const ChunkRef chunk = chunks[index];
      RecordReader& reader = readers.get(worker, source);
      const TensorHeader header =
          with_file_context(state_dict, chunk, [&] { return reader.peek_header(chunk); });
      if (!header.foreign_type.empty()) {
        throw_cannot_run("{} is a {}, which cannot be cut", quote(chunk.entry->key),
                         printable(header.foreign_type));
      }
      if (header.view == View{.strides = row_major_strides(chunk.box().sizes())}) return;
      const std::lock_guard lock(mutex);
      unusual_views_[chunk.chunk().record] = header.view;
    });
  }

  Entry make(const Rearrangement& tensor) {
    Entry made(tensor.info, {}, tensor.traits);
    for (const Move& move : tensor.moves) {
      if (volume(move.sizes) == 0) continue;
      const auto [index, is_new] = indexes_.try_emplace(move.source, move.source->boxes());
      const std::vector<uint32_t> chunks = index->second.find(bounds_of(move.from, move.sizes));
      if (needs_too_many_views(move, chunks)) {
        add_reshaped(made, move, chunks);
      } else {
        add_views(made, move, chunks);
      }
    }
    if (made.chunks().empty()) made.add_chunk(whole_box(made.shape), {});
    return made;
  }

 private:
  [[nodiscard]] View view_of(ChunkRef chunk) const {
    if (chunk.has_own_view()) return builder_.so_far().own_view(chunk.chunk());
    const auto unusual = unusual_views_.find(chunk.chunk().record);
    if (unusual != unusual_views_.end()) return unusual->second;
    return {.strides = row_major_strides(chunk.box().sizes())};
  }

  [[nodiscard]] std::vector<Block> blocks_of(const Move& move, ChunkRef chunk) const {
    if (chunk.box().empty()) return {};
    const View stored = view_of(chunk);
    std::vector<Block> blocks;
    for (Box& box : axis_boxes_in(move.from, move.sizes, chunk.box())) {
      View view = stored;
      view.offset += offset_in(chunk.box(), stored.strides, position_of(move.from, box.offsets));
      view.strides.clear();
      for (size_t axis = 0; axis < move.sizes.size(); ++axis) {
        const AxisMap::Step& step = move.from.steps[axis];
        // The stride of a single element means nothing, and so may be any number.
        view.strides.push_back(box.sizes[axis] > 1 ? step.length * stored.strides[step.dim] : 0);
      }
      blocks.push_back({std::move(box), std::move(view)});
    }
    return blocks;
  }

  [[nodiscard]] bool needs_too_many_views(const Move& move,
                                          std::span<const uint32_t> chunks) const {
    for (const uint32_t chunk : chunks) {
      for (const Block& block : blocks_of(move, {move.source, chunk})) {
        if (volume(split_block(block, move.to).counts) > most_views_) return true;
      }
    }
    return false;
  }

  /// The boxes of the target that one stored copy fills, each with its chunk.
  std::vector<std::pair<Box, Chunk>> target_chunks_of(const Move& move, ChunkRef chunk) {
    std::vector<std::pair<Box, Chunk>> targets;
    for (const Block& block : blocks_of(move, chunk)) {
      const Splitting splitting = split_block(block, move.to);
      const Box corners{block.box.offsets, splitting.counts};
      for (int64_t i = 0; i < volume(splitting.counts); ++i) {
        const Shape corner = position_in(corners, i);
        View view = block.view;
        view.offset += offset_in(block.box, block.view.strides, corner);
        view.strides = splitting.strides;
        targets.emplace_back(
            Box{position_of(move.to, corner), splitting.sizes},
            Chunk{chunk.chunk().rank, chunk.chunk().record, builder_.add_view(std::move(view))});
      }
    }
    return targets;
  }

  void add_views(Entry& made, const Move& move, std::span<const uint32_t> chunks) {
    const Entry& source = *move.source;
    if (source.agreement != Agreement::counter && source.agreement != Agreement::none) {
      made.agreement = source.agreement;
    }
    for (const uint32_t chunk : chunks) {
      const auto first = static_cast<uint32_t>(made.chunks().size());
      const auto targets = target_chunks_of(move, {&source, chunk});
      for (const auto& [box, target] : targets) made.add_chunk(box, target);
      for (uint32_t number = 0; number < source.replicas().size(); ++number) {
        if (source.replicas()[number].of != chunk) continue;
        const auto copies = target_chunks_of(
            move, {&source, static_cast<uint32_t>(source.chunks().size()) + number});
        if (copies.size() != targets.size()) {
          throw_cannot_run("the ranks store {} in different orders", quote(source.key));
        }
        for (uint32_t i = 0; i < copies.size(); ++i) made.add_replica(first + i, copies[i].second);
      }
    }
  }

  /// With a dim for each axis, in the target's order, a chunk needs few views. Those elements in
  /// row-major order are then a record that the target views with as few.
  void add_reshaped(Entry& made, const Move& move, std::span<const uint32_t> chunks) {
    AxisMap by_axis{.steps = std::vector<AxisMap::Step>(move.sizes.size())};
    Shape shape;
    for (size_t dim = 0; dim < made.shape.size(); ++dim) {
      for (const size_t axis : axes_on(move.to, move.sizes, dim)) {
        by_axis.steps[axis].dim = shape.size();
        shape.push_back(move.sizes[axis]);
      }
    }
    by_axis.origin.resize(shape.size());
    Entry unfolded({.key = made.key, .dtype = made.dtype, .shape = shape});
    add_views(unfolded, {move.source, move.sizes, move.from, by_axis}, chunks);
    const Entry in_order = reshaped(builder_, std::move(unfolded), shape);
    add_views(made, {&in_order, move.sizes, by_axis, move.to}, std::array{uint32_t{0}});
  }

  StateDictBuilder& builder_;
  int64_t most_views_;
  std::map<uint32_t, View> unusual_views_;  ///< The views that are not row-major, by record.
  std::map<const Entry*, BoxIndex> indexes_;
};

}  // namespace

void add_rearranged(const StateDict& source, std::span<const Rearrangement> tensors,
                    const Runtime& runtime, StateDictBuilder& builder, int64_t most_views) {
  std::set<const Entry*> cut;
  for (const Rearrangement& tensor : tensors) {
    if (is_plain_copy(tensor)) continue;
    for (const Move& move : tensor.moves) cut.insert(move.source);
  }
  Rearranger rearranger(builder, most_views);
  rearranger.read_headers(source, cut, runtime);
  for (const Rearrangement& tensor : tensors) {
    if (!is_plain_copy(tensor)) {
      builder.add_entry(rearranger.make(tensor));
      continue;
    }
    const Entry& original = *tensor.moves[0].source;
    Entry copy = original.copied_to(tensor.info.key, {tensor.info.key});
    copy.set_path({});
    copy.set_made_from(tensor.traits.made_from);
    builder.add_entry(std::move(copy));
  }
}

}  // namespace shardkit
