#include "cli/command.hpp"

#include "lib/base/text.hpp"

namespace shardkit::cli {

std::shared_ptr<const Checkpoint> Session::open(const std::string& path,
                                                OpenOptions options) const {
  static auto* const kept = new std::vector<std::shared_ptr<const Checkpoint>>();
  options.resources = resources;
  return kept->emplace_back(open_checkpoint(path, options));
}

void Session::announce(const CheckpointInfo& info, const std::string& typed_path) {
  note_if_beneath(info.path, typed_path);
  console.detail(fmt::format("opened {} as {}: {}", printable(info.path), info.format,
                             count_of(info.key_count, "key")));
  console.warn(info.warnings);
}

void Session::note_if_beneath(const std::string& found, std::string typed_path) {
  while (typed_path.ends_with('/')) typed_path.pop_back();
  if (found.starts_with(typed_path + "/")) console.note("using " + printable(found));
}

void Session::yield_stdout_to(const ReportFile& report) {
  if (!report.is_standard_output()) return;
  if (console.json) {
    throw_usage_error("--json and {} cannot share standard output", printable(report.path()));
  }
  console.stdout_taken = true;
}

void require_selection(const OpenOptions& options, int64_t selected_keys) {
  if (selected_keys == 0 && selects_keys(options)) {
    throw_usage_error("--include and --exclude leave no key");
  }
}

}  // namespace shardkit::cli
