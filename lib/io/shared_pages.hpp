#pragma once

#include <map>
#include <mutex>

#include "lib/io/output_files.hpp"

namespace shardkit {

/// Keeps the members of a team from writing within one page of a file. On NFS each host writes back
/// whole pages, so one host's stale copy of a page could undo another's bytes.
///
/// Only whole pages pass through at once. The ends of a write wait here until this member has all
/// of their page; what is left when the copy ends goes to the leader.
class SharedPageGuard final : public Writable {
 public:
  SharedPageGuard(Writable& files, int64_t page_bytes) : files_(files), page_bytes_(page_bytes) {}

  void write(uint32_t file, int64_t offset, std::span<const std::string_view> parts) override;

  /// Collective, once every member has synced its own writes. The leader writes what is left.
  void hand_over(Team& team);

 private:
  struct Page {
    std::map<int64_t, std::string> fragments;
    int64_t filled = 0;
  };

  void hold(uint32_t file, int64_t offset, std::string_view bytes);

  Writable& files_;
  int64_t page_bytes_;
  std::mutex mutex_;
  std::map<std::pair<uint32_t, int64_t>, Page> pages_;  ///< By file and offset.
};

}  // namespace shardkit
