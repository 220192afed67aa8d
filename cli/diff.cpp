#include "cli/command.hpp"
#include "cli/json_output.hpp"
#include "cli/shared_flags.hpp"
#include "cli/table.hpp"
#include "formats/open.hpp"
#include "formats/values.hpp"
#include "lib/compare/comparison.hpp"
#include "lib/layout/mesh.hpp"
#include "lib/support/json.hpp"
#include "lib/text/format.hpp"
#include "lib/text/keys.hpp"

namespace shardkit::cli {
namespace {

Json difference_json(const DetailedDifference& difference) {
  Json item = {{"key", difference.key},
               {"kind", to_string(difference.kind)},
               {"message", difference.message}};
  if (!difference.errors) return item;
  const Entry& entry = *difference.in_b;
  const auto largest = [&](const LargestError& error) {
    return Json{{"error", number_json(error.size)},
                {"at", position_in(whole_box(entry.shape), error.position)}};
  };
  item["differing"] = difference.errors->differing;
  item["max_absolute"] = largest(difference.errors->absolute);
  item["max_relative"] = largest(difference.errors->relative);
  item["unchanged_chunks"] = Json::array();
  for (const uint32_t chunk : difference.errors->unchanged_chunks) {
    item["unchanged_chunks"].push_back(box_json(entry.boxes[chunk]));
    item["unchanged_chunks"].back()["rank"] = entry.chunks[chunk].rank;
  }
  return item;
}

/// Where few elements differ, that most chunks do not is no news.
std::string unchanged_note(const DetailedDifference& difference) {
  if (!difference.errors || difference.errors->unchanged_chunks.empty()) return "";
  const Entry& entry = *difference.in_b;
  const std::vector<uint32_t>& chunks = difference.errors->unchanged_chunks;
  if (2 * chunks.size() > entry.chunks.size()) return "";
  return fmt::format("; unchanged: chunk {} of rank {}{}", to_string(entry.boxes[chunks[0]]),
                     entry.chunks[chunks[0]].rank,
                     chunks.size() > 1 ? fmt::format(" and {} more", chunks.size() - 1) : "");
}

/// "500 -> 1000" says more of a step or a learning rate than a count of elements does.
void show_small_values(const Checkpoint& a, const Checkpoint& b, const Runtime& runtime,
                       Comparison& result) {
  constexpr size_t kMostBytes = 40;
  if (result.differences.empty()) return;
  const std::vector<std::optional<std::string>> of_a = preview_values(a, kMostBytes, runtime);
  const std::vector<std::optional<std::string>> of_b = preview_values(b, kMostBytes, runtime);
  const EntriesByKey in_a = entries_by_key(a.entries);
  for (DetailedDifference& difference : result.differences) {
    if (difference.kind != DifferenceKind::values) continue;
    const std::optional<std::string>& before = of_a[a.position_of(*in_a.at(difference.key))];
    const std::optional<std::string>& after = of_b[b.position_of(*difference.in_b)];
    if (before && after && before != after) difference.message = *before + " -> " + *after;
  }
}

class DiffCommand final : public Command {
 public:
  [[nodiscard]] Manual manual() const override {
    return {.name = "diff",
            .summary = "Compare two checkpoints or plans",
            .description =
                "Compares keys, dtypes, shapes, boxes and their owners, from the indexes alone. "
                "With --values it reads every byte of both and compares contents, whatever their "
                "sharding or format. The key flags apply to both sides.",
            .examples = {{"Is it laid out the same?", "shardkit diff run/step-500 run/step-1000"},
                         {"Does it hold the same, to the bit?",
                          "shardkit diff run/step-1000 copy --values"}},
            .exit_ok = "they are equal",
            .exit_negative = "they differ, or what was read of one is damaged"};
  }

  void add_flags(Flags& flags, Session& session) override {
    flags.argument("A", a_path_, "A checkpoint or a plan file");
    flags.argument("B", b_path_, "Another");
    flags.flag("--values", options_.values, "Compare contents in place of layouts");
    const auto tolerance = [&]() -> Tolerance& {
      return options_.tolerance ? *options_.tolerance : options_.tolerance.emplace();
    };
    flags.option({"--atol", "X", "Allow |a - b| up to X + rtol * |b|, also across dtypes",
                  "equal to the bit"},
                 [=](const std::string& text) { tolerance().absolute = to_non_negative(text); });
    flags.option({"--rtol", "X", "Allow |a - b| up to atol + X * |b|, also across dtypes",
                  "equal to the bit"},
                 [=](const std::string& text) { tolerance().relative = to_non_negative(text); });
    flags.needs("--atol", "--values");
    flags.needs("--rtol", "--values");
    add_key_flags(flags, open_);
    add_resource_flags(flags, session.runtime);
  }

  int run(Session& session) override {
    const auto [a, b] = open_pair(a_path_, b_path_, open_, session.runtime);
    session.console.warn(warnings_of_pair(a, b));
    Comparison result = run_comparison(a, b, options_, session.runtime);
    require_selection(open_, a.entries.size() + b.entries.size());
    if (options_.values) show_small_values(a, b, session.runtime, result);
    if (session.console.json) {
      print_document(session.console, result);
    } else {
      print_text(session.console, result);
    }
    return result.differences.empty() ? kExitOk : kExitNegative;
  }

 private:
  void print_document(Console& console, const Comparison& result) const {
    Json document = {{"equal", result.differences.empty()}, {"differences", Json::array()}};
    for (const DetailedDifference& difference : result.differences) {
      document["differences"].push_back(difference_json(difference));
    }
    if (options_.values) {
      document["stale_files"] = result.stale_files;
    } else {
      document["changed_ranks"] = result.changed_ranks;
      document["moved_bytes"] = result.moved_bytes;
    }
    print_json(console, std::move(document));
  }

  void print_text(Console& console, const Comparison& result) const {
    std::vector<LabelledKey> lines;
    for (const DetailedDifference& difference : result.differences) {
      lines.push_back(
          {difference.key, fmt::format("{:<8}{}{}", to_string(difference.kind), difference.message,
                                       unchanged_note(difference))});
    }
    Table table({"key", "difference"}, /*ends_in_prose=*/true);
    for (const FoldedKeys& row : fold_keys(lines)) {
      table.add({row.pattern, lines[row.members[0]].label});
    }
    table.print(console);

    const std::string keys = count_of(result.compared_keys, "key");
    if (result.differences.empty()) {
      if (!console.quiet) {
        console.line(fmt::format("{}: {}, by {}", console.paint(Style::green, "equal"), keys,
                                 options_.values ? "value" : "layout"));
      }
      return;
    }
    console.line(fmt::format("\n{}: {} in {}", console.paint(Style::red, "different"),
                             count_of(std::ssize(lines), "difference"), keys));
    if (!result.changed_ranks.empty()) {
      console.line(fmt::format("the plans of ranks {} change; {} would move to another rank",
                               format_runs(result.changed_ranks),
                               format_bytes(result.moved_bytes)));
    }
    if (!result.stale_files.empty()) {
      console.line(
          fmt::format("nothing changed in {}, though the rest of its tensors did: it may be left "
                      "from an earlier step",
                      summarize_keys(result.stale_files)));
    }
  }

  std::string a_path_;
  std::string b_path_;
  OpenOptions open_;
  CompareOptions options_;
};

}  // namespace

std::unique_ptr<Command> make_diff_command() { return std::make_unique<DiffCommand>(); }

}  // namespace shardkit::cli
