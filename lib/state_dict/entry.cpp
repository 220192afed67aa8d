#include "lib/state_dict/entry.hpp"

#include <utility>

#include "lib/base/text.hpp"

namespace shardkit {
namespace {
const TensorTraits kNoTraits;
}

Entry::Entry(EntryInfo info, const NestingPath& path, const TensorTraits& traits)
    : EntryInfo(std::move(info)), boxes_(shape.size()), path_(path, key) {
  if (traits != kNoTraits) own_traits() = traits;
}

const TensorTraits& Entry::traits() const {
  return rare_ && rare_->traits ? *rare_->traits : kNoTraits;
}

Entry::Rare& Entry::own_rare() {
  if (rare_.use_count() != 1) rare_ = std::make_shared<Rare>(rare_ ? *rare_ : Rare());
  return *rare_;
}

TensorTraits& Entry::own_traits() {
  const auto copy = std::make_shared<TensorTraits>(traits());
  own_rare().traits = copy;
  return *copy;
}

void Entry::set_made_from(std::string text) { own_traits().made_from = std::move(text); }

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
  if (rare_ && rare_->stored_key) empty.own_rare().stored_key = rare_->stored_key;
  empty.unusable_ = unusable_;
  return empty;
}

Entry Entry::copied_to(std::string new_key, const NestingPath& path) const {
  Entry copy = *this;
  copy.rename(std::move(new_key), path);
  copy.own_rare().stored_key.reset();
  return copy;
}

void Entry::set_chunks(BoxList boxes, SharedVector<Chunk> chunks) {
  if (boxes.ndim() != boxes_.ndim() || boxes.size() != chunks.size() || !replicas().empty()) {
    throw std::logic_error("the chunks do not fit their entry");
  }
  boxes_ = std::move(boxes);
  chunks_ = std::move(chunks);
}

void Entry::add_replica(uint32_t of, Chunk chunk) {
  if (of >= chunks_.size()) throw std::logic_error("a replica is of no chunk");
  own_rare().replicas.push_back({of, chunk});
}

void Entry::rename(std::string new_key, const NestingPath& path) {
  std::optional<std::string>& stored = own_rare().stored_key;
  if (!stored) stored = std::move(key);
  key = std::move(new_key);
  path_ = PackedPath(path, key);
}

std::string describe_entry(const EntryInfo& entry) {
  return entry.is_tensor ? fmt::format("{} {}", dtype_name(entry.dtype), format_shape(entry.shape))
                         : "an object";
}

NestingPath path_or_key(const Entry& entry) {
  return entry.has_path() ? entry.unpack_path() : NestingPath{entry.key};
}

}  // namespace shardkit
