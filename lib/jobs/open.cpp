#include "lib/jobs/open.hpp"

#include <algorithm>

#include "lib/check/index_check.hpp"
#include "lib/io/file.hpp"
#include "lib/layout/flat_params_file.hpp"
#include "lib/transform/rename.hpp"
#include "lib/transform/select.hpp"
#include "lib/transform/unflatten.hpp"
#include "shardkit/diff.hpp"

namespace shardkit {
namespace {

Checkpoint read_at(const std::string& path, const Runtime& runtime) {
  const Location location = locate(store_for(path, runtime), path);
  return read_checkpoint({&location, 1}, runtime);
}

Checkpoint apply_options(Checkpoint checkpoint, const OpenOptions& options) {
  if (!options.flat_params.empty()) {
    checkpoint = unflatten(
        checkpoint, parse_flat_params(options.flat_params, read_text_file(options.flat_params)));
  }
  if (!options.include.empty() || !options.exclude.empty()) {
    checkpoint = select_entries(checkpoint, options.include, options.exclude);
  }
  if (!options.rename.empty()) checkpoint = rename_entries(checkpoint, options.rename);
  return checkpoint;
}

bool has_flat_entries(const Checkpoint& checkpoint) {
  return std::any_of(checkpoint.entries().begin(), checkpoint.entries().end(), is_flat);
}

/// An option counts as unmatched only if it matched nothing on either side, and is then named once.
std::vector<Finding> warnings_of_pair(const Checkpoint& a, const Checkpoint& b) {
  std::vector<Finding> warnings = opening_warnings(a);
  const std::vector<Finding> of_b = opening_warnings(b);
  std::erase_if(warnings, [&](const Finding& warning) {
    const auto says_the_same = [&](const Finding& other) {
      return other.message == warning.message;
    };
    return has_code(warning, Code::unmatched) &&
           std::none_of(of_b.begin(), of_b.end(), says_the_same);
  });
  for (const Finding& warning : of_b) {
    if (!has_code(warning, Code::unmatched)) warnings.push_back(warning);
  }
  return warnings;
}

}  // namespace

Checkpoint read_checkpoint(std::span<const Location> locations, const Resources& resources) {
  CheckpointBuilder builder;
  for (const Location& location : locations) {
    builder.add_origin({.path = location.path,
                        .folder = location.folder,
                        .format = std::string(location.format->traits().name)});
    location.format->read(builder, {.file = location.file, .threads = thread_count(resources)});
  }
  return std::move(builder).finish();
}

Checkpoint open_at(const std::string& path, const OpenOptions& options, const Runtime& runtime) {
  return apply_options(read_at(path, runtime), options);
}

std::shared_ptr<const Checkpoint> open_checkpoint(const std::string& path,
                                                  const OpenOptions& options) {
  return std::make_shared<Checkpoint>(open_at(path, options, Runtime{options.resources}));
}

CheckpointPair open_pair(const std::string& a, const std::string& b, const OpenOptions& options) {
  const Runtime runtime{options.resources};
  Checkpoint first = read_at(a, runtime);
  Checkpoint second = read_at(b, runtime);

  // If neither side has flat parameters, the first keeps the option, so that its misuse is
  // reported.
  OpenOptions of_first = options;
  OpenOptions of_second = options;
  if (!has_flat_entries(second)) {
    of_second.flat_params.clear();
  } else if (!has_flat_entries(first)) {
    of_first.flat_params.clear();
  }
  CheckpointPair pair{
      .a = std::make_shared<Checkpoint>(apply_options(std::move(first), of_first)),
      .b = std::make_shared<Checkpoint>(apply_options(std::move(second), of_second))};
  pair.warnings = warnings_of_pair(*pair.a, *pair.b);
  return pair;
}

}  // namespace shardkit
