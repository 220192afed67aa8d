#include <algorithm>
#include <set>

#include "cli/inspect/output.hpp"
#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"

namespace shardkit::cli {
namespace {

/// A stretch of one dim that no chunk's edge cuts, or several such stretches that the drawing
/// leaves out.
struct Stripe {
  int64_t begin = 0;
  int64_t end = 0;
  bool is_left_out = false;

  [[nodiscard]] std::string label() const {
    return is_left_out ? "..." : fmt::format("{}:{}", begin, end);
  }
};

/// A tensor seen along two dims. Each stripe gets one row or column however thin it is, so that a
/// gap of a single row shows.
class MapDrawing {
 public:
  MapDrawing(const Console& console, const Shape& shape, const ShardMap& map)
      : console_(console), shape_(shape), map_(map), faults_(map.gaps()) {
    faults_.insert(faults_.end(), map.overlaps().begin(), map.overlaps().end());
    // The first two split dims are drawn. If there are fewer, the outermost other dims fill in.
    std::set<size_t> dims(map.split_dims().begin(), map.split_dims().end());
    for (size_t dim = 0; dim < shape.size() && dims.size() < 2; ++dim) dims.insert(dim);
    row_dim_ = *dims.begin();
    if (dims.size() > 1) column_dim_ = *std::next(dims.begin());
  }

  [[nodiscard]] std::string draw() const {
    constexpr size_t kMostStripes = 24;
    constexpr size_t kFewestColumns = 4;
    constexpr size_t kMargins = 4;
    const size_t label_width = longest_label(row_dim_);
    const size_t cell_width =
        std::max(kOverlap.size(), column_dim_ ? longest_label(*column_dim_) : 0);
    const size_t room = Console::width() - std::min(Console::width(), label_width + kMargins);
    const size_t most_columns = std::clamp(room / (cell_width + 1), kFewestColumns, kMostStripes);
    const std::vector<Stripe> columns =
        column_dim_ ? stripes(*column_dim_, most_columns) : std::vector<Stripe>(1);

    std::string out;
    if (column_dim_) {
      std::string heading = fmt::format("  {:{}} ", "", label_width);
      for (const Stripe& column : columns) {
        heading += fmt::format(" {:^{}}", column.label(), cell_width);
      }
      heading.erase(heading.find_last_not_of(' ') + 1);
      out = console_.paint(Style::dim, heading) + "\n";
    }
    for (const Stripe& row : stripes(row_dim_, kMostStripes)) {
      out += console_.paint(Style::dim, fmt::format("  {:>{}} ", row.label(), label_width));
      for (const Stripe& column : columns) out += "|" + cell(row, column, cell_width);
      out += "|\n";
    }
    if (shape_.size() > 2) {
      out += fmt::format("  (rows are dim {} and columns dim {}, seen at {})\n", row_dim_,
                         *column_dim_, format_shape(element_at(0, 0)));
    }
    return out;
  }

 private:
  static constexpr std::string_view kOverlap = "OVERLAP";

  [[nodiscard]] size_t longest_label(size_t dim) const {
    return Stripe{shape_[dim], shape_[dim]}.label().size();
  }

  /// The plane that is drawn goes through the first fault, if there is any.
  [[nodiscard]] Shape element_at(int64_t row, int64_t column) const {
    Shape element = faults_.empty() ? Shape(shape_.size()) : faults_[0].offsets;
    element[row_dim_] = row;
    if (column_dim_) element[*column_dim_] = column;
    return element;
  }

  /// The stripes of `dim`. If there are more than `most`, only those at each end and those where a
  /// fault begins are kept, unless -v was given.
  [[nodiscard]] std::vector<Stripe> stripes(size_t dim, size_t most) const {
    std::set<int64_t> faulty;
    for (const Box& fault : faults_) {
      if (faulty.size() < std::max<size_t>(1, most / 4)) faulty.insert(fault.offsets[dim]);
    }
    const std::vector<int64_t> edges = map_.edges(dim);
    const size_t count = edges.size() - 1;
    const size_t at_each_end =
        count <= most || console_.verbose ? count : std::max<size_t>(1, most / 6);
    std::vector<Stripe> kept;
    for (size_t i = 0; i < count; ++i) {
      if (i < at_each_end || i + at_each_end >= count || faulty.contains(edges[i])) {
        kept.push_back({edges[i], edges[i + 1]});
      } else if (!kept.back().is_left_out) {
        kept.push_back({.is_left_out = true});
      }
    }
    return kept;
  }

  [[nodiscard]] std::string cell(const Stripe& row, const Stripe& column, size_t width) const {
    if (row.is_left_out || column.is_left_out) return fmt::format("{:^{}}", "...", width);
    const std::vector<int> ranks = map_.ranks_at(element_at(row.begin, column.begin));
    if (ranks.size() == 1) return fmt::format("{:^{}}", ranks[0], width);
    return console_.paint(Style::red,
                          fmt::format("{:^{}}", ranks.empty() ? "GAP" : kOverlap, width));
  }

  const Console& console_;
  const Shape& shape_;
  const ShardMap& map_;
  std::vector<Box> faults_;
  size_t row_dim_ = 0;
  std::optional<size_t> column_dim_;  ///< Absent if the tensor has one dim.
};

}  // namespace

void print_maps(Console& console, const Inspection& inspection) {
  std::vector<LabelledKey> maps;
  for (const EntryDetails& entry : inspection.entries) {
    if (!entry.map) continue;
    maps.push_back(
        {entry.key, fmt::format("  {} {}\n{}", dtype_name(entry.dtype), format_shape(entry.shape),
                                MapDrawing(console, entry.shape, *entry.map).draw())});
  }
  for (const FoldedKeys& folded : fold_keys(maps)) {
    console.print("\n" + console.paint(Style::bold, folded.pattern) +
                  maps[folded.members[0]].label);
  }
}

}  // namespace shardkit::cli
