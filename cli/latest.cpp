#include "formats/latest.hpp"

#include "cli/command.hpp"
#include "cli/json_output.hpp"
#include "cli/shared_flags.hpp"
#include "lib/support/json.hpp"
#include "lib/text/format.hpp"

namespace shardkit::cli {
namespace {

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
    add_resource_flags(flags, session.runtime);
  }

  int run(Session& session) override {
    Console& console = session.console;
    Json passed = Json::array();
    const std::optional<std::string> step =
        find_latest(path_, deep_ ? ValidationLevel::deep : ValidationLevel::headers,
                    session.runtime, [&](const PassedOver& damaged) {
                      console.note(fmt::format("passed over {}: {}", printable(damaged.path),
                                               to_string(damaged.reason)));
                      passed.push_back({{"path", damaged.path},
                                        {"finding", findings_json({&damaged.reason, 1})[0]}});
                    });
    if (!step) {
      console.error(fmt::format("{} holds no step{}", printable(path_),
                                passed.empty() ? "" : " that is sound"));
    }
    if (console.json) {
      print_json(console,
                 {{"path", step ? Json(*step) : Json()}, {"passed_over", std::move(passed)}});
    } else if (step) {
      console.line(*step);
    }
    return step ? kExitOk : kExitNegative;
  }

 private:
  std::string path_;
  bool deep_ = false;
};

}  // namespace

std::unique_ptr<Command> make_latest_command() { return std::make_unique<LatestCommand>(); }

}  // namespace shardkit::cli
