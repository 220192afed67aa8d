#include "lib/check/validate.hpp"

#include <algorithm>
#include <array>
#include <set>

#include "cli/command.hpp"
#include "cli/json_output.hpp"
#include "cli/shared_flags.hpp"
#include "cli/signals.hpp"
#include "cli/validate/junit.hpp"
#include "cli/wrap.hpp"
#include "formats/open.hpp"
#include "lib/io/whole_file.hpp"
#include "lib/support/json.hpp"
#include "lib/text/format.hpp"

namespace shardkit::cli {
namespace {

/// Whether all its errors come from --against.
bool only_misfits(const ValidationReport& report) {
  return std::all_of(report.findings.begin(), report.findings.end(), [](const Finding& finding) {
    return finding.severity != Severity::error || finding.code == "missing-key" ||
           finding.code == "size-mismatch";
  });
}

class ValidateCommand final : public Command {
 public:
  [[nodiscard]] Manual manual() const override {
    return {
        .name = "validate",
        .summary = "Check that a checkpoint or a plan file is sound",
        .description =
            "Checks the index, the geometry of the chunks, the files and each record's header, and "
            "reports all faults in one run. Only --deep and --finite read every byte.",
        .examples = {{"Before a large job loads it", "shardkit validate run/step-1000 --deep"},
                     {"In CI: would it load where the last one did?",
                      "shardkit validate run/step-1000 --against run/step-500 --junit report.xml"}},
        .exit_ok = "it is sound",
        .exit_negative = "it is damaged, or has a warning under --strict",
        .runs_under_mpi = true};
  }

  void add_flags(Flags& flags, Session& session) override {
    flags.argument("CKPT", path_, "A checkpoint or a plan file");
    flags.flag("--metadata-only", metadata_only_, "Read only the index and the sizes of the files");
    flags.flag("--deep", deep_, "Read every byte: check CRCs, and compare replicas");
    flags.flag("--finite", finite_, "As --deep, and look for NaN and Inf");
    flags.option({"--against", "CKPT", "Also check that it would load where this checkpoint loads"},
                 against_);
    flags.flag("--allow-partial", allow_partial_,
               "With --against: a missing key is only a warning");
    flags.flag("--strict", strict_, "Exit 1 on a warning too");
    flags.option({"--ignore", "CODE", "Leave out the warnings of this code; errors stay"},
                 ignored_);
    flags.option({"--junit", "FILE", "Also write a JUnit XML report"}, junit_);
    flags.exclusive({"--metadata-only", "--deep"});
    flags.exclusive({"--metadata-only", "--finite"});
    flags.needs("--allow-partial", "--against");
    add_key_flags(flags, open_);
    add_resource_flags(flags, session.runtime);
  }

  int run(Session& session) override {
    if (!session.runtime.team->leads()) junit_.clear();
    if (!junit_.empty()) session.claim_report_path(junit_, kXmlStart);
    ValidationReport report;
    try {
      report = judge(session);
    } catch (const Error& error) {
      // CI must not go on showing the report of an earlier run.
      write_junit(junit_of_error(path_, error));
      throw;
    }
    write_junit(
        junit_of_report(path_, report, [&](const Finding& finding) { return fails(finding); }));
    if (session.console.json) {
      print_json(session.console, {{"ok", report.ok},
                                   {"path", path_},
                                   {"findings", findings_json(report.findings)},
                                   {"totals", report.totals}});
    } else {
      print_text(session.console, report);
    }
    return report.ok ? kExitOk : kExitNegative;
  }

 private:
  [[nodiscard]] ValidationLevel level() const {
    return finite_          ? ValidationLevel::finite
           : deep_          ? ValidationLevel::deep
           : metadata_only_ ? ValidationLevel::metadata
                            : ValidationLevel::headers;
  }

  [[nodiscard]] bool fails(const Finding& finding) const {
    return strict_ || finding.severity == Severity::error;
  }

