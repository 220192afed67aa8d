#include "formats/deepspeed/partitions.hpp"

#include <algorithm>
#include <numeric>

#include "lib/base/bytes.hpp"
#include "lib/base/limits.hpp"
#include "lib/base/text.hpp"
#include "lib/numeric/dtype.hpp"

namespace shardkit::deepspeed {
namespace {

/// For each stored position, the optimizer's position of the parameter that lies there.
std::vector<size_t> stored_order(size_t count, int world_size, Packing packing) {
  const size_t step = packing.round_robin ? world_size : 1;
  std::vector<size_t> order;
  for (size_t first = 0; first < std::min(step, count); ++first) {
    for (size_t i = first; i < count; i += step) order.push_back(i);
  }
  return order;
}

/// The alignment of the parameters, counted in elements of the first one's dtype.
int64_t alignment_of(std::span<const Param* const> params, Packing packing) {
  constexpr int64_t kAlignedBytes = 16;
  if (!packing.aligned || params.empty()) return 1;
  const std::optional<DType> dtype = params[0]->working_dtype;
  if (!dtype) {
    throw_cannot_run("parameter_alignment goes by the dtype of {}, which the module lacks",
                     quote(params[0]->name));
  }
  return kAlignedBytes / std::gcd(kAlignedBytes, element_bytes(*dtype));
}

bool may_share_dtype(const Param& a, const Param& b) {
  return !a.working_dtype || !b.working_dtype || a.working_dtype == b.working_dtype;
}

Share share_of_equal_partitions(int64_t size, int64_t partition, int rank) {
  const int64_t length = std::clamp<int64_t>(size - rank * partition, 0, partition);
  return {.begin = rank * partition, .length = length, .padding = partition - length};
}

}  // namespace

Share stage_3_share(int64_t size, int world_size, int rank) {
  return share_of_equal_partitions(size, ceil_div(size, world_size), rank);
}

std::vector<size_t> stage_3_sub_groups(std::span<const Param* const> params, int world_size,
                                       double sub_group_size) {
  std::vector<size_t> counts;
  // Parameters of different dtypes never share a sub-group.
  for (size_t begin = 0, end = 0; begin < params.size(); begin = end) {
    int64_t total = 0;
    for (; end < params.size() && may_share_dtype(*params[end], *params[begin]); ++end) {
      total += ceil_div(params[end]->size(), world_size);
    }
    const bool is_split = static_cast<double>(total) > sub_group_size;
    int64_t length = 0;
    size_t count = 0;
    for (size_t i = begin; i < end; ++i) {
      length += ceil_div(params[i]->size(), world_size);
      ++count;
      if (i + 1 == end || (is_split && static_cast<double>(length) >= sub_group_size)) {
        counts.push_back(count);
        length = 0;
        count = 0;
      }
    }
  }
  return counts;
}

int64_t partition_length(int64_t group_length, int world_size) {
  return round_up(group_length, 2 * int64_t{world_size}) / world_size;
}

PackedGroup::PackedGroup(std::vector<const Param*> params, int world_size, Packing packing)
    : params_(std::move(params)),
      world_size_(world_size),
      order_(stored_order(params_.size(), world_size, packing)),
      offsets_(params_.size()) {
  const int64_t alignment = alignment_of(params_, packing);
  for (const size_t position : order_) {
    offsets_[position] = length_;
    length_ += params_[position]->size();
    gaps_.push_back(position == order_.back() ? 0 : round_up(length_, alignment) - length_);
    length_ += gaps_.back();
  }
  partition_length_ = partition_length(length_, world_size);
}

std::vector<const Param*> PackedGroup::stored_params() const {
  std::vector<const Param*> stored;
  for (const size_t position : order_) stored.push_back(params_[position]);
  return stored;
}

Share PackedGroup::share(int rank) const {
  return share_of_equal_partitions(length_, partition_length_, rank);
}

PackedGroup::Fragment PackedGroup::fragment_in(int rank, const Param* param, int64_t offset) const {
  const int64_t partition_begin = rank * partition_length_;
  const int64_t begin = std::max(offset, partition_begin);
  const int64_t end = std::min(offset + param->size(), partition_begin + partition_length_);
  return {.param = param,
          .begin = begin - offset,
          .start = begin - partition_begin,
          .length = end - begin};
}

std::vector<PackedGroup::Fragment> PackedGroup::contents(int rank) const {
  std::vector<Fragment> fragments;
  int64_t filled = 0;
  const auto fill_up_to = [&](int64_t start) {
    if (start > filled) fragments.push_back({.start = filled, .length = start - filled});
  };
  for (const size_t position : order_) {
    const Fragment fragment = fragment_in(rank, params_[position], offsets_[position]);
    if (fragment.length <= 0) continue;
    fill_up_to(fragment.start);
    fragments.push_back(fragment);
    filled = fragment.start + fragment.length;
  }
  fill_up_to(share(rank).length);
  return fragments;
}

std::vector<PackedGroup::Fragment> PackedGroup::slice_mapping(int rank) const {
  const bool has_gaps = std::ranges::any_of(gaps_, [](int64_t gap) { return gap > 0; });
  std::vector<Fragment> fragments;
  int64_t plain_offset = 0;
  for (size_t i = 0; i < params_.size(); ++i) {
    const Fragment fragment = fragment_in(rank, params_[i], has_gaps ? offsets_[i] : plain_offset);
    if (fragment.length > 0) fragments.push_back(fragment);
    plain_offset += params_[i]->size();
  }
  return fragments;
}

std::vector<const Param*> unpack_order(const FlatGroup& group, int world_size, Packing packing) {
  const std::vector<size_t> order = stored_order(group.params.size(), world_size, packing);
  std::vector<const Param*> params(order.size());
  for (size_t i = 0; i < order.size(); ++i) params[order[i]] = &group.params[i];
  return params;
}

}  // namespace shardkit::deepspeed
