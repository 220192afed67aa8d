#include "lib/model/entry.hpp"

#include <utility>

#include "lib/text/format.hpp"

namespace shardkit {

Entry::Entry(EntryInfo info, NestingPath path, const TensorTraits& traits)
    : EntryInfo(std::move(info)),
      boxes_(shape.size()),
      path_(std::move(path)),
      stored_key_(key),
      traits_(traits) {}

int64_t Entry::tensor_bytes() const {
  return is_tensor && !unusable_ ? volume(shape) * element_bytes(dtype) : 0;
}

int64_t Entry::box_bytes(BoxView box) const {
  const bool counts = is_tensor && !unusable_ && within_bounds(box, shape);
  return counts ? volume(box.sizes()) * element_bytes(dtype) : 0;
}

Entry Entry::emptied(Shape new_shape, const TensorTraits& traits) const {
  Entry empty({key, is_tensor, dtype, std::move(new_shape)}, path_, traits);
  empty.stored_key_ = stored_key_;
  empty.unusable_ = unusable_;
  return empty;
}

Entry Entry::copied_to(std::string new_key, NestingPath path) const {
  Entry copy = *this;
  copy.rename(std::move(new_key), std::move(path));
  copy.stored_key_ = copy.key;
  return copy;
}

void Entry::reserve_chunks(size_t count) {
  boxes_.reserve(count);
  chunks_.reserve(count);
}

void Entry::add_replica(uint32_t of, Chunk chunk) {
  if (of >= chunks_.size()) throw std::logic_error("a replica is of no chunk");
  replicas_.push_back({of, chunk});
}

void Entry::rename(std::string new_key, NestingPath path) {
  key = std::move(new_key);
  path_ = std::move(path);
}

std::string describe_entry(const EntryInfo& entry) {
  return entry.is_tensor ? fmt::format("{} {}", dtype_name(entry.dtype), format_shape(entry.shape))
                         : "an object";
}

NestingPath path_or_key(const Entry& entry) {
  return entry.path().empty() ? NestingPath{entry.key} : entry.path();
}

}  // namespace shardkit
