#include <algorithm>
#include <cmath>

#include "cli/diff/output.hpp"
#include "cli/table.hpp"
#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"

namespace shardkit::cli {
namespace {

/// Names the unchanged chunks, unless they are the majority. Then the change is small, and the
/// count of differing elements already shows that.
std::string unchanged_note(const Difference& difference) {
  if (!difference.numbers) return "";
  const std::vector<OwnedBox>& chunks = difference.numbers->unchanged_chunks;
  if (chunks.empty() || 2 * std::ssize(chunks) > difference.numbers->chunk_count) return "";
  return fmt::format("; unchanged: chunk {} of rank {}{}", format_box(chunks[0].box),
                     chunks[0].rank,
                     chunks.size() > 1 ? fmt::format(" and {} more", chunks.size() - 1) : "");
}

std::string name_of(const Difference& difference, const DiffReport& report) {
  if (!difference.file.empty()) return difference.file;
  if (difference.key.empty()) return difference.part;
  const bool names_part =
      report.compared_parts > 1 && difference.part != "." && difference.part != difference.key;
  return names_part ? difference.part + ": " + difference.key : difference.key;
}

void print_in_key_order(Console& console, const DiffReport& report,
                        std::span<const Difference> differences) {
  std::vector<LabelledKey> lines;
  for (const Difference& difference : differences) {
    lines.push_back(
        {name_of(difference, report), fmt::format("{:<7} {}{}", to_string(difference.kind),
                                                  difference.message, unchanged_note(difference))});
  }
  Table table({{"key"}, {"difference", Align::prose}});
  for (const FoldedKeys& row : fold_keys(lines)) {
    table.add({row.pattern, lines[row.members[0]].label});
  }
  table.print(console);
}

/// A bar for the size of a change, which is full at `largest`. A change that has no size gets the
/// reason instead.
std::string bar_for(const NumericDifference& numbers, double largest) {
  constexpr double kFullBar = 20;
  if (numbers.change.non_finite > 0) {
    const NonFiniteCount& a = numbers.non_finite_in_a;
    const NonFiniteCount& b = numbers.non_finite_in_b;
    return fmt::format("NaN {} -> {}, Inf {} -> {}", format_count(a.nans), format_count(b.nans),
                       format_count(a.infinities), format_count(b.infinities));
  }
  if (numbers.change.a_squares == 0 && numbers.change.b_squares > 0) return "was all zeros";
  const double share = largest > 0 ? std::min(numbers.change.relative_l2() / largest, 1.0) : 0;
  std::string bar(static_cast<size_t>(std::ceil(share * kFullBar)), '#');
  return bar;
}

void print_ranked(Console& console, const DiffReport& report,
                  std::span<const Difference> differences) {
  const auto end_of_numbers = std::ranges::find_if(
      differences, [](const Difference& difference) { return !difference.numbers; });
  const std::span measured(differences.begin(), end_of_numbers);
  double largest = 0;
  for (const Difference& difference : measured) {
    const double size = difference.numbers.value().change.relative_l2();
    if (std::isfinite(size)) largest = std::max(largest, size);
  }
  Table table({{"tensor"}, {"relative L2", Align::right}, {"cosine", Align::right}, {"change"}});
  for (const Difference& difference : measured) {
    const NumericDifference& numbers = difference.numbers.value();
    const std::optional<double> cosine = numbers.change.cosine();
    table.add({printable(name_of(difference, report)),
               fmt::format("{:.3g}", numbers.change.relative_l2()),
               cosine ? fmt::format("{:.4f}", *cosine) : "-", bar_for(numbers, largest)});
  }
  table.print(console);
  if (!measured.empty() && end_of_numbers != differences.end()) console.line();
  print_in_key_order(console, report, {end_of_numbers, differences.end()});
}

/// Counts the differences that --top hides, so that a key which only one side has does not go
/// unnoticed.
void print_hidden(Console& console, std::span<const Difference> hidden) {
  if (hidden.empty()) return;
  const int64_t of_structure = std::ranges::count_if(hidden, [](const Difference& one) {
    return one.kind != DifferenceKind::values && one.kind != DifferenceKind::replicas &&
           one.kind != DifferenceKind::bytes;
  });
  console.line(fmt::format("not shown: {}{}", count_of(std::ssize(hidden), "difference"),
                           of_structure > 0 ? fmt::format(", {} of them in keys, dtypes or shapes",
                                                          format_count(of_structure))
                                            : ""));
}

void print_whole_change(Console& console, Change change) {
  const int64_t non_finite = std::exchange(change.non_finite, 0);
  if (change.difference_squares == 0 && non_finite == 0) return;
  std::string text =
      fmt::format("all floating tensors together: relative L2 {:.3g}", change.relative_l2());
  if (const std::optional<double> cosine = change.cosine()) {
    text += fmt::format(", cosine {:.4f}", *cosine);
  }
  if (non_finite > 0) {
    text += fmt::format(", apart from {} to or from NaN or Inf", count_of(non_finite, "change"));
  }
  console.line(text);
}

void print_side_files(Console& console, const DiffReport& report) {
  constexpr size_t kMostPatterns = 24;
  for (const auto& [kind, what] : {std::pair(DifferenceKind::bytes, "that differ"),
                                   std::pair(DifferenceKind::removed, "that only the first has"),
                                   std::pair(DifferenceKind::added, "that only the second has")}) {
    std::vector<std::string> names;
    for (const SideFileDifference& file : report.side_files) {
      if (file.kind == kind) names.push_back(file.name);
    }
    if (names.empty()) continue;
    console.line(fmt::format("side files {}: {}", what, summarize_keys(names, kMostPatterns)));
  }
}

/// Names the flag that accepts what only one side has, where that is all that differs.
void print_hint_for_lone_parts(Console& console, const DiffReport& report) {
  const bool are_all_lone = std::ranges::all_of(report, [](const Difference& one) {
    return one.key.empty() &&
           (one.kind == DifferenceKind::added || one.kind == DifferenceKind::removed);
  });
  if (are_all_lone) console.note("--allow-partial compares only what both sides have");
}

}  // namespace

void print_diff_text(Console& console, const DiffReport& report, const DiffView& view) {
  const std::string keys =
      count_of(report.compared_keys, "key") +
      (report.compared_parts > 1 ? " of " + count_of(report.compared_parts, "part") : "");
  if (report.differences.empty()) {
    if (console.quiet) return;
    const std::string files =
        report.compared_files > 0 ? " and " + count_of(report.compared_files, "other file") : "";
    console.line(fmt::format("{}: {}{}, by {}", console.paint(Style::green, "equal"), keys, files,
                             join(view.compared_in(report), " and ")));
    print_side_files(console, report);
    return;
  }
  const std::span<const Difference> shown = view.shown_of(report);
  if (view.top) {
    print_ranked(console, report, shown);
  } else {
    print_in_key_order(console, report, shown);
  }
  console.line(fmt::format("\n{}: {} in {}", console.paint(Style::red, "different"),
                           count_of(std::ssize(report.differences), "difference"), keys));
  print_hidden(console, std::span(report.differences).subspan(shown.size()));
  print_whole_change(console, report.change);
  if (!report.changed_ranks.empty()) {
    console.line(fmt::format("the plans of ranks {} change; {} would move to another rank",
                             format_runs(report.changed_ranks), format_bytes(report.moved_bytes)));
  }
  if (!report.stale_files.empty()) {
    console.line(
        fmt::format("nothing changed in {}, though the rest of its tensors did: it may be left "
                    "from an earlier step",
                    summarize_keys(report.stale_files)));
  }
  print_side_files(console, report);
  print_hint_for_lone_parts(console, report);
}

}  // namespace shardkit::cli
