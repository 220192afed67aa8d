#include "cli/command.hpp"
#include "cli/write_command.hpp"

namespace shardkit::cli {
namespace {

class ReshardCommand final : public WriteCommand {
 public:
  [[nodiscard]] Manual manual() const override {
    return {
        .name = "reshard",
        .summary = "Write a checkpoint for another number of ranks, or another layout",
        .description =
            "Writes what the job would have saved at the new size: a run's pointer and its step, "
            "or a step. Each part keeps its format, and the rest is checked and copied. A lone "
            "file, or weights that have no ranks and no optimizer beside them, become DCP. Reads "
            "every byte, checks it against its CRC, and refuses a damaged source.",
        .examples =
            {{"From any number of ranks to 6", "shardkit reshard run/step-1000 out --world-size 6"},
             {"For a mesh, without the optimizer",
              "shardkit reshard run/step-1000 weights --layout hsdp.json --exclude 'optim.*'"},
             {"Rank files, for a job with 2 replicas of 3 shards",
              "shardkit reshard ranks hybrid --mesh ddp=2,fsdp=3"}},
        .exit_ok = "the output is written and synced",
        .exit_negative = "the source is damaged",
        .runs_under_mpi = true};
  }

  void add_flags(Flags& flags, Session& session) override {
    add_paths(flags);
    add_reshard_flags(flags, options_);
    add_shared_flags(flags, session);
  }

  int run(Session& session) override {
    if (!names_a_layout(options_.layout)) {
      throw_usage_error("reshard needs a layout: --world-size, --mesh, --layout, --like or --plan");
    }
    return write_source(session, reshard);
  }
};

}  // namespace

std::unique_ptr<Command> make_reshard_command() { return std::make_unique<ReshardCommand>(); }

}  // namespace shardkit::cli
