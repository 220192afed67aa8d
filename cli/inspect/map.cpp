#include <algorithm>
#include <set>

#include "cli/inspect/inspection.hpp"
#include "lib/geometry/box_index.hpp"
#include "lib/geometry/coverage.hpp"
#include "lib/layout/mesh.hpp"
#include "lib/model/sharding.hpp"
#include "lib/text/format.hpp"
#include "lib/text/keys.hpp"
#include "shardkit/checkpoint.hpp"

namespace shardkit::cli {
namespace {

/// A stretch of one dim that no chunk's edge cuts; nothing stands for those left out.
using Stripe = std::optional<Interval>;

/// A tensor seen along two dims. Each stripe gets one row or column however thin it is, so that a
/// gap of a single row shows.
class TensorMap {
 public:
  TensorMap(const Console& console, const Entry& entry)
      : console_(console), entry_(entry), inside_(entry.shape.size()) {
    for (size_t i = 0; i < entry.chunks.size(); ++i) {
      const BoxView box = entry.boxes[i];
      if (box.empty() || !has_tame_bounds(box)) continue;
      inside_.push_back(intersection(box, whole_box(entry.shape)));
      ranks_.push_back(entry.chunks[i].rank);
    }
    const Coverage coverage = find_coverage(entry.shape, inside_);
    faults_ = coverage.gaps;
    for (const auto& [first, second] : coverage.overlaps) {
      faults_.push_back(intersection(inside_[first], inside_[second]));
    }
    dims_ = split_dims(entry);
    for (size_t dim = 0; dim < entry.shape.size() && dims_.size() < 2; ++dim) {
      if (std::count(dims_.begin(), dims_.end(), dim) == 0) dims_.push_back(dim);
    }
    std::sort(dims_.begin(), dims_.end());
  }

  [[nodiscard]] std::string draw() const {
    constexpr size_t kMostRows = 24;
    const std::vector<Stripe> rows = stripes(dims_[0], kMostRows);
    const size_t label_width = 2 * std::to_string(entry_.shape[dims_[0]]).size() + 1;
    const size_t cell_width = std::max<size_t>(
        7, dims_.size() > 1 ? 2 * std::to_string(entry_.shape[dims_[1]]).size() + 1 : 0);
    const size_t most_columns = std::clamp<size_t>(
        (Console::width() - std::min(Console::width(), label_width + 4)) / (cell_width + 1), 4, 24);
    const std::vector<Stripe> columns =
        dims_.size() > 1 ? stripes(dims_[1], most_columns) : std::vector<Stripe>{Interval{0, 1}};

    std::string out;
    if (dims_.size() > 1) {
      out = fmt::format("  {:{}} ", "", label_width);
      for (const Stripe& column : columns) out += fmt::format(" {:^{}}", label(column), cell_width);
      out = console_.paint(Style::dim, out.erase(out.find_last_not_of(' ') + 1)) + "\n";
    }
    const BoxIndex index(inside_);
    for (const Stripe& row : rows) {
      out += console_.paint(Style::dim, fmt::format("  {:>{}} ", label(row), label_width));
      for (const Stripe& column : columns) {
        out += "|" + (row && column ? cell(index, *row, *column, cell_width)
                                    : fmt::format("{:^{}}", "...", cell_width));
      }
      out += "|\n";
    }
    if (entry_.shape.size() > 2) {
      out += fmt::format("  (rows are dim {} and columns dim {}, seen at {})\n", dims_[0], dims_[1],
                         format_shape(viewpoint().offsets));
    }
    return out;
  }

 private:
  static std::string label(const Stripe& stripe) {
    return stripe ? fmt::format("{}:{}", stripe->begin, stripe->begin + stripe->size) : "...";
  }

  /// The element whose plane is drawn: one in the first fault, if there is any.
  [[nodiscard]] Box viewpoint() const {
    Box element{faults_.empty() ? Shape(entry_.shape.size()) : faults_[0].offsets,
                Shape(entry_.shape.size(), 1)};
    element.offsets[dims_[0]] = 0;
    if (dims_.size() > 1) element.offsets[dims_[1]] = 0;
    return element;
  }

  /// Of too many, those at the two ends are kept, and those where faults begin.
  [[nodiscard]] std::vector<Stripe> stripes(size_t dim, size_t most) const {
    std::set<int64_t> cuts{0, entry_.shape[dim]};
    for (size_t i = 0; i < inside_.size(); ++i) {
      if (!inside_[i].empty()) cuts.insert({inside_[i].begin(dim), inside_[i].end(dim)});
    }
    std::set<int64_t> faulty;
    for (size_t i = 0; i < faults_.size() && faulty.size() < std::max<size_t>(1, most / 4); ++i) {
      faulty.insert(faults_[i].offsets[dim]);
    }
    const std::vector<int64_t> edges(cuts.begin(), cuts.end());
    const size_t at_each_end =
        edges.size() - 1 <= most || console_.verbose ? edges.size() : std::max<size_t>(1, most / 6);
    std::vector<Stripe> kept;
    for (size_t i = 0; i + 1 < edges.size(); ++i) {
      if (i < at_each_end || i + 1 + at_each_end >= edges.size() || faulty.contains(edges[i])) {
        kept.emplace_back(Interval{edges[i], edges[i + 1] - edges[i]});
      } else if (kept.back()) {
        kept.emplace_back();
      }
    }
    return kept;
  }

  [[nodiscard]] std::string cell(const BoxIndex& index, Interval row, Interval column,
                                 size_t width) const {
    Box element = viewpoint();
    element.offsets[dims_[0]] = row.begin;
    if (dims_.size() > 1) element.offsets[dims_[1]] = column.begin;
    std::vector<uint32_t> holders = index.find(element);
    std::erase_if(holders, [&](uint32_t chunk) { return inside_[chunk].empty(); });
    if (holders.size() == 1) return fmt::format("{:^{}}", ranks_[holders[0]], width);
    return console_.paint(Style::red,
                          fmt::format("{:^{}}", holders.empty() ? "GAP" : "OVERLAP", width));
  }

  const Console& console_;
  const Entry& entry_;
  BoxList inside_;
  std::vector<int> ranks_;
  std::vector<Box> faults_;
  std::vector<size_t> dims_;
};

}  // namespace

void print_maps(Console& console, const Checkpoint& checkpoint) {
  std::vector<LabelledKey> maps;
  for (const Entry& entry : checkpoint.entries) {
    if (entry.tensor_bytes() == 0 || entry.shape.empty()) continue;
    maps.push_back({entry.key, fmt::format("  {}\n{}", describe_entry(entry),
                                           TensorMap(console, entry).draw())});
  }
  for (const FoldedKeys& folded : fold_keys(maps)) {
    console.print("\n" + console.paint(Style::bold, folded.pattern) +
                  maps[folded.members[0]].label);
  }
}

}  // namespace shardkit::cli
