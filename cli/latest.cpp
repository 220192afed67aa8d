#include "shardkit/latest.hpp"
#include "cli/command.hpp"
#include "cli/json_output.hpp"
#include "cli/shared_flags.hpp"
#include "lib/support/json.hpp"
#include "lib/text/format.hpp"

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

class LatestCommand final : public Command {
 public:
  [[nodiscard]] Manual manual() const override {
    return {.name = "latest",
            .summary = "Print the newest step of a run that validates",
            .description =
                "Steps are the checkpoints in RUN_DIR with a number in their name, in natural "
                "order. Only a step that is proven damaged is passed over, with a line on stderr. "
                "One that cannot be judged is an error, so that no job rolls back by accident.",
            .examples = {{"In a job script", "STEP=$(shardkit latest run)"}},
            .exit_ok = "a sound step was found",
            .exit_negative = "there is none"};
  }

  void add_flags(Flags& flags, Session& session) override {
    flags.argument("RUN_DIR", path_, "The folder that holds the steps");
    flags.flag("--deep", deep_, "Read every byte of a step before accepting it");
    add_resource_flags(flags, session.resources);
  }

  int run(Session& session) override {
    Console& console = session.console;
    const auto note = [&](const PassedOver& step) {
      console.note(fmt::format("passed over {}: {}", printable(step.path), to_string(step.reason)));
    };
    const LatestReport report = find_latest(
        path_,
        {.level = deep_ ? ValidationLevel::deep : ValidationLevel::headers, .on_pass_over = note},
        session.resources);
    if (!report.path) {
      console.error(fmt::format("{} holds no step{}", printable(path_),
                                report.passed_over.empty() ? "" : " that is sound"));
    }
    if (console.json) {
      print_json(console, latest_json(report));
    } else if (report.path) {
      console.line(*report.path);
    }
    return report.path ? kExitOk : kExitNegative;
  }

 private:
  std::string path_;
  bool deep_ = false;
};

}  // namespace

std::unique_ptr<Command> make_latest_command() { return std::make_unique<LatestCommand>(); }

}  // namespace shardkit::cli
