#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cli/console.hpp"
#include "lib/compare/summary.hpp"

namespace shardkit::cli {

struct FileUse {
  std::string name;
  std::optional<int64_t> bytes;  ///< Nothing if it is missing.
  int64_t chunks = 0;
};

/// What `inspect` has learnt, and which parts of it were asked for.
struct Inspection {
  const Checkpoint& checkpoint;
  bool chunks = false;
  bool files = false;
  bool map = false;
  /// By entry; empty if not read.
  std::vector<std::optional<std::string>> values;
  std::vector<TensorSummary> summaries;

  /// The data files, in natural order.
  [[nodiscard]] std::vector<FileUse> file_uses() const;
  /// Positions of the entries, in the natural order of their keys.
  [[nodiscard]] std::vector<size_t> natural_order() const;
  /// Null if the chunk has none.
  [[nodiscard]] const Record* record_of(const Chunk& chunk) const;
};

void print_inspection(Console& console, const Inspection& inspection);
void print_inspection_json(Console& console, const Inspection& inspection,
                           std::span<const Finding> errors);

/// Draws which rank holds which part of each tensor.
void print_maps(Console& console, const Checkpoint& checkpoint);

}  // namespace shardkit::cli
