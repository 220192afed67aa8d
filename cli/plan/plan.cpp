#include "shardkit/plan.hpp"

#include "cli/command.hpp"
#include "cli/json_output.hpp"
#include "cli/plan/output.hpp"
#include "cli/signals.hpp"
#include "lib/base/json.hpp"

namespace shardkit::cli {
namespace {

class PlanCommand final : public Command {
 public:
  [[nodiscard]] Manual manual() const override {
    return {
        .name = "plan",
        .summary = "Show what each rank would write and read in a layout",
        .description =
            "Plans as `reshard` does, and refuses what it refuses, but reads only the indexes. It "
            "says whether resharding would make loading quicker. Without a layout it shows the "
            "checkpoint's own. With --flat-params and --world-size it shows which elements of "
            "which parameter each FSDP1 rank holds, and then needs no CKPT.",
        .examples = {{"Is resharding for 16 ranks worth it?",
                      "shardkit plan run/step-1000 --world-size 16"},
                     {"Keep a plan, to review it or to run it later",
                      "shardkit plan run/step-1000 --layout hsdp.json -o plan.json"}},
        .exit_ok = "a plan was made",
        .exit_negative = "the index or its geometry is damaged"};
  }

  void add_flags(Flags& flags, Session& /*session*/) override {
    flags.argument("CKPT", path_, "A run, a step, a checkpoint or a plan file", /*required=*/false);
    flags.option({"--rank", "R", "List this rank's write and read items"},
                 [&](const std::string& text) { rank_ = to_int(text, 0, kMostRanks); });
    flags.option({"-o,--output", "FILE", "Write the plan as JSON, for --plan, diff and validate"},
                 output_);
    add_reshard_flags(flags, write_);
    add_content_flags(flags, open_, write_);
  }

  int run(Session& session) override {
    if (path_.empty() &&
        (open_.flat_params.empty() || write_.layout.world_size == 0 || !output_.empty())) {
      throw_usage_error(
          "CKPT is required, except with --flat-params and --world-size alone; see `shardkit plan "
          "--help`");
    }
    std::optional<ReportFile> output;
    if (!output_.empty()) {
      output = claim_plan_file(output_);
      session.yield_stdout_to(*output);
    }
    Json document = Json::object();
    if (!path_.empty()) plan_checkpoint(session, output, document);
    if (!open_.flat_params.empty() && write_.layout.world_size > 0) {
      plan_flat_units(session.console, document);
    }
    if (session.console.json) print_json(session.console, std::move(document));
    return kExitOk;
  }

 private:
  void plan_checkpoint(Session& session, const std::optional<ReportFile>& output,
                       Json& document) const {
    OpenOptions open = open_;
    open.dequantize_to = write_.dtype;
    const std::shared_ptr<const Checkpoint> checkpoint = session.open(path_, open);
    session.note_if_beneath(step_path(*checkpoint), path_);
    const Plan report = make_plan(
        *checkpoint, {.write = write_, .rank = rank_, .lists_all_items = false}, session.resources);
    session.console.warn(report.warnings);
    if (output) {
      catch_stop_signals();
      write_plan_file(report, *output);
    }
    if (session.console.json) {
      document = plan_json(report, rank_);
    } else if (!session.console.quiet || !output) {
      print_plan(session.console, report, rank_);
    }
  }

  void plan_flat_units(Console& console, Json& document) const {
    const std::vector<FlatUnitShards> units =
        plan_flat_shards(open_.flat_params, write_.layout.world_size, rank_);
    if (console.json) {
      document["flat_params"] = flat_shards_json(units);
      return;
    }
    if (!path_.empty()) console.line();
    print_flat_shards(console, units, write_.layout.world_size);
  }

  std::string path_;
  std::string output_;
  std::optional<int> rank_;
  WriteOptions write_;
  OpenOptions open_;
};

}  // namespace

std::unique_ptr<Command> make_plan_command() { return std::make_unique<PlanCommand>(); }

}  // namespace shardkit::cli
