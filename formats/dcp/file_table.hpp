#pragma once

#include <deque>
#include <optional>
#include <unordered_map>

#include "lib/state_dict/builder.hpp"

namespace shardkit::dcp {

/// The checkpoint's data files by name, which all of its indexes share.
class FileTable {
 public:
  struct File {
    uint32_t number = 0;
    int rank = 0;
  };

  explicit FileTable(StateDictBuilder& builder) : builder_(builder) {}

  /// Adds the file to the checkpoint when it is first named.
  File find(std::string_view name);

  /// Those that an index has named so far.
  [[nodiscard]] const std::deque<std::string>& names() const { return names_; }

 private:
  StateDictBuilder& builder_;
  std::deque<std::string> names_;
  std::unordered_map<std::string_view, File> by_name_;  ///< Its keys point into `names_`.
};

/// The R of `__R_N.distcp`.
[[nodiscard]] std::optional<int> rank_of_data_file(std::string_view name);

}  // namespace shardkit::dcp
