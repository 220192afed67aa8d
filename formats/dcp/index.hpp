/// Parsing one `.metadata` pickle into entries, chunks and records.
///
/// An index is one pickle, which one thread must decode in order. Its many small objects go into
/// flat tables meanwhile (index_rows.hpp), and pickle::SpentPages frees the bytes behind them.
#pragma once

#include <deque>
#include <optional>
#include <set>
#include <string>
#include <unordered_map>

#include "formats/common/index_file.hpp"
#include "lib/state_dict/builder.hpp"

namespace shardkit::dcp {

/// The data files of a DCP folder, by name. All of the folder's indexes share one table.
class FileTable {
 public:
  struct File {
    uint32_t number = 0;
    int rank = 0;
  };

  explicit FileTable(StateDictBuilder& builder) : builder_(builder) {}

  /// Adds the file to the builder when it is first named.
  File find(std::string_view name);

  /// The files that any index has named so far.
  [[nodiscard]] const std::deque<std::string>& names() const { return names_; }

 private:
  StateDictBuilder& builder_;
  std::deque<std::string> names_;
  std::unordered_map<std::string_view, File> by_name_;  ///< The keys point into `names_`.
};

/// The R of `__R_N.distcp`.
[[nodiscard]] std::optional<int> rank_of_data_file(std::string_view name);

/// What an index holds that a StateDict has no place for.
struct IndexExtras final : FormatExtras {
  /// A pickle of (the Metadata's unknown attributes, {key: its entry's unknown attributes}).
  std::string attributes;
  std::set<std::string> attribute_names;
  std::set<std::string> classes;  ///< Each is spelled "module.name".
  /// What the index takes from PyTorch's own modules, and no known version of PyTorch has.
  std::vector<std::string> unknown_names;
  std::string version;
  bool has_save_modules = false;
  /// Some tensor's properties end in its strides, a sixth field that PyTorch 2.14 refuses.
  bool has_strides = false;
};

struct Index {
  std::vector<Entry> entries;
  IndexExtras extras;
};

/// Adds the index's records, files and findings to `builder`, and returns its entries and extras.
/// Throws Fault.
[[nodiscard]] Index parse_index(const Readable& content, const IndexFile& file,
                                StateDictBuilder& builder, FileTable& files, int threads);

/// Names the framework and the version of PyTorch that probably wrote the index, for people.
[[nodiscard]] std::optional<std::string> guess_writer(const StateDictBuilder& builder,
                                                      const IndexExtras& extras);

/// Warns of what keeps some versions of Python, PyTorch or Megatron from loading the index.
void report_compatibility(StateDictBuilder& builder, const IndexExtras& extras);

}  // namespace shardkit::dcp
