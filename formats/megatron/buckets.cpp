#include "formats/megatron/buckets.hpp"

#include <algorithm>
#include <array>

#include "lib/base/keys.hpp"
#include "lib/base/limits.hpp"
#include "lib/base/text.hpp"
#include "lib/numeric/dtype.hpp"

namespace shardkit::megatron {
namespace {

constexpr std::string_view kBeforeRank = "optimizer.distributed.dp_group_idx_";
constexpr std::array kObjects = {"optimizer", "grad_scaler", "per_bucket_numel",
                                 "per_bucket_numel_unpadded"};

[[noreturn]] void throw_unknown_key(const Entry& entry) {
  throw_cannot_run("{} is not understood", quote(entry.key));
}

/// Takes a key apart at its dots. The name of a dtype may have dots too.
class KeyCursor {
 public:
  explicit KeyCursor(const Entry& entry) : entry_(entry), rest_(entry.key) {}

  [[nodiscard]] std::string_view rest() const { return rest_; }

  /// Passes `words`, a number and a dot. The number is below `limit`.
  size_t number_after(std::string_view words, size_t limit) {
    const size_t dot = rest_.find('.', words.size());
    const std::vector<int64_t> numbers =
        match_numbers(std::string(words) + "#", rest_.substr(0, dot));
    if (numbers.empty() || dot == rest_.npos || std::cmp_greater_equal(numbers[0], limit)) {
      throw_unknown_key(entry_);
    }
    rest_.remove_prefix(dot + 1);
    return numbers[0];
  }

  std::string_view text_before(std::string_view words) {
    const std::string_view text = rest_.substr(0, rest_.find(words));
    rest_.remove_prefix(text.size());
    return text;
  }

 private:
  const Entry& entry_;
  std::string_view rest_;
};

template <class T>
T& grown_to(std::vector<T>& items, size_t position) {
  if (position >= items.size()) items.resize(position + 1);
  return items[position];
}

FlatArray flat_array_of(const Entry& entry) {
  if (entry.shape.size() != 1 || !entry.replicas().empty()) throw_unknown_key(entry);
  if (entry.dtype != DType::float32) {
    throw_cannot_run("{} is {}, and only float32 state is placed", quote(entry.key),
                     dtype_name(entry.dtype));
  }
  FlatArray array{.entry = &entry};
  for (uint32_t chunk = 0; chunk < entry.chunks().size(); ++chunk) {
    if (!entry.boxes()[chunk].empty()) array.chunks.push_back(chunk);
  }
  std::ranges::sort(array.chunks, {},
                    [&](uint32_t chunk) { return entry.boxes()[chunk].begin(0); });
  return array;
}

void add_entry(const Entry& entry, std::vector<Optimizer>& optimizers) {
  constexpr size_t kMostOptimizers = 2;
  constexpr size_t kMostBuffers = 1 << 8;
  constexpr size_t kMostBuckets = 1 << 12;
  KeyCursor key(entry);
  const bool is_chained = !key.rest().starts_with(kBeforeRank);
  Optimizer& optimizer =
      grown_to(optimizers, is_chained ? key.number_after("chained_", kMostOptimizers) : 0);
  RankState& rank = optimizer[static_cast<int64_t>(key.number_after(kBeforeRank, limits::kRanks))];
  if (!entry.is_tensor) {
    const std::string name(key.text_before("/shard_0_1"));
    if (std::ranges::count(kObjects, name) == 0 || !rank.objects.emplace(name, &entry).second) {
      throw_unknown_key(entry);
    }
    return;
  }
  GradientBuffer& buffer = grown_to(rank.buffers, key.number_after("gbuf_idx_", kMostBuffers));
  buffer.dtype = key.text_before(".bucket_idx_");
  Bucket& bucket = grown_to(buffer.buckets, key.number_after(".bucket_idx_", kMostBuckets));
  if (!bucket.slots.emplace(key.rest(), flat_array_of(entry)).second) throw_unknown_key(entry);
  bucket.length = entry.shape[0];
}

/// `first` is the bucket whose slots all others must have.
void require_whole(const Bucket& bucket, const Bucket*& first) {
  if (first == nullptr) first = &bucket;
  const auto is_alike = [&](const auto& slot, const auto& of_first) {
    return slot.first == of_first.first && slot.second.entry->shape[0] == bucket.length;
  };
  if (!bucket.slots.contains(kMasterSlot) ||
      !std::ranges::equal(bucket.slots, first->slots, is_alike)) {
    throw_cannot_run("a bucket lacks its master weights or some of their moments");
  }
}

}  // namespace

size_t FlatArray::chunk_at(int64_t element) const {
  const auto begin_of = [&](uint32_t chunk) { return entry->boxes()[chunk].begin(0); };
  return std::ranges::upper_bound(chunks, element, {}, begin_of) - chunks.begin() - 1;
}

bool FlatArray::has_edge_at(int64_t element) const {
  return element == entry->shape[0] || box(chunk_at(element)).begin(0) == element;
}

bool GradientBuffer::is_of(DType wanted) const {
  // Before checkpoint_version 3.1 the gradients' dtype follows that of the parameters.
  return dtype == fmt::format("dtype_param_torch:{}", dtype_name(wanted)) ||
         dtype.starts_with(fmt::format("dtype_(torch.{},", dtype_name(wanted)));
}

bool is_of_bucketed_optimizer(const Entry& entry) {
  return entry.key.find(kBeforeRank) != std::string::npos;
}

std::vector<Optimizer> sort_into_optimizers(std::span<const Entry> entries) {
  std::vector<Optimizer> optimizers;
  for (const Entry& entry : entries) {
    if (is_of_bucketed_optimizer(entry)) add_entry(entry, optimizers);
  }
  const Bucket* first = nullptr;
  for (const Optimizer& optimizer : optimizers) {
    for (const auto& [number, rank] : optimizer) {
      for (const GradientBuffer& buffer : rank.buffers) {
        for (const Bucket& bucket : buffer.buckets) require_whole(bucket, first);
      }
    }
  }
  return optimizers;
}

}  // namespace shardkit::megatron
