#include "cli/json_output.hpp"
#include "cli/run_command.hpp"
#include "lib/base/json.hpp"
#include "lib/base/text.hpp"

namespace shardkit::cli {
namespace {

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
    return {.name = "latest",
            .summary = "Print the newest step of a run that is sound",
            .description =
                "The steps are the largest series of entries in RUN_DIR that are named alike but "
                "for their numbers. "
                "Only a step that is proven damaged, has no data, or lacks a part that the earlier "
                "ones have is passed over, with a line on stderr. "
                "One that cannot be judged is an error, so that no job rolls back by accident.",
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

}  // namespace

std::unique_ptr<Command> make_latest_command() { return std::make_unique<LatestCommand>(); }

}  // namespace shardkit::cli
