#pragma once

#include <sys/mman.h>

#ifdef __GLIBC__
#include <malloc.h>
#endif

#include <cstdint>
#include <vector>

namespace shardkit {

/// Asks the kernel for huge pages, for memory that is about to be filled from the front. With small
/// pages, faults take a quarter of the time that a large index needs to open.
inline void prefer_huge_pages(void* begin, std::size_t bytes) {
  constexpr std::size_t kHugePage = 2 << 20;
  const std::size_t skipped = kHugePage - reinterpret_cast<std::uintptr_t>(begin) % kHugePage;
  if (bytes > skipped + kHugePage) {
    madvise(static_cast<char*>(begin) + skipped, (bytes - skipped) / kHugePage * kHugePage,
            MADV_HUGEPAGE);
  }
}

/// Gives the system back what has been freed in small pieces. The allocator would keep those for
/// the thread that had them, while other threads take new memory.
inline void release_freed_memory() {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

template <class VectorOrString>
void reserve_huge(VectorOrString& items, std::size_t count) {
  items.reserve(count);
  prefer_huge_pages(items.data(), count * sizeof(*items.data()));
}

/// Call this before adding `count` items. A vector that is already large grows in few, long steps,
/// since reserved pages that are never touched take no memory.
template <class T, class Allocator>
void make_room_huge(std::vector<T, Allocator>& items, std::size_t count) {
  constexpr std::size_t kLargeBytes = 1 << 20;
  const std::size_t needed = items.size() + count;
  if (needed > items.capacity() && needed * sizeof(T) > kLargeBytes) {
    reserve_huge(items, 4 * needed);
  }
}

}  // namespace shardkit
