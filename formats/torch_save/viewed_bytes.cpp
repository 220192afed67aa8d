#include "formats/torch_save/viewed_bytes.hpp"

#include <algorithm>
#include <unordered_set>

#include "lib/base/crc.hpp"
#include "lib/geometry/box.hpp"
#include "lib/numeric/dtype.hpp"
#include "lib/read/source.hpp"

namespace shardkit::torch_save {
namespace {

int64_t span_of(const ByteRuns& runs, size_t ndim) {
  return ndim == 0 ? runs.length : runs.dims[ndim - 1].span;
}

/// Requires a tensor that has elements. Dims that interleave, as only as_strided() makes them,
/// count as viewing all that they span, which bounds the number of runs by the storage's size.
ByteRuns runs_of(const PlainTensor& tensor) {
  const int64_t width = element_bytes(tensor.dtype);
  std::vector<ByteRuns::Dim> dims;
  for (size_t i = 0; i < tensor.shape.size(); ++i) {
    if (tensor.shape[i] == 1 || tensor.view.strides[i] == 0) continue;
    dims.push_back({.size = tensor.shape[i], .stride = tensor.view.strides[i] * width});
  }
  std::ranges::sort(dims, {}, &ByteRuns::Dim::stride);
  ByteRuns runs{.offset = tensor.view.offset * width, .length = width};
  for (ByteRuns::Dim dim : dims) {
    const int64_t inner = span_of(runs, runs.dims.size());
    dim.span = inner + (dim.size - 1) * dim.stride;
    if (dim.stride < inner || (dim.stride == inner && runs.dims.empty())) {
      runs.dims.clear();
      runs.length = dim.span;
    } else {
      runs.dims.push_back(dim);
    }
  }
  return runs;
}

/// Only the runs that do not repeat are counted, so this can miss that all is covered.
bool surely_cover(std::vector<ByteRuns> all, int64_t size) {
  std::ranges::sort(all, {}, &ByteRuns::offset);
  int64_t end = 0;
  for (const ByteRuns& runs : all) {
    if (runs.dims.empty() && runs.offset <= end) end = std::max(end, runs.offset + runs.length);
  }
  return end >= size;
}

class BlankedStorage final : public Readable {
 public:
  BlankedStorage(std::shared_ptr<const Readable> content, ByteRange range,
                 std::vector<ByteRuns> viewed)
      : content_(std::move(content)), range_(range), viewed_(std::move(viewed)) {}

  [[nodiscard]] int64_t size() const override { return range_.length; }

 private:
  void read_within(int64_t offset, std::span<char> into) const override {
    for (int64_t done = 0; done < std::ssize(into); done += kMiB) {
      const std::span<char> block = into.subspan(done, std::min(kMiB, std::ssize(into) - done));
      const std::string stored = content_->read({range_.offset + offset + done, std::ssize(block)});
      std::ranges::fill(block, '\0');
      for (const ByteRuns& runs : viewed_) {
        copy_runs(runs, runs.dims.size(), runs.offset - offset - done, stored, block);
      }
    }
  }

  /// Copies the runs along the first `ndim` dims. They start at `begin`, which may lie outside the
  /// block.
  static void copy_runs(const ByteRuns& runs, size_t ndim, int64_t begin, std::string_view from,
                        std::span<char> to) {
    const int64_t first = std::max<int64_t>(begin, 0);
    const int64_t end = std::min(begin + span_of(runs, ndim), std::ssize(to));
    if (first >= end) return;
    if (ndim == 0) {
      std::copy(from.begin() + first, from.begin() + end, to.begin() + first);
      return;
    }
    const int64_t stride = runs.dims[ndim - 1].stride;
    for (int64_t at = first - (first - begin) % stride; at < end; at += stride) {
      copy_runs(runs, ndim - 1, at, from, to);
    }
  }

  std::shared_ptr<const Readable> content_;
  ByteRange range_;
  std::vector<ByteRuns> viewed_;
};

uint32_t crc_in_blocks(const Readable& bytes, ByteRange range) {
  uint32_t crc = 0;
  for (int64_t done = 0; done < range.length; done += kMiB) {
    crc = crc_of(bytes.read({range.offset + done, std::min(kMiB, range.length - done)}), crc);
  }
  return crc;
}

}  // namespace

ViewedBytes::ViewedBytes(pickle::Value root, WorkBudget& budget) {
  std::unordered_set<const pickle::Node*> seen;
  std::vector<pickle::Value> pending{root};
  while (!pending.empty()) {
    const pickle::Value value = pending.back();
    pending.pop_back();
    if (!value.has_node() || !seen.insert(&value.node()).second) continue;
    budget.spend(value.items().size() + 1);
    if (value.is(pickle::Kind::persistent)) {
      held_whole_.insert(parse_storage(value.items()[0]).key);
      continue;
    }
    // A tensor of an unknown dtype is refused here, and its storage is then met by itself.
    std::optional<PlainTensor> tensor;
    if (value.is(pickle::Kind::call) && value.name().starts_with("_rebuild_")) {
      static_cast<void>(refusal_of([&] { tensor = as_storage_view(value); }));
    }
    if (!tensor) {
      pending.insert(pending.end(), value.items().begin(), value.items().end());
      continue;
    }
    std::vector<ByteRuns>& of_storage = runs_[tensor->storage.key];
    if (volume(tensor->shape) > 0) of_storage.push_back(runs_of(*tensor));
    pending.push_back(attributes_of(value).value_or(pickle::Value()));
  }
}

std::shared_ptr<const Readable> ViewedBytes::blanked(const StorageRef& storage,
                                                     std::shared_ptr<const Readable> content,
                                                     ByteRange range) const {
  const auto viewed = runs_.find(storage.key);
  if (viewed == runs_.end() || held_whole_.contains(storage.key) ||
      surely_cover(viewed->second, range.length)) {
    return nullptr;
  }
  return std::make_shared<BlankedStorage>(std::move(content), range, viewed->second);
}

uint32_t crc_of_blanked(const Readable& blanked, const Readable& content,
                        const Checksummed& stored) {
  if (stored.crc != 0) require_crc(crc_in_blocks(content, stored.bytes), stored.crc);
  return crc_in_blocks(blanked, {0, blanked.size()});
}

}  // namespace shardkit::torch_save
