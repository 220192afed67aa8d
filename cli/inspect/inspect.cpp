#include <algorithm>

#include "cli/command.hpp"
#include "cli/inspect/output.hpp"
#include "cli/inspect/overview.hpp"
#include "lib/base/keys.hpp"

namespace shardkit::cli {
namespace {

class InspectCommand final : public Command {
 public:
  [[nodiscard]] Manual manual() const override {
    return {
        .name = "inspect",
        .summary = "Show what a step, a checkpoint or a plan file holds",
        .description =
            "Reads the index and the small values, such as the step. On S3 it reads those values "
            "only with -v. Keys that differ only in a number share a line. Only --stats and "
            "--digest read every byte. Given a step, it shows the part that holds the weights, and "
            "lists the others.",
        .examples = {{"An overview", "shardkit inspect run/step-1000"},
                     {"Which rank holds what of some tensors",
                      "shardkit inspect run/step-1000 --map --include 'model.output.*'"},
                     {"Digests that prove a copy elsewhere",
                      "shardkit inspect run/step-1000 --digest --json"}},
        .exit_ok = "it was shown",
        .exit_negative = "its index shows damage"};
  }

  void add_flags(Flags& flags, Session& session) override {
    flags.argument("CKPT", path_, "A step, a checkpoint or a plan file");
    flags.flag("--chunks", views_.chunks, "List every chunk, with its rank, file and bytes");
    flags.flag("--files", views_.files, "List the data files");
    flags.flag("--map", views_.map, "Draw which rank holds which region, with gaps and overlaps");
    flags.flag("--stats", views_.stats,
               "Give min, max, mean, standard deviation, norm, and counts of NaN, Inf and zeros");
    flags.flag(
        "--digest", views_.digest,
        "Give each tensor's SHA-256, which no layout or format changes; with --json, those of "
        "every part and file, for diff");
    add_key_flags(flags, open_);
    add_resource_flags(flags, session.resources);
  }

  int run(Session& session) override {
    Console& console = session.console;
    const std::shared_ptr<const Checkpoint> checkpoint = session.open(path_, open_);
    const CheckpointInfo info = describe(*checkpoint);
    console.warn(info.unread);
    const bool asks_for_keys =
        views_.chunks || views_.files || views_.map || views_.stats || views_.digest;
    if (std::ranges::any_of(info.parts, &PartInfo::holds_weights)) {
      session.announce(info, path_);
    } else if (!asks_for_keys) {
      print_only_parts(console, info);
      return kExitOk;
    }
    Overview overview(info);
    InspectOptions options = options_for(console, info);
    if (!asks_for_keys && !console.json) {
      options.take_entry = std::bind_front(&Overview::add, &overview);
    }
    const Inspection inspection = inspect(*checkpoint, options, session.resources);
    console.warn(inspection.warnings);
    if (console.json) {
      print_inspection_json(console, info, inspection, views_, open_);
    } else {
      for (const EntryDetails& entry : inspection.entries) overview.count(entry);
      overview.print_head(console, inspection);
      overview.print_keys(console);
      print_views(console, inspection, views_);
      if (!asks_for_keys && info.parts.size() > 1) print_parts(console, info);
    }
    if (inspection.errors.empty()) return kExitOk;
    console.report_damage(inspection.errors);
    return kExitNegative;
  }

 private:
  /// Asks for just what will be printed.
  [[nodiscard]] InspectOptions options_for(const Console& console,
                                           const CheckpointInfo& info) const {
    constexpr size_t kShortPreview = 40;
    constexpr size_t kLongPreview = 400;
    InspectOptions options{.chunks = views_.chunks || (views_.map && console.json),
                           .files = views_.files || !console.json,
                           .sharding = !console.json,
                           .maps = views_.map && !console.json,
                           .digests = views_.digest,
                           .statistics = views_.stats,
                           .subclasses = console.verbose,
                           .digests_of_everything = console.json};
    // On a remote store each value would cost a request.
    if (!info.is_remote || console.verbose) {
      options.preview_bytes = console.json || console.verbose ? kLongPreview : kShortPreview;
    }
    return options;
  }

  std::string path_;
  OpenOptions open_;
  InspectViews views_;
};

}  // namespace

std::vector<const EntryDetails*> sorted_entries(std::span<const EntryDetails> entries) {
  std::vector<const EntryDetails*> sorted;
  for (const EntryDetails& entry : entries) sorted.push_back(&entry);
  std::ranges::sort(sorted, natural_less, &EntryDetails::key);
  return sorted;
}

std::unique_ptr<Command> make_inspect_command() { return std::make_unique<InspectCommand>(); }

}  // namespace shardkit::cli
