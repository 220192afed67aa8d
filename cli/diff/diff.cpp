#include <limits>

#include "cli/command.hpp"
#include "cli/diff/output.hpp"

namespace shardkit::cli {
namespace {

class DiffCommand final : public Command {
 public:
  [[nodiscard]] Manual manual() const override {
    return {
        .name = "diff",
        .summary = "Compare two steps, checkpoints, plans or saved digests",
        .description =
            "Compares keys, dtypes, shapes, boxes and their owners. If those are equal, it reads "
            "every byte of both and compares the values, unless one is a plan. With --values it "
            "compares the values whatever their sharding or format. It covers every part and "
            "replica, and a part that only one side has is a difference. Side files that differ "
            "are only named. Either side may be the output of `inspect --digest --json`. The key "
            "flags apply to both sides.",
        .examples = {{"Is it laid out the same?",
                      "shardkit diff run/step-500 run/step-1000 --metadata-only"},
                     {"Does it hold the same, to the bit?",
                      "shardkit diff run/step-1000 copy --values"},
                     {"What moved most?",
                      "shardkit diff run/step-500 run/step-1000 --values --top 10"}},
        .exit_ok = "they are equal",
        .exit_negative = "they differ, or what was read of one is damaged"};
  }

  void add_flags(Flags& flags, Session& session) override {
    flags.argument("A", a_path_, "A step, a checkpoint, a plan file or saved digests");
    flags.argument("B", b_path_, "The one to compare it with");
    flags.flag("--values", options_.values, "Compare only the values, whatever the layouts");
    flags.flag("--metadata-only", options_.metadata_only,
               "Compare only the layouts, from the indexes alone");
    flags.exclusive({"--values", "--metadata-only"});
    flags.flag("--allow-partial", options_.allow_partial,
               "Only warn of parts and files that one side lacks, or has no digests of");
    const auto tolerance = [&]() -> Tolerance& {
      return options_.tolerance ? *options_.tolerance : options_.tolerance.emplace();
    };
    flags.option({"--atol", "X", "Allow |a - b| up to X + rtol * |b|, also across dtypes",
                  "equal to the bit"},
                 [=](const std::string& text) { tolerance().absolute = to_non_negative(text); });
    flags.option({"--rtol", "X", "Allow |a - b| up to atol + X * |b|, also across dtypes",
                  "equal to the bit"},
                 [=](const std::string& text) { tolerance().relative = to_non_negative(text); });
    flags.option(
        {"--top", "N", "Show only the N largest changes by |b - a| / |a|, NaN and Inf first"},
        [&](const std::string& text) { top_ = to_int(text, 1, std::numeric_limits<int>::max()); });
    flags.needs("--top", "--values");
    flags.needs("--atol", "--values");
    flags.needs("--rtol", "--values");
    add_key_flags(flags, open_);
    add_resource_flags(flags, session.resources);
  }

  int run(Session& session) override {
    const Compared a = open_side(session, a_path_);
    DiffReport result = compare(a, open_side(session, b_path_), options_, session.resources);
    session.console.warn(result.warnings);
    if (result.empty()) require_selection(open_, result.compared_keys);
    if (top_) rank_by_change(result.differences);
    const DiffView view{.has_digests = !digests_.empty(), .top = top_};
    if (session.console.json) {
      print_diff_json(session.console, result, view);
    } else {
      print_diff_text(session.console, result, view);
    }
    return result.differences.empty() ? kExitOk : kExitNegative;
  }

 private:
  Compared open_side(Session& session, const std::string& path) {
    open_.resources = session.resources;
    if (auto digests = open_digests(path, open_)) return *digests_.emplace_back(std::move(digests));
    return *checkpoints_.emplace_back(session.open(path, open_));
  }

  std::string a_path_;
  std::string b_path_;
  OpenOptions open_;
  CompareOptions options_;
  std::optional<size_t> top_;
  std::vector<std::shared_ptr<const Checkpoint>> checkpoints_;
  std::vector<std::shared_ptr<const SavedDigests>> digests_;
};

}  // namespace

std::unique_ptr<Command> make_diff_command() { return std::make_unique<DiffCommand>(); }

}  // namespace shardkit::cli
