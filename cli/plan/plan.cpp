
#include "cli/command.hpp"
#include "cli/json_output.hpp"
#include "cli/plan/flat_report.hpp"
#include "cli/plan/report.hpp"
#include "cli/shared_flags.hpp"
#include "cli/signals.hpp"
#include "formats/planning.hpp"
#include "lib/io/file.hpp"
#include "lib/io/whole_file.hpp"
#include "lib/layout/flat_params_file.hpp"
#include "lib/model/index_check.hpp"
#include "lib/plan/plan_file.hpp"
#include "lib/support/json.hpp"
#include "lib/support/limits.hpp"

namespace shardkit::cli {
namespace {

class PlanCommand final : public Command {
 public:
  [[nodiscard]] Manual manual() const override {
    return {
        .name = "plan",
        .summary = "Show what each rank would write and read in a layout",
        .description =
            "Reads only the index, and says whether resharding would make loading quicker. Without "
            "a layout it shows the checkpoint's own. With --flat-params and --world-size it shows "
            "which part of which parameter each FSDP1 rank holds, and then needs no CKPT.",
        .examples = {{"Is resharding for 16 ranks worth it?",
                      "shardkit plan run/step-1000 --world-size 16"},
                     {"Keep a plan, to review it or to run it later",
                      "shardkit plan run/step-1000 --layout hsdp.json -o plan.json"}},
        .exit_ok = "a plan was made",
        .exit_negative = "the index or its geometry is damaged"};
  }

  void add_flags(Flags& flags, Session& /*session*/) override {
    flags.argument("CKPT", path_, "A checkpoint or a plan file", /*required=*/false);
    flags.option({"--rank", "R", "List this rank's write and read items"},
                 [&](const std::string& text) { rank_ = to_int(text, 0, limits::kRanks); });
    flags.option({"-o,--output", "FILE", "Write the plan as JSON, for --plan, diff and validate"},
                 output_);
    add_layout_flags(flags, layout_);
    add_key_flags(flags, open_);
  }

  int run(Session& session) override {
    if (path_.empty() &&
        (open_.flat_params.empty() || layout_.world_size == 0 || !output_.empty())) {
      throw_cannot_run(
          "CKPT is required, except with --flat-params and --world-size alone; see `shardkit plan "
          "--help`");
    }
    if (!output_.empty()) session.claim_report_path(output_, kPlanFileStart);
    Json document = Json::object();
    if (!path_.empty()) plan_checkpoint(session, document);
    if (!open_.flat_params.empty() && layout_.world_size > 0) {
      require_rank_below(layout_.world_size);
      const std::vector<FlatUnit> units =
          parse_flat_params(open_.flat_params, read_text_file(open_.flat_params));
      if (session.console.json) {
        document["flat_params"] = flat_shards_json(units, layout_.world_size, rank_);
      } else {
        if (!path_.empty()) session.console.line();
        print_flat_shards(session.console, units, layout_.world_size, rank_);
      }
    }
    if (session.console.json) print_json(session.console, std::move(document));
    return kExitOk;
  }

 private:
  void require_rank_below(int world_size) const {
    if (rank_.value_or(0) >= world_size) {
      throw_cannot_run("there is no rank {} in a world of {}", *rank_, world_size);
    }
  }

  void plan_checkpoint(Session& session, Json& document) const {
    const Checkpoint checkpoint = session.open(path_, open_);
    check_structure(checkpoint).require_no_errors();
    Findings warnings;
    const Layout layout = resolve_layout(checkpoint, layout_, session.runtime, warnings);
    require_rank_below(layout.world_size);
    const SavePlan plan = plan_for_dcp(checkpoint, layout, layout_, warnings);
    session.console.warn(warnings.listed());
    if (!output_.empty()) {
      catch_stop_signals();
      write_whole_file(output_, encode_plan_file(plan));
    }
    const PlanReport report(checkpoint, layout, plan, rank_);
    if (session.console.json) {
      document = report.document();
    } else if (!session.console.quiet || output_.empty()) {
      report.print(session.console);
    }
  }

  std::string path_;
  std::string output_;
  std::optional<int> rank_;
  LayoutOptions layout_;
  OpenOptions open_;
};

}  // namespace

std::unique_ptr<Command> make_plan_command() { return std::make_unique<PlanCommand>(); }

}  // namespace shardkit::cli
