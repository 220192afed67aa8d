/// One `.metadata` pickle, translated to the model's terms.
#pragma once

#include <set>
#include <string>

#include "formats/common/index_file.hpp"
#include "formats/dcp/file_table.hpp"
#include "lib/state_dict/state_dict.hpp"

namespace shardkit::dcp {

/// What an index has that the model has no place for.
struct IndexExtras final : FormatExtras {
  /// A pickle of (the Metadata's unknown attributes, {key: its entry's unknown attributes}).
  std::string attributes;
  std::set<std::string> attribute_names;
  std::set<std::string> classes;  ///< As "module.name".
  std::string version;
  bool has_save_modules = false;
  /// A tensor's properties end in its strides, a sixth field that PyTorch 2.14 refuses.
  bool has_strides = false;
};

struct Index {
  std::vector<Entry> entries;
  IndexExtras extras;
};

/// Adds the index's records, files and findings to `builder`, and returns the rest. Throws Fault.
[[nodiscard]] Index parse_index(const Readable& content, const IndexFile& file,
                                StateDictBuilder& builder, FileTable& files, int threads);

}  // namespace shardkit::dcp
