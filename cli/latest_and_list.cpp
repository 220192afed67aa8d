// The two commands that judge the steps of a run.
#include <algorithm>

#include "cli/command.hpp"
#include "cli/json_output.hpp"
#include "cli/table.hpp"
#include "lib/base/json.hpp"
#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"
#include "shardkit/latest.hpp"

namespace shardkit::cli {
namespace {

/// What `latest` and `list` share: they judge the same steps in the same way.
class RunCommand : public Command {
 public:
  void add_flags(Flags& flags, Session& session) final {
    flags.argument("RUN_DIR", path_, "The folder that holds the steps");
    flags.option({"--steps", "GLOB", "Only the entries whose names match can be steps"},
                 options_.steps);
    flags.flag("--quick", quick_, "Read only indexes and record headers; the default of `list`");
    flags.flag("--deep", deep_, "Read every byte of a step; the default of `latest`");
    flags.flag("--finite", finite_, "As --deep, and accept no NaN or Inf");
    flags.exclusive({"--quick", "--deep"});
    flags.exclusive({"--quick", "--finite"});
    flags.flag("--allow-partial", options_.allow_partial,
               "Accept a step that lacks some of what the earlier ones have");
    flags.option(
        {"--exclude", "GLOB", "Leave out the keys that match, such as a tensor that starts at inf"},
        options_.exclude);
    add_resource_flags(flags, session.resources);
  }

 protected:
  [[nodiscard]] const std::string& path() const { return path_; }

  [[nodiscard]] RunOptions options() const {
    RunOptions options = options_;
    if (quick_) options.level = ValidationLevel::headers;
    if (deep_) options.level = ValidationLevel::deep;
    if (finite_) options.level = ValidationLevel::finite;
    return options;
  }

 private:
  std::string path_;
  RunOptions options_;
  bool quick_ = false;
  bool deep_ = false;
  bool finite_ = false;
};

/// Says which numbered checkpoints of the run were not taken for steps.
void note_others(Console& console, const std::vector<std::string>& others) {
  if (!others.empty()) {
    console.note("not named like the steps, and left aside: " + summarize_keys(others));
  }
}

Json latest_json(const LatestReport& report) {
  Json passed_over = Json::array();
  for (const PassedOver& step : report.passed_over) {
    passed_over.push_back({{"path", step.path}, {"finding", findings_json({&step.reason, 1})[0]}});
  }
  return {{"path", report.path ? Json(*report.path) : Json()},
          {"passed_over", std::move(passed_over)}};
}

class LatestCommand final : public RunCommand {
 public:
  [[nodiscard]] Manual manual() const override {
    return {
        .name = "latest",
        .summary = "Print the newest step of a run that the job can resume from",
        .description =
            "The steps are a series of entries in RUN_DIR that are named alike but for their "
            "numbers. Every byte of the chosen one is read. A step is passed over, with a line on "
            "stderr, only if it is proven damaged, has no weights, or lacks training state that "
            "its framework requires or the steps before it have. A failed read, a step that cannot "
            "be judged and a choice that would be a guess are errors, so that no job rolls back by "
            "accident.",
        .examples = {{"In a job script", "STEP=$(shardkit latest run)"}},
        .exit_ok = "a sound step was found",
        .exit_negative = "there is none"};
  }

  int run(Session& session) override {
    Console& console = session.console;
    const auto note = [&](const PassedOver& step) {
      console.note(fmt::format("passed over {}: {}", printable(step.path), to_string(step.reason)));
    };
    const LatestReport report = find_latest(path(), options(), session.resources, note);
    note_others(console, report.others);
    console.warn(report.warnings);
    if (!report.path) {
      console.error(fmt::format("{} holds no step{}", printable(path()),
                                report.passed_over.empty() ? "" : " that is sound"));
    }
    if (console.json) {
      print_json(console, latest_json(report));
    } else if (report.path) {
      // A script needs the path's own bytes, and a terminal must not be driven by them.
      console.line(Console::is_terminal() ? printable(*report.path) : *report.path);
    }
    return report.path ? kExitOk : kExitNegative;
  }
};

Json steps_json(const RunReport& report) {
  Json steps = Json::array();
  for (const StepSummary& step : report.steps) {
    Json item = {{"path", step.path},
                 {"ok", step.verdict == Verdict::sound},
                 {"bytes", step.bytes},
                 {"format", step.format ? Json(*step.format) : Json()},
                 {"world_size", step.world_size ? Json(*step.world_size) : Json()}};
    if (step.finding) item["finding"] = findings_json({&*step.finding, 1})[0];
    steps.push_back(std::move(item));
  }
  return {{"steps", std::move(steps)}};
}

std::string describe_verdict(const StepSummary& step) {
  if (!step.finding) return "ok";
  return (step.verdict == Verdict::unknown ? "cannot be judged: " : "") + to_string(*step.finding);
}

void print_steps(Console& console, const RunReport& report) {
  Table table({{"step"},
               {"size", Align::right},
               {"format"},
               {"ranks", Align::right},
               {"verdict", Align::prose}});
  for (const StepSummary& step : report.steps) {
    table.add({printable(step.path), format_bytes(step.bytes), step.format.value_or("-"),
               step.world_size ? format_count(*step.world_size) : "-", describe_verdict(step)});
  }
  table.print(console);
}

class ListCommand final : public RunCommand {
 public:
  [[nodiscard]] Manual manual() const override {
    return {.name = "list",
            .summary = "Show each step of a run, with its verdict",
            .description =
                "Judges every step as `latest` does, oldest first, but reads no data unless it is "
                "asked to. If none is unsound and one "
                "cannot be judged, the exit status is 2.",
            .examples = {{"Where did the run diverge?", "shardkit list run --finite"}},
            .exit_ok = "all steps are sound",
            .exit_negative = "one is not, or there is none"};
  }

  int run(Session& session) override {
    Console& console = session.console;
    const RunReport report = list_steps(path(), options(), session.resources);
    note_others(console, report.others);
    const bool is_quick = options().level < ValidationLevel::deep;
    if (report.steps.empty()) console.error(fmt::format("{} holds no step", printable(path())));
    if (console.json) {
      Json document = steps_json(report);
      document["read_data"] = !is_quick;
      print_json(console, std::move(document));
    } else {
      print_steps(console, report);
      if (is_quick && !report.steps.empty()) {
        console.note("read only indexes and record headers; --deep checks the data");
      }
    }
    const auto has = [&](Verdict verdict) {
      return std::ranges::count(report.steps, verdict, &StepSummary::verdict) > 0;
    };
    if (report.steps.empty() || has(Verdict::unsound)) return kExitNegative;
    return has(Verdict::unknown) ? kExitFailed : kExitOk;
  }
};

}  // namespace

std::unique_ptr<Command> make_latest_command() { return std::make_unique<LatestCommand>(); }

std::unique_ptr<Command> make_list_command() { return std::make_unique<ListCommand>(); }

}  // namespace shardkit::cli
