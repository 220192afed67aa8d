#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "lib/base/errors.hpp"

namespace shardkit::zip {

/// Lays out a torch.save zip. No offset depends on a CRC, so members can be placed first and their
/// CRCs given when their data has been written.
class Layout {
 public:
  /// Places a member after the last one, and returns its number.
  size_t add(std::string name, int64_t size, uint32_t crc);

  /// Places a small member, and returns its header and its data.
  [[nodiscard]] std::string add_whole(std::string name, std::string_view data);

  /// Places what every torch.save zip starts with, and returns those bytes.
  [[nodiscard]] std::string add_preamble(std::string_view pickle);

  /// The bytes before the member's data. They align a storage to 64 bytes, as PyTorch does.
  [[nodiscard]] std::string header(size_t member, uint32_t crc) const;
  [[nodiscard]] int64_t header_bytes(size_t member) const {
    return members_[member].data_offset - members_[member].header_offset;
  }

  void set_crc(size_t member, uint32_t crc) { members_[member].crc = crc; }

  /// The bytes after the last member: the central directory and the end records.
  [[nodiscard]] std::string directory() const;

 private:
  struct Placed {
    std::string name;
    int64_t header_offset = 0;
    int64_t data_offset = 0;
    int64_t size = 0;
    uint32_t crc = 0;
  };

  /// Appends the fields that a local header and a central entry have in common.
  static void append_shared_fields(std::string& out, const Placed& member, uint32_t crc,
                                   size_t extra_bytes);

  std::vector<Placed> members_;
  int64_t end_ = 0;
};

/// A whole torch.save zip for a pickle that names no storages.
[[nodiscard]] std::string archive_of_pickle(std::string_view pickle);

}  // namespace shardkit::zip
