#include <algorithm>

#include "cli/command.hpp"
#include "cli/flat_report.hpp"
#include "cli/json_output.hpp"
#include "cli/signals.hpp"
#include "cli/table.hpp"
#include "formats/planning.hpp"
#include "lib/check/index_check.hpp"
#include "lib/io/file.hpp"
#include "lib/io/staging.hpp"
#include "lib/plan/load_plan.hpp"
#include "lib/plan/plan_file.hpp"
#include "lib/support/json.hpp"
#include "lib/text/format.hpp"

namespace shardkit::cli {
namespace {

class PlanReport {
 public:
  PlanReport(const Checkpoint& checkpoint, const Layout& layout, const SavePlan& plan,
             std::optional<int> rank)
      : plan_(plan),
        rank_(rank),
        loads_(loads_by_rank(plan.entries, plan.world_size)),
        cost_(estimate_load(checkpoint, layout, plan)) {
    if (rank)
      reads_ = make_load_plan(checkpoint.entries,
                              entries_held_by(checkpoint.entries, layout, *rank), false);
  }

  [[nodiscard]] Json document() const {
    Json out = {{"world_size", plan_.world_size},
                {"ranks", Json::array()},
                {"load_bytes_now", cost_.now ? Json(*cost_.now) : Json()},
                {"load_bytes_after", cost_.after},
                {"gains", cost_.gains}};
    for (const RankLoad& load : loads_)
      out["ranks"].push_back(
          {{"rank", &load - loads_.data()}, {"bytes", load.bytes}, {"items", load.items}});
    if (!rank_) return out;
    out["writes"] = Json::array();
    out["reads"] = Json::array();
    for_each_write([&](const Entry& entry, BoxView box) {
      out["writes"].push_back({{"key", entry.key}, {"box", box_json(box)}});
    });
    for_each_read([&](ChunkRef stored, BoxView region) {
      out["reads"].push_back({{"key", stored.entry->key},
                              {"box", box_json(region)},
                              {"chunk", box_json(stored.box())},
                              {"from_rank", stored.chunk().rank}});
    });
    return out;
  }

  void print(Console& console) const {
    if (rank_) {
      print_items(console);
    } else {
      print_ranks(console);
    }
    console.line();
    const std::string after = format_bytes(cost_.after);
    if (!cost_.now)
      return console.line(
          fmt::format("PyTorch cannot load it so as it is; after resharding it reads {}.", after));
    console.line(fmt::format("To load it so, PyTorch reads {} now, and {} after resharding.",
                             format_bytes(*cost_.now), after));
    if (!cost_.gains)
      console.line(
          "Resharding would gain nothing: no rank reads an element that it does not need.");
  }

 private:
  template <class Visit>
  void for_each_write(const Visit& visit) const {
    for (const Entry& entry : plan_.entries) {
      for (size_t i = 0; i < entry.chunks.size(); ++i) {
        if (entry.chunks[i].rank == rank_) visit(entry, entry.boxes[i]);
      }
    }
  }

  template <class Visit>
  void for_each_read(const Visit& visit) const {
    for (const EntryReads& of_entry : reads_.entries) {
      for (const ReadItem& read : of_entry.reads)
        visit(ChunkRef{of_entry.stored, read.stored}, read.region);
    }
  }

  /// Neighbouring ranks that look alike share a row.
  void print_ranks(Console& console) const {
    int64_t total = 0;
    for (const RankLoad& load : loads_) total += load.bytes;
    Table table({"rank", "bytes ", "items ", "of even share "});
    const auto cells = [&](size_t rank) {
      const double share = total > 0 ? 100.0 * static_cast<double>(loads_[rank].bytes) *
                                           plan_.world_size / static_cast<double>(total)
                                     : 0;
      return std::vector<std::string>{"", format_bytes(loads_[rank].bytes),
                                      format_count(loads_[rank].items),
                                      fmt::format("{:.0f}%", share)};
    };
    for (size_t first = 0, last = 0; first < loads_.size(); first = ++last) {
      std::vector<std::string> row = cells(first);
      while (!console.verbose && loads_.size() > 16 && last + 1 < loads_.size() &&
             cells(last + 1) == row)
        ++last;
      row[0] = first == last ? std::to_string(first) : fmt::format("{}..{}", first, last);
      table.add(std::move(row));
    }
    table.print(console);
  }

