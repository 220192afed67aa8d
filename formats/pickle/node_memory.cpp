#include "formats/pickle/node_memory.hpp"

#include <algorithm>

#include "lib/base/huge_pages.hpp"
#include "lib/base/limits.hpp"

namespace shardkit::pickle {
namespace {
constexpr size_t kLargestCutBytes = 4 * kKiB;
}

NodeMemory::~NodeMemory() {
  for (void* block : blocks_) operator delete(block);
  for (void* piece : large_pieces_) operator delete(piece);
}

void NodeMemory::add_block(size_t least_bytes) {
  constexpr size_t kFirstBlockBytes = kKiB;
  constexpr size_t kLargestBlockBytes = 8 * kMiB;
  block_bytes_ =
      std::clamp(2 * block_bytes_, std::max(kFirstBlockBytes, least_bytes), kLargestBlockBytes);
  blocks_.push_back(nullptr);
  blocks_.back() = operator new(block_bytes_);
  prefer_huge_pages(blocks_.back(), block_bytes_);
  next_ = static_cast<char*>(blocks_.back());
  left_bytes_ = block_bytes_;
}

void* NodeMemory::do_allocate(size_t bytes, size_t /*alignment*/) {
  if (bytes <= kLargestCutBytes) return cut(bytes);
  return *large_pieces_.insert(operator new(bytes)).first;
}

void NodeMemory::do_deallocate(void* piece, size_t bytes, size_t /*alignment*/) {
  if (bytes <= kLargestCutBytes) return;
  large_pieces_.erase(piece);
  operator delete(piece);
}

}  // namespace shardkit::pickle
