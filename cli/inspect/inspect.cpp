#include <algorithm>
#include <map>
#include <numeric>

#include "cli/command.hpp"
#include "cli/inspect/inspection.hpp"
#include "cli/shared_flags.hpp"
#include "formats/values.hpp"
#include "lib/model/index_check.hpp"
#include "lib/text/keys.hpp"

namespace shardkit::cli {
namespace {

class InspectCommand final : public Command {
 public:
  [[nodiscard]] Manual manual() const override {
    return {.name = "inspect",
            .summary = "Show what a checkpoint or a plan file holds",
            .description =
                "Reads the index and the small values, such as the step; on S3, those only with "
                "-v. Keys that differ only in a number share a line. Only --stats and --digest "
                "read every byte.",
            .examples = {{"An overview", "shardkit inspect run/step-1000"},
                         {"Which rank holds what of some tensors",
                          "shardkit inspect run/step-1000 --map --include 'model.output.*'"}},
            .exit_ok = "it was shown",
            .exit_negative = "its index shows damage"};
  }

  void add_flags(Flags& flags, Session& session) override {
    flags.argument("CKPT", path_, "A checkpoint or a plan file");
    flags.flag("--chunks", chunks_, "List every chunk, with its rank, file and bytes");
    flags.flag("--files", files_, "List the data files");
    flags.flag("--map", map_, "Draw which rank holds which part, with gaps and overlaps");
    flags.flag("--stats", stats_,
               "Give min, max, mean, standard deviation and counts of NaN, Inf and zeros");
    flags.flag("--digest", digest_,
               "Give each tensor's SHA-256, which no layout or format changes");
    add_key_flags(flags, open_);
    add_resource_flags(flags, session.runtime);
  }

  int run(Session& session) override {
    Console& console = session.console;
    const Checkpoint checkpoint = session.open(path_, open_);
    const Findings findings = check_index(checkpoint);
    if (checkpoint.entries.empty() || stats_ || digest_) findings.require_no_errors();

    Inspection inspection{
        .checkpoint = checkpoint, .chunks = chunks_, .files = files_, .map = map_};
    if (!checkpoint.folder.store().is_remote() || console.verbose) {
      inspection.values =
          preview_values(checkpoint, console.json || console.verbose ? 400 : 40, session.runtime);
    }
    if (stats_ || digest_) {
      Findings warnings;
      inspection.summaries =
          summarize_tensors(checkpoint, digest_, stats_, session.runtime, warnings);
      console.warn(warnings.listed());
    }
    std::vector<Finding> errors = findings.listed();
    std::erase_if(errors,
                  [](const Finding& finding) { return finding.severity != Severity::error; });
    if (console.json) {
      print_inspection_json(console, inspection, errors);
    } else {
      print_inspection(console, inspection);
    }
    if (errors.empty()) return kExitOk;
    console.report_damage(errors);
    return kExitNegative;
  }

 private:
  std::string path_;
  OpenOptions open_;
  bool chunks_ = false;
  bool files_ = false;
  bool map_ = false;
  bool stats_ = false;
  bool digest_ = false;
};

}  // namespace

std::vector<FileUse> Inspection::file_uses() const {
  std::vector<int64_t> counts(checkpoint.files.size());
  for (const Entry& entry : checkpoint.entries) {
    for_each_copy(entry, [&](ChunkRef chunk) {
      if (chunk.chunk().record != kNone) ++counts[checkpoint.records[chunk.chunk().record].file];
    });
  }
  std::map<std::string, FileUse, bool (*)(std::string_view, std::string_view)> by_name(
      natural_less);
  for (size_t i = 0; i < counts.size(); ++i) {
    const DataFile& file = checkpoint.files[i];
    FileUse& use = by_name.try_emplace(file.name, FileUse{file.name}).first->second;
    use.chunks += counts[i];
    if (file.content && !file.synthetic) use.bytes = file.content->size();
  }
  std::vector<FileUse> uses;
  for (auto& [name, use] : by_name) uses.push_back(std::move(use));
  return uses;
}

std::vector<size_t> Inspection::natural_order() const {
  std::vector<size_t> order(checkpoint.entries.size());
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(), [&](size_t a, size_t b) {
    return natural_less(checkpoint.entries[a].key, checkpoint.entries[b].key);
  });
  return order;
}

const Record* Inspection::record_of(const Chunk& chunk) const {
  return chunk.record != kNone ? &checkpoint.records[chunk.record] : nullptr;
}

std::unique_ptr<Command> make_inspect_command() { return std::make_unique<InspectCommand>(); }

}  // namespace shardkit::cli
