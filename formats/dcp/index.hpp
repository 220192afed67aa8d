/// One `.metadata` pickle, translated to the model's terms.
#pragma once

#include <set>
#include <string>

#include "lib/model/checkpoint.hpp"

namespace shardkit::dcp {

/// What an index has that the model has no place for.
struct IndexExtras final : Carried {
  /// A pickle of (the Metadata's unknown attributes, {key: its entry's unknown attributes}).
  std::string attributes;
  std::set<std::string> attribute_names;
  std::set<std::string> classes;  ///< As "module.name".
  std::string version;
  bool has_save_modules = false;
};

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

struct Index {
  std::vector<Entry> entries;
  IndexExtras extras;
};

/// Adds the index's records, files and findings to `checkpoint`, and returns the rest.
/// `name` is the index's own. Throws Fault.
[[nodiscard]] Index parse_index(std::string_view bytes, const std::string& name,
                                Checkpoint& checkpoint, FileTable& files);

/// The R of `__R_N.distcp`.
[[nodiscard]] std::optional<int> rank_of_data_file(std::string_view name);

}  // namespace shardkit::dcp