  ValidationReport judge(Session& session) {
    const Checkpoint checkpoint = open_at(path_, open_, session.runtime);
    path_ = checkpoint.path;
    is_plan_ = !checkpoint.has_data;
    std::optional<Checkpoint> reference;
    if (!against_.empty()) {
      reference =
          open_at(against_, {.include = open_.include, .exclude = open_.exclude}, session.runtime);
    }
    ValidationReport report = run_validation(
        checkpoint, {level(), reference ? &*reference : nullptr, allow_partial_}, session.runtime);
    if (report.ok) require_selection(open_, checkpoint.entries.size());
    std::erase_if(report.findings, [&](const Finding& finding) {
      const bool ignored = finding.severity == Severity::warning &&
                           std::count(ignored_.begin(), ignored_.end(), finding.code) > 0;
      if (ignored) report.totals.erase(finding.code);
      return ignored;
    });
    report.ok = std::none_of(report.findings.begin(), report.findings.end(),
                             [&](const Finding& finding) { return fails(finding); });
    return report;
  }

  void write_junit(const std::string& document) const {
    if (junit_.empty()) return;
    catch_stop_signals();
    write_whole_file(junit_, document);
  }

  /// Findings come by code, each code with what to do about it.
  void print_text(Console& console, const ValidationReport& report) const {
    const int64_t most_shown = console.verbose ? kListedPerCode : 10;
    std::array<int64_t, 2> counts{};
    std::set<std::string> done;
    for (const Finding& first : report.findings) {
      if (!done.insert(first.code).second) continue;
      const int64_t total = report.totals.at(first.code);
      counts.at(static_cast<size_t>(first.severity)) += total;
      if (console.quiet && !fails(first)) continue;
      int64_t shown = 0;
      for (const Finding& finding : report.findings) {
        if (finding.code == first.code && shown++ < most_shown) {
          console.line(console.describe(finding));
        }
      }
      if (total > most_shown) {
        console.line(
            fmt::format("  ... and {} more of this kind", format_count(total - most_shown)));
      }
      if (const std::string_view step = code_of(first).next_step; !step.empty()) {
        console.line(console.paint(
            Style::dim, "  " + wrap(fmt::format("next: {}", step), Console::width(), 2)));
      }
    }
    if (!console.quiet || !report.ok) print_verdict(console, report, counts[0], counts[1]);
  }

  void print_verdict(Console& console, const ValidationReport& report, int64_t errors,
                     int64_t warnings) const {
    constexpr std::array kChecked = {"the index and file sizes",
                                     "the index and record headers; --deep checks the data",
                                     "every byte", "every byte and value"};
    const bool unverifiable = report.totals.contains("no-checksum");
    const std::string verdict =
        errors > 0 ? console.paint(Style::red, only_misfits(report) ? "would not load" : "damaged")
        : !report.ok ? console.paint(Style::red, "refused by --strict")
                     : console.paint(Style::green, unverifiable ? "no fault found" : "ok");
    const std::string text =
        fmt::format("{}: {}{}{} (read {})", printable(path_), verdict,
                    errors > 0 ? ", " + count_of(errors, "error") : "",
                    warnings > 0 ? ", " + count_of(warnings, "warning") : "",
                    is_plan_ ? "the plan" : kChecked.at(static_cast<size_t>(level())));
    console.line(wrap(text, Console::width(), 0));
  }

  std::string path_;
  OpenOptions open_;
  bool metadata_only_ = false;
  bool deep_ = false;
  bool finite_ = false;
  bool allow_partial_ = false;
  bool strict_ = false;
  bool is_plan_ = false;
  std::string against_;
  std::string junit_;
  std::vector<std::string> ignored_;
};

}  // namespace

std::unique_ptr<Command> make_validate_command() { return std::make_unique<ValidateCommand>(); }

}  // namespace shardkit::cli
