/// Printing the result of `inspect`, as text or JSON.
#pragma once

#include <span>
#include <vector>

#include "cli/console.hpp"
#include "shardkit/inspect.hpp"

namespace shardkit::cli {

/// The views that the flags ask for. With none, the text is an overview of the keys.
struct InspectViews {
  bool chunks = false;
  bool files = false;
  bool map = false;
  bool stats = false;
  bool digest = false;
};

void print_views(Console& console, const Inspection& inspection, const InspectViews& views);
void print_inspection_json(Console& console, const CheckpointInfo& info,
                           const Inspection& inspection, const InspectViews& views,
                           const OpenOptions& open);

/// Prints a table of the parts, which marks the one with the weights.
void print_parts(Console& console, const CheckpointInfo& step);
/// Prints, as text or JSON, a step in which no single part has the weights.
void print_only_parts(Console& console, const CheckpointInfo& step);

/// Draws which rank holds which region of each tensor.
void print_maps(Console& console, const Inspection& inspection);

/// The entries, in the natural order of their keys.
[[nodiscard]] std::vector<const EntryDetails*> sorted_entries(
    std::span<const EntryDetails> entries);

}  // namespace shardkit::cli
