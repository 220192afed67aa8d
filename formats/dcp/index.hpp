/// One `.metadata` pickle, translated to the model's terms.
#pragma once

#include <set>
#include <string>

#include "formats/dcp/file_table.hpp"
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

struct Index {
  std::vector<Entry> entries;
  IndexExtras extras;
};

/// Adds the index's records, files and findings to `checkpoint`, and returns the rest.
/// `name` is the index's own. Throws Fault.
[[nodiscard]] Index parse_index(std::string_view bytes, const std::string& name,
                                Checkpoint& checkpoint, FileTable& files);

}  // namespace shardkit::dcp
