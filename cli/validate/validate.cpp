#include <algorithm>
#include <set>

#include "cli/command.hpp"
#include "cli/json_output.hpp"
#include "cli/signals.hpp"
#include "cli/validate/junit.hpp"
#include "cli/wrap.hpp"
#include "lib/base/json.hpp"
#include "lib/base/text.hpp"

namespace shardkit::cli {
namespace {

constexpr std::string_view kUnjudged = "cannot be judged";

bool has_only_errors_from_against(const ValidationReport& report) {
  return std::all_of(report.findings.begin(), report.findings.end(), [](const Finding& finding) {
    return finding.severity != Severity::error || code_of(finding).level == FindingLevel::against;
  });
}

std::string_view what_was_read(ValidationLevel level) {
  switch (level) {
    case ValidationLevel::metadata: return "the index and file sizes";
    case ValidationLevel::headers: return "the index and record headers, and no data";
    case ValidationLevel::deep: return "every byte";
    case ValidationLevel::finite: break;
  }
  return "every byte and value";
}

int64_t count_findings(const ValidationReport& report, Severity severity) {
  int64_t count = 0;
  for (const auto& total : report.totals) {
    const auto has_this_code = [&](const Finding& finding) { return finding.code == total.first; };
    // Findings that are counted but not listed are of the severity whose list is full.
    const auto is_of_this_kind = [&](const Finding& finding) {
      return has_this_code(finding) && finding.severity == severity;
    };
    if (std::ranges::count_if(report.findings, is_of_this_kind) == kListedPerCode) {
      count += total.second - std::ranges::count_if(report.findings, has_this_code);
    }
  }
  return count + std::ranges::count(report.findings, severity, &Finding::severity);
}

std::string verdict_of(const Console& console, const ValidationReport& report) {
  if (are_inconclusive(report.findings)) return console.paint(Style::red, kUnjudged);
  if (count_findings(report, Severity::error) > 0) {
    return console.paint(Style::red,
                         has_only_errors_from_against(report) ? "would not load" : "damaged");
  }
  if (!report.ok) return console.paint(Style::red, "refused by --strict");
  const bool is_sure =
      count_findings(report, Severity::warning) == 0 && !report.totals.contains("no-checksum");
  return console.paint(Style::green, is_sure ? "ok" : "no fault found");
}

/// Prints the findings that have the code of `first`, with what to do about them.
void print_findings_like(Console& console, const ValidationReport& report, const Finding& first) {
  constexpr int64_t kUsuallyShown = 10;
  const int64_t most_shown = console.verbose ? kListedPerCode : kUsuallyShown;
  int64_t shown = 0;
  for (const Finding& finding : report.findings) {
    if (finding.code != first.code || shown == most_shown) continue;
    console.line(console.describe(finding));
    ++shown;
  }
  if (const int64_t total = report.totals.at(first.code); total > most_shown) {
    console.line(fmt::format("  ... and {} more of this kind", format_count(total - most_shown)));
  }
  if (const std::string_view step = code_of(first).next_step; !step.empty()) {
    console.line(
        console.paint(Style::dim, "  " + wrap(fmt::format("next: {}", step), Console::width(), 2)));
  }
}

class ValidateCommand final : public Command {
 public:
  [[nodiscard]] Manual manual() const override {
    return {
        .name = "validate",
        .summary = "Check that a step, a checkpoint or a plan file is sound",
        .description =
            "Reads every byte of every part of a step. It checks the index, the geometry of the "
            "chunks, the files, the CRCs, and that all of them are of one save, and reports all "
            "faults at once.",
        .examples = {{"Before a large job loads it", "shardkit validate run/step-1000"},
                     {"In CI: would it load where the last one did?",
                      "shardkit validate run/step-1000 --against run/step-500 --junit report.xml"}},
        .exit_ok = "it is sound",
        .exit_negative = "it is damaged, or has a warning under --strict",
        .runs_under_mpi = true};
  }

  void add_flags(Flags& flags, Session& session) override {
    flags.argument("CKPT", path_, "A step, a checkpoint or a plan file");
    flags.flag("--metadata-only", metadata_only_, "Read only the index and the sizes of the files");
    flags.flag("--quick", quick_, "Read the index and each record's header, but no data");
    flags.flag("--deep", deep_, "Read every byte, which is the default");
    flags.flag("--finite", finite_, "Also look for NaN, Inf and stray zeros");
    flags.option(
        {"--against", "CKPT", "Also check that it would load where this step or checkpoint loads"},
        against_);
    flags.flag("--allow-partial", options_.allow_partial,
               "With --against: a missing key or part is only a warning");
    flags.flag("--strict", options_.strict, "Exit 1 on a warning too");
    flags.option({"--ignore", "CODE", "Leave out the warnings of this code; errors stay"},
                 options_.ignore);
    flags.option({"--junit", "FILE", "Also write a JUnit XML report"}, junit_path_);
    flags.exclusive({"--metadata-only", "--quick", "--deep"});
    flags.exclusive({"--metadata-only", "--quick", "--finite"});
    flags.needs("--allow-partial", "--against");
    add_key_flags(flags, open_);
    add_resource_flags(flags, session.resources);
  }

