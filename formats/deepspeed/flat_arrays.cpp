#include "formats/deepspeed/reader.hpp"

#include <algorithm>

#include "formats/deepspeed/partitions.hpp"
#include "lib/base/bytes.hpp"
#include "lib/base/limits.hpp"
#include "lib/transform/flat_space.hpp"

namespace shardkit::deepspeed {
namespace {

class ArrayPlacer {
 public:
  ArrayPlacer(StateDictBuilder& builder, const SavedJob& job, const FlatGroup& group,
              const FlatArray& array)
      : builder_(builder), world_size_(job.world_size), group_(group), array_(array) {
    for (size_t i = 0; i < group.params.size(); ++i) {
      offsets_.push_back(length_);
      length_ += group.params[i].size() + (group.gaps.empty() ? 0 : group.gaps[i]);
      if (length_ > limits::kStateDictBytes) throw_cannot_run("a group is past the size limit");
    }
    partition_length_ = partition_length(length_, world_size_);
  }

  bool place_stage_3() {
    int64_t needed = 0;
    for (const Param& param : group_.params) needed += ceil_div(param.size(), world_size_);
    if (!std::ranges::all_of(array_.partitions,
                             [&](const auto& one) { return one.length == needed; })) {
      return false;
    }
    const std::vector<size_t> entries = declare_all();
    for (int rank = 0; rank < world_size_; ++rank) {
      const FlatSpace space = space_of(rank);
      int64_t at = 0;
      for (size_t i = 0; i < entries.size(); ++i) {
        const Share share = stage_3_share(group_.params[i].size(), world_size_, rank);
        space.carve(builder_, entries[i],
                    {.flat_begin = at, .tensor_begin = share.begin, .length = share.length});
        at += share.length + share.padding;
      }
    }
    return true;
  }

  /// The partitions are of one length, but those at the end may have been saved without their
  /// padding.
  bool place_packed() {
    FlatSpace space;
    for (const FlatArray::Partition& partition : array_.partitions) {
      const bool is_short = partition.length < group_.length_on_rank_0;
      if (partition.length > partition_length_ ||
          (is_short && space.size() + partition.length < length_)) {
        return false;
      }
      if (partition.length > 0) space.append(partition.length, partition.chunk);
    }
    if (space.size() < length_) return false;
    const std::vector<size_t> entries = declare_all();
    for (size_t i = 0; i < entries.size(); ++i) {
      space.carve(builder_, entries[i],
                  {.flat_begin = offsets_[i], .length = group_.params[i].size()});
    }
    return true;
  }

  /// Under stages 1 and 2, Muon keeps all of each matrix that reaches into a rank's partition.
  [[nodiscard]] bool has_whole_matrices() const {
    for (int rank = 0; rank < world_size_; ++rank) {
      int64_t needed = 0;
      for (const size_t i : reaching_into(rank)) needed += group_.params[i].size();
      if (needed > 0 && array_.partitions[rank].length != needed) return false;
    }
    return true;
  }

  void place_whole_matrices() {
    const std::vector<size_t> entries = declare_all();
    for (int rank = 0; rank < world_size_; ++rank) {
      const FlatSpace space = space_of(rank);
      int64_t at = 0;
      for (const size_t i : reaching_into(rank)) {
        space.carve(builder_, entries[i], {.flat_begin = at, .length = group_.params[i].size()});
        at += group_.params[i].size();
      }
    }
  }

 private:
  [[nodiscard]] std::vector<size_t> reaching_into(int rank) const {
    std::vector<size_t> positions;
    for (size_t i = 0; i < offsets_.size(); ++i) {
      if (offsets_[i] < (rank + 1) * partition_length_ &&
          offsets_[i] + group_.params[i].size() > rank * partition_length_) {
        positions.push_back(i);
      }
    }
    return positions;
  }

  [[nodiscard]] FlatSpace space_of(int rank) const {
    FlatSpace space;
    const FlatArray::Partition& partition = array_.partitions[rank];
    if (partition.length > 0) space.append(partition.length, partition.chunk);
    return space;
  }

  std::vector<size_t> declare_all() {
    std::vector<size_t> entries;
    for (const Param& param : group_.params) {
      entries.push_back(declare_param(builder_, param, array_.state, array_.dtype));
    }
    return entries;
  }

  StateDictBuilder& builder_;
  int world_size_;
  const FlatGroup& group_;
  const FlatArray& array_;
  std::vector<int64_t> offsets_;
  int64_t length_ = 0;
  int64_t partition_length_ = 0;
};

}  // namespace

bool place_array(StateDictBuilder& builder, const SavedJob& job, const FlatGroup& group,
                 const FlatArray& array, bool uses_muon) {
  if (array.is_irregular) return false;
  ArrayPlacer placer(builder, job, group, array);
  if (!job.is_stage_3() && uses_muon && !array.state.empty() && placer.has_whole_matrices()) {
    placer.place_whole_matrices();
    return true;
  }
  return job.is_stage_3() ? placer.place_stage_3() : placer.place_packed();
}

}  // namespace shardkit::deepspeed
