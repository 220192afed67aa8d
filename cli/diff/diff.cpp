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
        .summary = "Compare two steps, checkpoints or plans",
        .description =
            "Compares keys, dtypes, shapes, boxes and their owners, from the indexes alone. "
            "With --values it reads every byte of both and compares contents, whatever their "
            "sharding or format. Given two steps, it compares the parts that match, and warns of "
            "the others. The key flags apply to both sides.",
        .examples = {{"Is it laid out the same?", "shardkit diff run/step-500 run/step-1000"},
                     {"Does it hold the same, to the bit?",
                      "shardkit diff run/step-1000 copy --values"},
                     {"What moved most?",
                      "shardkit diff run/step-500 run/step-1000 --values --top 10"}},
        .exit_ok = "they are equal",
        .exit_negative = "they differ, or what was read of one is damaged"};
  }

  void add_flags(Flags& flags, Session& session) override {
    flags.argument("A", a_path_, "A step, a checkpoint or a plan file");
    flags.argument("B", b_path_, "The one to compare it with");
    flags.flag("--values", options_.values, "Compare contents in place of layouts");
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
    const std::shared_ptr<const Checkpoint> a = session.open(a_path_, open_);
    DiffReport result = compare(*a, *session.open(b_path_, open_), options_, session.resources);
    session.console.warn(result.warnings);
    require_selection(open_, result.compared_keys);
    if (top_) rank_by_change(result.differences);
    const DiffView view{options_.values, top_};
    if (session.console.json) {
      print_diff_json(session.console, result, view);
    } else {
      print_diff_text(session.console, result, view);
    }
    return result.differences.empty() ? kExitOk : kExitNegative;
  }

 private:
  std::string a_path_;
  std::string b_path_;
  OpenOptions open_;
  CompareOptions options_;
  std::optional<size_t> top_;
};

}  // namespace

std::unique_ptr<Command> make_diff_command() { return std::make_unique<DiffCommand>(); }

}  // namespace shardkit::cli
