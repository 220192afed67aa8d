#include "lib/state_dict/entry.hpp"

#include <utility>

#include "lib/base/text.hpp"

namespace shardkit {
namespace {
const TensorTraits kNoTraits;
}

Entry::Entry(EntryInfo info, NestingPath path, const TensorTraits& traits)
    : EntryInfo(std::move(info)),
      boxes_(shape.size()),
      path_(std::move(path), key),
      traits_(traits == kNoTraits ? nullptr : std::make_shared<TensorTraits>(traits)) {}

const TensorTraits& Entry::traits() const { return traits_ ? *traits_ : kNoTraits; }

void Entry::set_made_from(std::string text) {
  auto changed = std::make_shared<TensorTraits>(traits());
  changed->made_from = std::move(text);
  traits_ = std::move(changed);
}

TensorTraits& Entry::own_traits() {
  const auto copy = std::make_shared<TensorTraits>(traits());
  traits_ = copy;
  return *copy;
}

void Entry::keep_in_float32() { own_traits().is_kept_in_float32 = true; }

void Entry::keep_chunks() { own_traits().keeps_chunks = true; }

void Entry::mark_padded_to(int64_t elements) { own_traits().padded_to = elements; }

int64_t Entry::tensor_bytes() const {
  return is_tensor && !unusable_ ? volume(shape) * element_bytes(dtype) : 0;
}

int64_t Entry::box_bytes(BoxView box) const {
  const bool counts = is_tensor && !unusable_ && within_bounds(box, shape);
  return counts ? volume(box.sizes()) * element_bytes(dtype) : 0;
}

Entry Entry::emptied(Shape new_shape, const TensorTraits& traits) const {
  Entry empty({key, is_tensor, dtype, std::move(new_shape)}, {}, traits);
  empty.role = role;
  empty.agreement = agreement;
  empty.path_ = path_;
  empty.stored_key_ = stored_key_;
  empty.unusable_ = unusable_;
  return empty;
}

Entry Entry::copied_to(std::string new_key, NestingPath path) const {
  Entry copy = *this;
  copy.rename(std::move(new_key), std::move(path));
  copy.stored_key_ = nullptr;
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
  if (!stored_key_) stored_key_ = std::make_shared<std::string>(std::move(key));
  key = std::move(new_key);
  path_ = PackedPath(std::move(path), key);
}

std::string describe_entry(const EntryInfo& entry) {
  return entry.is_tensor ? fmt::format("{} {}", dtype_name(entry.dtype), format_shape(entry.shape))
                         : "an object";
}

NestingPath path_or_key(const Entry& entry) {
  return entry.has_path() ? entry.unpack_path() : NestingPath{entry.key};
}

}  // namespace shardkit
