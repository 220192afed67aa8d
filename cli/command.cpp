#include "cli/command.hpp"

#include "lib/text/format.hpp"
#include "shardkit/inspect.hpp"

namespace shardkit::cli {
namespace {

/// Whether the checkpoint was found beneath the path that was typed. Otherwise its path is that
/// one, or the folder of that file.
bool was_found_beneath(const std::string& found, std::string typed) {
  while (typed.ends_with('/')) typed.pop_back();
  return found.starts_with(typed + "/");
}

}  // namespace

OpenOptions Session::with_resources(OpenOptions options) const {
  options.resources = resources;
  return options;
}

std::shared_ptr<const Checkpoint> Session::open(const std::string& path,
                                                const OpenOptions& options) {
  std::shared_ptr<const Checkpoint> checkpoint = open_checkpoint(path, with_resources(options));
  const CheckpointInfo info = describe(*checkpoint);
  if (was_found_beneath(info.path, path)) console.note("using " + printable(info.path));
  console.detail(fmt::format("opened {} as {}: {}", printable(info.path), info.format,
                             count_of(info.key_count, "key")));
  console.warn(info.warnings);
  return checkpoint;
}

void Session::make_way_for(const ReportFile& report) {
  if (!report.is_standard_output()) return;
  if (console.json)
    throw_usage_error("--json and {} cannot share standard output", printable(report.path()));
  console.stdout_taken = true;
}

void require_selection(const OpenOptions& options, int64_t selected_keys) {
  if (selected_keys == 0 && (!options.include.empty() || !options.exclude.empty())) {
    throw_usage_error("--include and --exclude leave no key");
  }
}

}  // namespace shardkit::cli
