#include "formats/open.hpp"

#include <algorithm>

#include "formats/torch_save/records.hpp"
#include "lib/io/file.hpp"
#include "lib/layout/flat_params_file.hpp"
#include "lib/layout/unflatten.hpp"
#include "lib/model/index_check.hpp"
#include "lib/model/rename.hpp"
#include "lib/model/select.hpp"
#include "lib/support/limits.hpp"
#include "lib/text/format.hpp"

namespace shardkit {
namespace {

/// With this, no sum of tensors' sizes can overflow.
void limit_total_size(Checkpoint& checkpoint) {
  int64_t total = 0;
  for (const Entry& entry : checkpoint.entries) {
    total = std::min(total + entry.tensor_bytes(), limits::kCheckpointBytes + 1);
  }
  if (total <= limits::kCheckpointBytes) return;
  for (Entry& entry : checkpoint.entries) entry.unusable = true;
  checkpoint.report(make_finding(Code::limit, {.message = "its tensors add up past the limit of " +
                                                          format_bytes(limits::kCheckpointBytes)}));
}

Checkpoint read_found(const Found& found, const Resources& resources) {
  Checkpoint checkpoint{.path = found.path,
                        .folder = found.folder,
                        .index_threads = thread_count(resources),
                        .make_parser = torch_save::make_record_parser};
  found.read(checkpoint);
  return checkpoint;
}

Checkpoint apply_options(Checkpoint checkpoint, const OpenOptions& options, bool unflattens) {
  if (unflattens && !options.flat_params.empty()) {
    unflatten(checkpoint,
              parse_flat_params(options.flat_params, read_text_file(options.flat_params)));
  }
  limit_total_size(checkpoint);
  select_entries(checkpoint, options.include, options.exclude);
  rename_entries(checkpoint, options.rename);
  return checkpoint;
}

}  // namespace

Checkpoint open_found(const Found& found, const OpenOptions& options, const Resources& resources) {
  return apply_options(read_found(found, resources), options, true);
}

std::pair<Checkpoint, Checkpoint> open_pair(const std::string& a, const std::string& b,
                                            const OpenOptions& options, const Runtime& runtime) {
  Checkpoint first = read_found(locate(store_for(a, runtime), a), runtime);
  Checkpoint second = read_found(locate(store_for(b, runtime), b), runtime);
  const bool second_is_flat = !keys_where(second, is_flat).empty();
  const bool unflattens_first = !second_is_flat || !keys_where(first, is_flat).empty();
  return {apply_options(std::move(first), options, unflattens_first),
          apply_options(std::move(second), options, second_is_flat)};
}

std::vector<Finding> warnings_of_pair(const Checkpoint& a, const Checkpoint& b) {
  std::vector<Finding> warnings = opening_warnings(a);
  const std::vector<Finding> of_b = opening_warnings(b);
  std::erase_if(warnings, [&](const Finding& warning) {
    return warning.code == "unmatched" &&
           std::none_of(of_b.begin(), of_b.end(),
                        [&](const Finding& other) { return other.message == warning.message; });
  });
  std::copy_if(of_b.begin(), of_b.end(), std::back_inserter(warnings),
               [](const Finding& warning) { return warning.code != "unmatched"; });
  return warnings;
}

Checkpoint open_at(const std::string& path, const OpenOptions& options, const Runtime& runtime) {
  return open_found(locate(store_for(path, runtime), path), options, runtime);
}

std::shared_ptr<const Checkpoint> open_checkpoint(const std::string& path,
                                                  const OpenOptions& options) {
  return std::make_shared<Checkpoint>(open_at(path, options, Runtime()));
}

}  // namespace shardkit
