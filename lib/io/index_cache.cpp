#include "lib/io/index_cache.hpp"

#include <algorithm>

namespace shardkit {
namespace {

constexpr int64_t kSurroundingBytes = 32 * kKiB;

class CachedFile final : public Readable {
 public:
  CachedFile(std::shared_ptr<const Readable> file, std::shared_ptr<IndexCache> cache)
      : file_(std::move(file)), cache_(std::move(cache)) {}

  [[nodiscard]] int64_t size() const override { return file_->size(); }

 private:
  void read_within(int64_t offset, std::span<char> into) const override {
    cache_->read(*file_, offset, into);
  }

  std::shared_ptr<const Readable> file_;
  std::shared_ptr<IndexCache> cache_;
};

}  // namespace

std::shared_ptr<const Readable> IndexCache::view_of(std::shared_ptr<const Readable> file) {
  return std::make_shared<CachedFile>(std::move(file), shared_from_this());
}

std::shared_ptr<const char> IndexCache::find(const Readable& file, ByteRange range) const {
  const std::string path(file.path());
  const std::lock_guard lock(mutex_);
  for (auto block = blocks_.lower_bound({path, 0});
       block != blocks_.end() && block->first <= Place(path, range.offset); ++block) {
    const int64_t offset = range.offset - block->first.second;
    if (offset + range.length <= std::ssize(*block->second)) {
      return {block->second, block->second->data() + offset};
    }
  }
  return nullptr;
}

void IndexCache::keep(Place place, std::shared_ptr<const std::string> block) {
  const std::lock_guard lock(mutex_);
  held_bytes_ += std::ssize(*block);
  oldest_first_.push_back(blocks_.emplace(std::move(place), std::move(block)));
  while (held_bytes_ > kMostBytes) {
    held_bytes_ -= std::ssize(*oldest_first_.front()->second);
    blocks_.erase(oldest_first_.front());
    oldest_first_.pop_front();
  }
}

bool IndexCache::recall(const Readable& file, int64_t offset, std::span<char> into) const {
  const std::shared_ptr<const char> kept = find(file, {offset, std::ssize(into)});
  if (kept) std::copy_n(kept.get(), into.size(), into.data());
  return kept != nullptr;
}

void IndexCache::read(const Readable& file, int64_t offset, std::span<char> into) {
  if (std::ssize(into) > kMostBytes / 4) return file.read(offset, into);
  if (recall(file, offset, into)) return;
  const int64_t begin = std::max<int64_t>(0, offset - kSurroundingBytes);
  const int64_t end = std::min(file.size(), offset + std::ssize(into) + kSurroundingBytes);
  auto block = std::make_shared<const std::string>(file.read({begin, end - begin}));
  block->copy(into.data(), into.size(), offset - begin);
  keep({std::string(file.path()), begin}, std::move(block));
}

bool IndexCache::has_end_of(const Readable& file) const {
  return file.size() == 0 || find(file, {file.size() - 1, 1}) != nullptr;
}

}  // namespace shardkit
