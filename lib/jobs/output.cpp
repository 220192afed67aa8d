#include "lib/jobs/output.hpp"

#include <filesystem>

#include "lib/io/paths.hpp"
#include "lib/jobs/target.hpp"
#include "lib/support/gather.hpp"
#include "lib/text/format.hpp"

namespace shardkit {

Output::Output(std::string shown, bool force, Runtime runtime)
    : shown_(std::move(shown)),
      path_(resolve_target(shown_)),
      force_(force),
      runtime_(std::move(runtime)) {}

void Output::add_source(const Checkpoint& source) { require_apart(source, path_, shown_); }

void Output::stage(Findings& warnings) {
  runtime_.scratch_folder = Staging::folder_for(path_);
  if (runtime_.team->leads()) {
    staging_.emplace(*runtime_.posix, path_);
    const std::string backup = Staging::backup_for(path_);
    if (std::filesystem::exists(backup)) {
      warnings.add(make_finding(
          Code::backup,
          {.message = fmt::format(
               "a run that died left an earlier output at {}; remove it if it is not needed",
               printable(backup))}));
    }
  }
  wait_for_leader(*runtime_.team);
}

void Output::require_room_for(std::span<const OutputFile> files) const {
  if (runtime_.team->leads()) static_cast<void>(must_replace(path_, shown_, files, force_));
}

std::string Output::root() const { return Staging::output_for(path_); }

void Output::commit(std::span<const OutputFile> files) {
  runtime_.check_cancelled();
  // The target is judged again, since it may have changed during a long copy.
  staging_->commit(must_replace(path_, shown_, files, force_));
}

}  // namespace shardkit
