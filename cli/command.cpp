#include "cli/command.hpp"

#include <unistd.h>

#include "formats/open.hpp"
#include "lib/io/local_store.hpp"
#include "lib/io/paths.hpp"
#include "lib/io/whole_file.hpp"
#include "lib/model/index_check.hpp"
#include "lib/text/format.hpp"

namespace shardkit::cli {

Checkpoint Session::open(const std::string& path, const OpenOptions& options) {
  Checkpoint checkpoint = open_at(path, options, runtime);
  if (checkpoint.path.size() > path.size() + 1) console.note("using " + printable(checkpoint.path));
  console.detail(fmt::format("opened {} as {}: {}", printable(checkpoint.path), checkpoint.format,
                             count_of(std::ssize(checkpoint.entries), "key")));
  console.warn(opening_warnings(checkpoint));
  return checkpoint;
}

void Session::claim_report_path(const std::string& path, std::string_view magic) {
  if (descriptor_named(path) == STDOUT_FILENO) {
    if (console.json)
      throw_cannot_run("--json and {} cannot share standard output", printable(path));
    console.stdout_taken = true;
  }
  if (is_stream(path)) return;
  const std::shared_ptr<const Readable> existing =
      make_local_store(system_posix())->open(resolve_target(path));
  if (is_checkpoint_part(name_of(path)) ||
      (existing && existing->size() > 0 && read_head(*existing, std::ssize(magic)) != magic)) {
    throw_cannot_run("{} is another kind of file, and will not be replaced", printable(path));
  }
}

void require_selection(const OpenOptions& options, size_t selected_keys) {
  if (selected_keys == 0 && (!options.include.empty() || !options.exclude.empty())) {
    throw_cannot_run("--include and --exclude leave no key");
  }
}

}  // namespace shardkit::cli
