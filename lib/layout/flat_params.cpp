#include "lib/layout/flat_params.hpp"

#include <algorithm>
#include <numeric>

#include "lib/base/limits.hpp"
#include "lib/base/text.hpp"
#include "lib/numeric/dtype.hpp"

namespace shardkit {

std::vector<size_t> FlatParam::memory_order() const {
  std::vector<size_t> order(shape.size());
  std::iota(order.begin(), order.end(), 0);
  // The channels are dim 1, and move to the end: NCHW lies in memory as NHWC.
  if (channels_last) std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  return order;
}

Shape FlatParam::strides() const {
  Shape result(shape.size());
  const std::vector<size_t> order = memory_order();
  int64_t stride = 1;
  for (size_t i = order.size(); i-- > 0;) {
    result[order[i]] = stride;
    stride *= std::max<int64_t>(shape[order[i]], 1);
  }
  return result;
}

int64_t FlatUnit::used_elements() const {
  return params.back().offset + volume(params.back().shape);
}

int64_t FlatUnit::padded(int world_size) const { return round_up(used_elements(), world_size); }

int64_t FlatUnit::elements(int world_size) const {
  return use_orig_params ? padded(world_size) : used_elements();
}

void assign_offsets(FlatUnit& unit, DType compute_dtype) {
  constexpr int64_t kAlignmentBytes = 16;
  if (!is_floating(compute_dtype)) {
    throw_invalid("FSDP flattens no {} parameters", dtype_name(compute_dtype));
  }
  const int64_t alignment =
      unit.use_orig_params ? kAlignmentBytes / element_bytes(compute_dtype) : 1;
  int64_t end = 0;
  for (FlatParam& param : unit.params) {
    if (param.shape.empty()) {
      throw_invalid("FSDP flattens no scalar, such as {}", quote(param.name));
    }
    param.offset = round_up(end, alignment);
    end = param.offset + volume(param.shape);
    if (end > limits::kTensorBytes) throw_invalid("it is past the limit of a tensor's size");
  }
  if (end == 0) throw_invalid("it has no elements");
}

FlatShard shard_of(const FlatUnit& unit, int world_size, int rank) {
  const int64_t length = unit.padded(world_size) / world_size;
  const int64_t begin = rank * length;
  FlatShard shard{.padding =
                      length - torch_chunk(unit.elements(world_size), world_size, rank).size};
  for (size_t i = 0; i < unit.params.size(); ++i) {
    const int64_t param_begin = unit.params[i].offset;
    const int64_t param_end = param_begin + volume(unit.params[i].shape);
    if (param_begin >= begin + length || param_end <= begin) continue;
    const int64_t first = std::max(begin, param_begin);
    const int64_t end = std::min(begin + length, param_end);
    shard.parts.push_back({.param = i,
                           .elements = {.begin = first - param_begin, .size = end - first},
                           .offset_in_shard = first - begin});
  }
  return shard;
}

}  // namespace shardkit
