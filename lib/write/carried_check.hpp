/// Checking the records of a part from the bytes that a copy of its files reads anyway.
#pragma once

#include <map>
#include <string_view>
#include <vector>

#include "lib/read/source.hpp"

namespace shardkit {

/// Marks in a source the bare records that a copy proves sound. It reports no damage: a record that
/// fails stays unchecked, as do objects and deflated members, for a scan to judge.
class CarriedCheck {
 public:
  /// Both arguments must outlive the check.
  CarriedCheck(const StateDict& state_dict, const Runtime& runtime);

  /// The files whose bytes take() wants.
  [[nodiscard]] std::vector<std::string_view> paths() const;

  /// Counts bytes that were read at `offset` in one of those files. Any thread may call it.
  void take(std::string_view path, int64_t offset, std::string_view bytes);

  [[nodiscard]] Source& source() { return source_; }
  /// Whether a record failed its CRC. It stays unchecked, so that the check names it.
  [[nodiscard]] bool has_seen_damage() const { return has_seen_damage_; }

 private:
  Source source_;
  std::atomic<bool> has_seen_damage_ = false;
  /// The bare records by the path of their file, in the order of their offsets.
  std::map<std::string_view, std::vector<uint32_t>> records_;
};

}  // namespace shardkit