  void print_items(Console& console) const {
    const auto size_of = [](const Entry& entry, BoxView box) {
      return entry.is_tensor ? format_bytes(entry.box_bytes(box)) : "object";
    };
    Table writes({fmt::format("rank {} writes", *rank_), "box", "bytes "});
    for_each_write([&](const Entry& entry, BoxView box) {
      writes.add({printable(entry.key), to_string(box), size_of(entry, box)});
    });
    writes.print(console);
    console.line();
    Table reads({fmt::format("rank {} reads", *rank_), "box", "bytes ", "from chunk", "of rank "});
    for_each_read([&](ChunkRef stored, BoxView region) {
      reads.add({printable(stored.entry->key), to_string(region), size_of(*stored.entry, region),
                 to_string(stored.box()), std::to_string(stored.chunk().rank)});
    });
    reads.print(console);
  }

  const SavePlan& plan_;
  std::optional<int> rank_;
  std::vector<RankLoad> loads_;
  LoadCost cost_;
  LoadPlan reads_;
};

class PlanCommand final : public Command {
 public:
  [[nodiscard]] Manual manual() const override {
    return {.name = "plan",
            .summary = "Show what each rank would write and read in a layout",
            .description =
                "Reads only the index, and says whether resharding would make loading quicker. "
                "Without a layout it "
                "shows the checkpoint's own. With --flat-params and --world-size it shows which "
                "part of which "
                "parameter each FSDP1 rank holds, and then needs no CKPT.",
            .examples = {{"Is resharding for 16 ranks worth it?",
                          "shardkit plan run/step-1000 --world-size 16"},
                         {"Keep a plan, to review it or to run it later",
                          "shardkit plan run/step-1000 --layout hsdp.json -o plan.json"}},
            .exit_ok = "a plan was made",
            .exit_negative = "the checkpoint is damaged"};
  }

  void add_flags(Flags& flags, Session& /*session*/) override {
    flags.argument("CKPT", path_, "A checkpoint or a plan file", /*required=*/false);
    flags.option({"--rank", "R", "List this rank's write and read items"},
                 [&](const std::string& text) { rank_ = to_int(text, 0, 1 << 20); });
    flags.option({"-o,--output", "FILE", "Write the plan as JSON, for --plan, diff and validate"},
                 output_);
    add_layout_flags(flags, layout_);
    add_key_flags(flags, open_);
  }

  int run(Session& session) override {
    if (path_.empty() &&
        (open_.flat_params.empty() || layout_.world_size == 0 || !output_.empty())) {
      fail(
          "CKPT is required, except with --flat-params and --world-size alone; see `shardkit plan "
          "--help`");
    }
    if (!output_.empty()) require_report_path(output_, kPlanFileStart);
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
    if (rank_.value_or(0) >= world_size)
      fail("there is no rank {} in a world of {}", *rank_, world_size);
  }

  void plan_checkpoint(Session& session, Json& document) const {
    const Checkpoint checkpoint = session.open(path_, open_);
    check_structure(checkpoint).require_no_errors();
    Findings warnings;
    const Layout layout = resolve_layout(checkpoint, layout_, session.runtime, warnings);
    require_rank_below(layout.world_size);
    const SavePlan plan = plan_for_dcp(
        checkpoint, layout, layout_, [](const Entry&) { return false; }, warnings);
    session.console.warn(warnings.listed());
    if (!output_.empty()) {
      catch_stop_signals();
      write_file_atomically(output_, encode_plan_file(plan));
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
