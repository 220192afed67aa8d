#pragma once

#include <span>
#include <string_view>
#include <vector>

namespace shardkit::pickle {

/// Gives a large pickle's memory back to the system behind the decoder. Only the pages that hold
/// strings stay, since values point into them. The others then read as zeros.
class SpentPages {
 public:
  explicit SpentPages(std::span<char> pickled);

  /// Keeps the pages of `bytes`, which lie in the pickle, from being released. Returns `bytes`.
  std::string_view keep(std::string_view bytes);

  /// The caller promises to read nothing before `position` again, apart from what it has kept.
  void release_before(const char* position);

 private:
  [[nodiscard]] size_t page_of(const char* position) const;

  size_t page_bytes_;
  char* first_page_;  ///< This page starts at or before the pickle, and is never released.
  std::vector<bool> is_kept_;
  size_t next_page_ = 1;
};

}  // namespace shardkit::pickle
