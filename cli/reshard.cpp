#include "cli/write_command.hpp"
#include "formats/planning.hpp"

namespace shardkit::cli {
namespace {

class ReshardCommand final : public WriteCommand {
 public:
  [[nodiscard]] Manual manual() const override {
    return {
        .name = "reshard",
        .summary = "Write a checkpoint for another number of ranks, or another layout",
        .description =
            "Writes DCP, except that rank files stay rank files. Optimizer state, other values and "
            "side files come along. Reads every byte, checks it against its CRC, and refuses a "
            "damaged source.",
        .examples =
            {{"From any number of ranks to 6", "shardkit reshard run/step-1000 out --world-size 6"},
             {"For a mesh, without the optimizer",
              "shardkit reshard run/step-1000 weights --layout hsdp.json --exclude 'optim.*'"}},
        .exit_ok = "the output is written and synced",
        .exit_negative = "the source is damaged",
        .runs_under_mpi = true};
  }

  void add_flags(Flags& flags, Session& session) override {
    add_paths(flags);
    add_shared_flags(flags, session);
  }

  int run(Session& session) override {
    if (!names_a_layout(options_.layout)) {
      throw_cannot_run("reshard needs a layout: --world-size, --layout, --like or --plan");
    }
    options_.repad_with = std::exchange(open_.flat_params, "");
    return write(session, std::nullopt);
  }
};

}  // namespace

std::unique_ptr<Command> make_reshard_command() { return std::make_unique<ReshardCommand>(); }

}  // namespace shardkit::cli
