#include "lib/base/json.hpp"
#include "cli/diff/output.hpp"
#include "cli/json_output.hpp"

namespace shardkit::cli {
namespace {

void add_change(Json& object, const Change& change) {
  const std::optional<double> cosine = change.cosine();
  object["relative_l2"] = number_json(change.relative_l2());
  object["cosine"] = cosine ? Json(*cosine) : Json();
}

Json difference_json(const Difference& difference) {
  Json item = {{"key", difference.key},
               {"kind", to_string(difference.kind)},
               {"message", difference.message},
               {"part", difference.part}};
  if (!difference.file.empty()) item["file"] = difference.file;
  if (!difference.numbers) return item;
  const NumericDifference& numbers = *difference.numbers;
  const auto largest = [](const LargestError& error) {
    return Json{{"error", number_json(error.size)}, {"at", error.at}};
  };
  item["differing"] = numbers.differing;
  item["max_absolute"] = largest(numbers.absolute);
  item["max_relative"] = largest(numbers.relative);
  add_change(item, numbers.change);
  const auto counts = [](const NonFiniteCount& count) {
    return Json{{"nan", count.nans}, {"inf", count.infinities}};
  };
  item["non_finite"] = {{"a", counts(numbers.non_finite_in_a)},
                        {"b", counts(numbers.non_finite_in_b)}};
  item["unchanged_chunks"] = Json::array();
  for (const OwnedBox& chunk : numbers.unchanged_chunks) {
    item["unchanged_chunks"].push_back(box_json(chunk.box));
    item["unchanged_chunks"].back()["rank"] = chunk.rank;
  }
  return item;
}

}  // namespace

void print_diff_json(Console& console, const DiffReport& report, const DiffView& view) {
  Json document = {{"equal", report.differences.empty()}, {"differences", Json::array()}};
  for (const Difference& difference : view.shown_of(report)) {
    document["differences"].push_back(difference_json(difference));
  }
  document["compared"] = view.compared_in(report);
  document["side_files"] = Json::array();
  for (const SideFileDifference& file : report.side_files) {
    document["side_files"].push_back({{"name", file.name}, {"kind", to_string(file.kind)}});
  }
  if (report.compared_values) {
    document["stale_files"] = report.stale_files;
    document["difference_count"] = report.differences.size();
    if (!view.has_digests) add_change(document, report.change);
  }
  if (report.compared_layouts) {
    document["changed_ranks"] = report.changed_ranks;
    document["moved_bytes"] = report.moved_bytes;
  }
  print_json(console, std::move(document));
}

}  // namespace shardkit::cli
