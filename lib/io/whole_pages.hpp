/// Turning writes at any offsets into writes of whole pages.
#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <string>

#include "lib/io/writable.hpp"
#include "shardkit/resources.hpp"

namespace shardkit {

/// Only whole pages pass through. The ends of a write wait here, and go out with the write that
/// completes their page.
///
/// Direct I/O takes nothing else, and a network file system would first read the rest of the page.
/// It also keeps the members of a team from writing within one page: on NFS each host writes back
/// whole pages, so one host's stale copy of a page could undo another's bytes.
class WholePages final : public Writable {
 public:
  /// Once more than `most_pages` wait, they are written as they are.
  WholePages(Writable& files, int64_t page_bytes, std::optional<size_t> most_pages = {})
      : files_(files), page_bytes_(page_bytes), most_pages_(most_pages) {}

  void write(uint32_t file, int64_t offset, std::span<const std::string_view> parts) override;
  [[nodiscard]] bool is_busy(uint32_t file) const override { return files_.is_busy(file); }
  [[nodiscard]] RequestPolicy requests() const override { return files_.requests(); }

  /// Collective, once every member has synced its own writes. The leader writes what still waits.
  void hand_over(Team& team);

 private:
  /// The bytes of one page that have come so far, by their offsets.
  using Fragments = std::map<int64_t, std::string>;
  struct Page {
    Fragments fragments;
    int64_t filled = 0;
  };

  /// Keeps `parts`, which lie within one page. Returns the page if that completes it, else nothing.
  Fragments hold(uint32_t file, int64_t offset, std::span<const std::string_view> parts);

  Writable& files_;
  int64_t page_bytes_;
  std::optional<size_t> most_pages_;
  std::mutex mutex_;
  std::map<std::pair<uint32_t, int64_t>, Page> pages_;  ///< Keyed by file and offset.
};

}  // namespace shardkit
