#include <algorithm>

#include "cli/json_output.hpp"
#include "cli/run_command.hpp"
#include "cli/table.hpp"
#include "lib/base/json.hpp"
#include "lib/base/text.hpp"

namespace shardkit::cli {
namespace {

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
                "Judges every step as `latest` does, oldest first. If none is unsound and one "
                "cannot be judged, the exit status is 2.",
            .examples = {{"Where did the run diverge?", "shardkit list run --finite"}},
            .exit_ok = "all steps are sound",
            .exit_negative = "one is not, or there is none"};
  }

  int run(Session& session) override {
    Console& console = session.console;
    const RunReport report = list_steps(path(), options(), session.resources);
    note_others(console, report.others);
    if (report.steps.empty()) console.error(fmt::format("{} holds no step", printable(path())));
    if (console.json) {
      print_json(console, steps_json(report));
    } else {
      print_steps(console, report);
    }
    const auto has = [&](Verdict verdict) {
      return std::ranges::count(report.steps, verdict, &StepSummary::verdict) > 0;
    };
    if (report.steps.empty() || has(Verdict::unsound)) return kExitNegative;
    return has(Verdict::unknown) ? kExitFailed : kExitOk;
  }
};

}  // namespace

std::unique_ptr<Command> make_list_command() { return std::make_unique<ListCommand>(); }

}  // namespace shardkit::cli