  int run(Session& session) override {
    if (!junit_path_.empty() && session.leads()) {
      junit_.emplace(junit_path_, kXmlStart);
      session.yield_stdout_to(*junit_);
    }
    session.console.warn(check_code_names(options_.ignore));
    ValidationReport report;
    try {
      report = judge(session);
    } catch (const Error& error) {
      // CI must not go on showing the report of an earlier run.
      write_junit(junit_of_error(path_, error));
      if (dynamic_cast<const IoError*>(&error) != nullptr && !session.console.json) {
        session.console.line(fmt::format("{}: {} (a read failed)", printable(path_),
                                         session.console.paint(Style::red, kUnjudged)));
      }
      throw;
    }
    write_junit(junit_of_report(report.path, report,
                                [&](const Finding& finding) { return fails(finding); }));
    if (session.console.json) {
      print_json(session.console, {{"ok", report.ok},
                                   {"path", report.path},
                                   {"step", report.step},
                                   {"findings", findings_json(report.findings)},
                                   {"totals", report.totals}});
    } else {
      print_text(session.console, report);
    }
    if (are_inconclusive(report.findings)) return kExitFailed;
    return report.ok ? kExitOk : kExitNegative;
  }

 private:
  [[nodiscard]] ValidationLevel level() const {
    if (finite_) return ValidationLevel::finite;
    if (quick_) return ValidationLevel::headers;
    return metadata_only_ ? ValidationLevel::metadata : ValidationLevel::deep;
  }

  [[nodiscard]] bool fails(const Finding& finding) const {
    return finding.severity <= (options_.strict ? Severity::warning : Severity::error);
  }

  ValidationReport judge(Session& session) {
    const std::shared_ptr<const Checkpoint> checkpoint = session.open(path_, open_);
    ValidateOptions options = options_;
    if (!against_.empty()) {
      options.against =
          session.open(against_, {.include = open_.include, .exclude = open_.exclude}).get();
    }
    options.level = level();
    options.team = session.team;
    ValidationReport report = validate(*checkpoint, options, session.resources);
    // Damage may be why no key is left, and is then the better answer.
    if (count_findings(report, Severity::error) > 0) return report;
    if (report.key_count == 0 && selects_keys(open_)) session.console.warn(report.findings);
    require_selection(open_, report.key_count);
    return report;
  }

  void write_junit(const std::string& document) const {
    if (!junit_) return;
    catch_stop_signals();
    junit_->write(document);
  }

  void print_text(Console& console, const ValidationReport& report) const {
    std::set<std::string> printed_codes;
    for (const Finding& finding : report.findings) {
      if (printed_codes.contains(finding.code) || (console.quiet && !fails(finding))) continue;
      if (finding.severity == Severity::note && !console.verbose) continue;
      printed_codes.insert(finding.code);
      print_findings_like(console, report, finding);
    }
    if (console.quiet && report.ok) return;

    const int64_t errors = count_findings(report, Severity::error);
    const int64_t warnings = count_findings(report, Severity::warning);
    const std::string text =
        fmt::format("{}: {}{}{} ({}read {}{})", printable(report.path), verdict_of(console, report),
                    errors > 0 ? ", " + count_of(errors, "error") : "",
                    warnings > 0 ? ", " + count_of(warnings, "warning") : "",
                    report.part_count > 1 ? count_of(report.part_count, "part") + "; " : "",
                    report.has_data ? what_was_read(level()) : "the plan",
                    report.totals.contains("no-checksum") ? "; some data has no checksum" : "");
    console.line(wrap(text, Console::width(), 0));
  }

  std::string path_;
  OpenOptions open_;
  ValidateOptions options_;
  bool metadata_only_ = false;
  bool quick_ = false;
  bool deep_ = false;
  bool finite_ = false;
  std::string against_;
  std::string junit_path_;
  std::optional<ReportFile> junit_;
};

}  // namespace

std::unique_ptr<Command> make_validate_command() { return std::make_unique<ValidateCommand>(); }

}  // namespace shardkit::cli
