#pragma once

#include <optional>
#include <unordered_map>

#include "lib/model/checkpoint.hpp"

namespace shardkit::dcp {

/// The checkpoint's data files by name, which all of its indexes share.
class FileTable {
 public:
  struct File {
    uint32_t number = 0;
    int rank = 0;
  };

  explicit FileTable(Checkpoint& checkpoint) : checkpoint_(checkpoint) {}

  /// Adds the file to the checkpoint when it is first named.
  File find(std::string_view name);

 private:
  Checkpoint& checkpoint_;
  std::unordered_map<std::string_view, File> by_name_;
  std::vector<std::unique_ptr<std::string>> names_;
};

/// The R of `__R_N.distcp`.
[[nodiscard]] std::optional<int> rank_of_data_file(std::string_view name);

}  // namespace shardkit::dcp
