#include "shardkit/diff.hpp"
#include "cli/command.hpp"
#include "cli/json_output.hpp"
#include "cli/shared_flags.hpp"
#include "cli/table.hpp"
#include "lib/support/json.hpp"
#include "lib/text/format.hpp"
#include "lib/text/keys.hpp"

namespace shardkit::cli {
namespace {

Json difference_json(const DetailedDifference& difference) {
  Json item = {{"key", difference.key},
               {"kind", to_string(difference.kind)},
               {"message", difference.message},
               {"part", difference.part}};
  if (!difference.numbers) return item;
  const NumericDifference& numbers = *difference.numbers;
  const auto largest = [](const LargestError& error) {
    return Json{{"error", number_json(error.size)}, {"at", error.at}};
  };
  item["differing"] = numbers.differing;
  item["max_absolute"] = largest(numbers.absolute);
  item["max_relative"] = largest(numbers.relative);
  item["unchanged_chunks"] = Json::array();
  for (const OwnedBox& chunk : numbers.unchanged_chunks) {
    item["unchanged_chunks"].push_back(box_json(chunk.box));
    item["unchanged_chunks"].back()["rank"] = chunk.rank;
  }
  return item;
}

/// Unchanged chunks are worth naming only if they are the minority. Otherwise few elements differ,
/// and that says it all.
std::string unchanged_note(const DetailedDifference& difference) {
  if (!difference.numbers) return "";
  const std::vector<OwnedBox>& chunks = difference.numbers->unchanged_chunks;
  if (chunks.empty() || 2 * std::ssize(chunks) > difference.numbers->chunk_count) return "";
  return fmt::format("; unchanged: chunk {} of rank {}{}", format_box(chunks[0].box),
                     chunks[0].rank,
                     chunks.size() > 1 ? fmt::format(" and {} more", chunks.size() - 1) : "");
}

class DiffCommand final : public Command {
 public:
  [[nodiscard]] Manual manual() const override {
    return {.name = "diff",
            .summary = "Compare two steps, checkpoints or plans",
            .description =
                "Compares keys, dtypes, shapes, boxes and their owners, from the indexes alone. "
                "With --values it reads every byte of both and compares contents, whatever their "
                "sharding or format. Of two steps it compares the parts that match, and warns of "
                "the others. The key flags apply to both sides.",
            .examples = {{"Is it laid out the same?", "shardkit diff run/step-500 run/step-1000"},
                         {"Does it hold the same, to the bit?",
                          "shardkit diff run/step-1000 copy --values"}},
            .exit_ok = "they are equal",
            .exit_negative = "they differ, or what was read of one is damaged"};
  }

  void add_flags(Flags& flags, Session& session) override {
    flags.argument("A", a_path_, "A step, a checkpoint or a plan file");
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
    add_resource_flags(flags, session.resources);
  }

  int run(Session& session) override {
    const StepDiffReport result =
        diff_steps(a_path_, b_path_, session.with_resources(open_), options_, session.resources);
    session.console.warn(result.warnings);
    require_selection(open_, result.compared_keys);
    if (session.console.json) {
      print_document(session.console, result);
    } else {
      print_text(session.console, result);
    }
    return result.differences.empty() ? kExitOk : kExitNegative;
  }

 private:
  void print_document(Console& console, const DiffReport& result) const {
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

  void print_text(Console& console, const StepDiffReport& result) const {
    const bool has_parts = result.compared_parts > 1;
    std::vector<LabelledKey> lines;
    for (const DetailedDifference& difference : result.differences) {
      const bool names_part =
          has_parts && difference.part != "." && difference.part != difference.key;
      lines.push_back({names_part ? difference.part + ": " + difference.key : difference.key,
                       fmt::format("{:<8}{}{}", to_string(difference.kind), difference.message,
                                   unchanged_note(difference))});
    }
    Table table({{"key"}, {"difference", Align::prose}});
    for (const FoldedKeys& row : fold_keys(lines)) {
      table.add({row.pattern, lines[row.members[0]].label});
    }
    table.print(console);

    const std::string keys = count_of(result.compared_keys, "key") +
                             (has_parts ? " of " + count_of(result.compared_parts, "part") : "");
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
