#include "formats/megatron/state_views.hpp"

#include <algorithm>

#include "lib/base/text.hpp"

namespace shardkit::megatron {
namespace {

Entry empty_state(const Entry& weight, std::string_view slot, DType dtype) {
  Entry state({.key = key_of_state(slot, weight.key), .dtype = dtype, .shape = weight.shape});
  state.role = EntryRole::optimizer_state;
  state.agreement = Agreement::drifting;
  return state;
}

/// Where some elements lie in the tensor that a stored chunk is.
struct InChunk {
  ChunkRef chunk;
  int64_t offset = 0;
};

/// Gives `state` the elements [begin, end) of `block`, flattened. The first of `copies` makes the
/// chunks, and the others their replicas.
void add_flat_range(StateDictBuilder& builder, Entry& state, BoxView block, int64_t begin,
                    int64_t end, std::span<const InChunk> copies) {
  const Shape strides = row_major_strides(block.sizes());
  int64_t done = 0;
  for (Box box : boxes_of_flat_range(block.sizes(), begin, end)) {
    for (size_t dim = 0; dim < block.ndim(); ++dim) box.offsets[dim] += block.begin(dim);
    const auto number = static_cast<uint32_t>(state.chunks().size());
    for (const InChunk& copy : copies) {
      Chunk chunk = copy.chunk.chunk();
      chunk.view = builder.add_view({.offset = copy.offset + done,
                                     .strides = strides,
                                     .within_tensor_of = volume(copy.chunk.box().sizes())});
      if (&copy == copies.data()) {
        state.add_chunk(box, chunk);
      } else {
        state.add_replica(number, chunk);
      }
    }
    done += volume(box.sizes);
  }
}

class BucketViewer {
 public:
  explicit BucketViewer(StateDictBuilder& builder) : builder_(builder) {}

  /// `copies` are the spots of one chunk. It is cut wherever DP has cut any of them.
  void add_chunk(Entry& state, const std::string& slot, std::span<const Spot> copies) {
    const BoxView block = copies[0].weight->boxes()[copies[0].chunk];
    const int64_t length = volume(block.sizes());
    for (int64_t begin = 0, end = 0; begin < length; begin = end) {
      end = length;
      std::vector<InChunk> stored;
      for (const Spot& copy : copies) {
        const FlatArray& array = copy.bucket->slots.at(slot);
        const size_t position = array.chunk_at(copy.begin + begin);
        const BoxView box = array.box(position);
        end = std::min(end, box.end(0) - copy.begin);
        stored.push_back(
            {{array.entry, array.chunks[position]}, copy.begin + begin - box.begin(0)});
        std::vector<bool>& is_viewed = is_viewed_[array.entry];
        is_viewed.resize(array.entry->chunks().size());
        is_viewed[array.chunks[position]] = true;
      }
      add_flat_range(builder_, state, block, begin, end, stored);
    }
  }

  [[nodiscard]] std::vector<Entry> padding() const {
    std::vector<Entry> all;
    for (const auto& [array, is_viewed] : is_viewed_) {
      for (size_t i = 0; i < is_viewed.size(); ++i) {
        const BoxView box = array->boxes()[i];
        if (is_viewed[i] || box.empty()) continue;
        Entry& gap = all.emplace_back(EntryInfo{
            .key = array->key + to_string(box), .dtype = array->dtype, .shape = {box.size(0)}});
        gap.add_chunk(whole_box(gap.shape), array->chunks()[i]);
      }
    }
    return all;
  }

 private:
  StateDictBuilder& builder_;
  std::map<const Entry*, std::vector<bool>> is_viewed_;  ///< For each chunk of each flat array.
};

/// The first of `spots`, and those right after it for which `field` is the same.
template <class Field>
std::span<const Spot> first_run(std::span<const Spot> spots, Field Spot::*field) {
  const auto differs = [&](const Spot& spot) { return spot.*field != spots[0].*field; };
  return {spots.begin(), std::ranges::find_if(spots, differs)};
}

}  // namespace

std::string key_of_state(std::string_view slot, std::string_view weight_key) {
  return fmt::format("optimizer.state.{}.{}", slot, weight_key);
}

void pair_masters_with_weights(StateDictBuilder& builder, bool may_lag) {
  for (const Entry& weight : builder.so_far().entries()) {
    std::string master = key_of_state(kMasterSlot, weight.key);
    if (builder.so_far().find(master) == nullptr) continue;
    builder.add_working_copy({std::move(master), weight, /*proves_placement=*/true, may_lag});
  }
}

StateOfBuckets view_buckets(StateDictBuilder& builder, std::vector<Spot> spots) {
  std::ranges::stable_sort(spots, {},
                           [](const Spot& one) { return std::pair(one.weight, one.chunk); });
  BucketViewer viewer(builder);
  StateOfBuckets made;
  for (std::span<const Spot> rest = spots; !rest.empty();) {
    const std::span<const Spot> of_weight = first_run(rest, &Spot::weight);
    rest = rest.subspan(of_weight.size());
    for (const auto& [slot, array] : of_weight[0].bucket->slots) {
      Entry& state =
          made.entries.emplace_back(empty_state(*of_weight[0].weight, slot, array.entry->dtype));
      for (std::span<const Spot> left = of_weight; !left.empty();) {
        const std::span<const Spot> copies = first_run(left, &Spot::chunk);
        left = left.subspan(copies.size());
        viewer.add_chunk(state, slot, copies);
      }
    }
  }
  made.padding = viewer.padding();
  return made;
}

Entry view_blocks(StateDictBuilder& builder, const Entry& blocks, const Entry& weight,
                  std::string_view slot) {
  Entry state = empty_state(weight, slot, blocks.dtype);
  const size_t ndim = weight.shape.size();
  // Some versions leave a weight of one dim in its own shape.
  const bool has_grid = blocks.shape != weight.shape;
  Box block = whole_box(weight.shape);
  bool fits = blocks.shape.size() == ndim + 1 && volume(blocks.shape) == volume(weight.shape);
  for (size_t dim = 0; fits && dim < ndim; ++dim) {
    fits = blocks.shape[dim] > 0 && weight.shape[dim] % blocks.shape[dim] == 0;
    if (fits) block.sizes[dim] /= blocks.shape[dim];
  }
  if (has_grid && !fits) {
    throw_cannot_run("{} is {}, which makes no blocks of {}", quote(blocks.key),
                     describe_entry(blocks), describe_entry(weight));
  }
  for (uint32_t chunk = 0; chunk < blocks.chunks().size(); ++chunk) {
    const BoxView stored = blocks.boxes()[chunk];
    if (stored.empty()) continue;
    if (!has_grid) {
      state.add_chunk(stored, blocks.chunks()[chunk]);
      continue;
    }
    const BoxView cells(stored.offsets().data(), stored.sizes().data(), ndim);
    for (int64_t i = 0; i < volume(cells.sizes()); ++i) {
      block.offsets = position_in(cells, i);
      for (size_t dim = 0; dim < ndim; ++dim) block.offsets[dim] *= block.sizes[dim];
      const InChunk copy{{&blocks, chunk}, i * stored.size(ndim)};
      add_flat_range(builder, state, block, stored.begin(ndim), stored.end(ndim), {&copy, 1});
    }
  }
  return state;
}

}  // namespace shardkit::megatron
