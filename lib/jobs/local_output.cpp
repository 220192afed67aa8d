#include "lib/jobs/local_output.hpp"

#include <algorithm>
#include <filesystem>

#include "lib/base/gather.hpp"
#include "lib/base/text.hpp"
#include "lib/io/inputs.hpp"
#include "lib/io/paths.hpp"
#include "lib/jobs/source_modes.hpp"
#include "lib/jobs/target.hpp"

namespace shardkit {

namespace fs = std::filesystem;

LocalOutput::LocalOutput(std::string shown, bool force, Runtime runtime)
    : shown_(std::move(shown)), force_(force), runtime_(std::move(runtime)) {
  // Only the leader looks at the target before it is staged. An NFS client remembers that a name
  // was missing, and would go on saying so after the leader has made it.
  if (runtime_.team->leads()) site_ = choose_site(*runtime_.posix, resolve_target(shown_));
}

void LocalOutput::add_source(const StateDict& source) {
  if (!runtime_.team->leads()) return;
  require_apart(source, site_, shown_);
  limit_modes_by(source, mode_limits_);
}

void LocalOutput::add_source_folder(const std::string& path) {
  if (!runtime_.team->leads() || is_s3_url(path)) return;
  require_apart(path, site_, shown_);
  note_input(path);
  mode_limits_.add_data_folder(path);
}

void LocalOutput::require_apart_from(const std::string& path) {
  if (runtime_.team->leads() && !is_s3_url(path)) require_apart(path, site_, shown_);
}

void LocalOutput::add_enclosing_folder(const std::string& path) {
  if (runtime_.team->leads() && !is_s3_url(path)) mode_limits_.add_data_folder(path);
}

void LocalOutput::add_copy(const std::string& name, const std::string& path,
                           const std::string& folder) {
  if (runtime_.team->leads() && !is_s3_url(path)) mode_limits_.add_copy(name, path, folder);
}

void LocalOutput::stage(Findings& warnings) {
  Team& team = *runtime_.team;
  std::string run_name;
  if (team.leads()) {
    require_usable(*runtime_.posix, site_, /*replaces=*/false);
    staging_.emplace(*runtime_.posix, site_);
    run_name = name_of(staging_->folder());
    warn_of_leftovers(warnings);
  }
  run_name = broadcast(team, run_name);
  const bool fills_in_place = broadcast(team, site_.fills_in_place);
  // The leader's choice holds for all, but each host may mount the target at a path of its own.
  if (!team.leads()) site_ = make_site(resolve_target(shown_), fills_in_place);
  runtime_.scratch_folder = site_.staging + "/" + run_name;
}

void LocalOutput::warn_of_leftovers(Findings& warnings) const {
  // Nobody should be told to remove what this job reads.
  if (fs::exists(site_.backup) && !holds_input(site_.backup)) {
    warnings.add(make_finding(
        Code::backup,
        {.message = fmt::format(
             "a run that died left an earlier output at {}; remove it if it is not needed",
             printable(site_.backup))}));
  }
  for (const std::string& path : staging_->leftovers()) {
    if (holds_input(path)) continue;
    warnings.add(make_finding(
        Code::backup,
        {.message = fmt::format("another run left {}; remove it once no run on any host uses it",
                                printable(path))}));
  }
}

void LocalOutput::require_room_for(std::span<const OutputFile> files) {
  if (!runtime_.team->leads()) return;
  require_usable(*runtime_.posix, site_, must_replace(site_.target, shown_, files, force_));
  if (!staging_) return;
  const bool has_subfolders = std::any_of(files.begin(), files.end(), [](const OutputFile& file) {
    return file.name.find('/') != std::string::npos;
  });
  staging_->rehearse(site_.fills_in_place ? has_subfolders : is_folder_output(files));
}

std::string LocalOutput::root() const { return Staging::output_in(runtime_.scratch_folder); }

SinkFiles LocalOutput::create(const std::string& folder, std::span<const OutputFile> files,
                              int64_t expected_bytes) {
  const std::string beneath = folder.empty() ? "" : "/" + folder.substr(0, folder.size() - 1);
  Team& team = *runtime_.team;
  // The others look at no path until the leader has made it, since NFS remembers a missing name.
  if (!team.leads()) wait_for_leader(team);
  auto made = std::make_unique<OutputFiles>(*runtime_.posix, root() + beneath, shown_ + beneath,
                                            files, expected_bytes);
  if (team.leads()) {
    made->create(runtime_);
    wait_for_leader(team);
  }
  return made;
}

void LocalOutput::commit(std::span<const OutputFile> files) {
  runtime_.check_cancelled();
  // The target is judged again, since it may have changed during a long copy.
  const bool replaces = must_replace(site_.target, shown_, files, force_);
  mode_limits_.apply(root(), /*keeps_top_mode=*/path_exists(site_.target));
  std::vector<std::string> last;
  if (site_.fills_in_place) {
    const auto was_written = [&](const std::string& name) {
      return !fs::is_empty(root() + "/" + name);
    };
    // A subfolder is moved whole.
    const auto is_at_top = [](const std::string& name) { return name == name_of(name); };
    for (const std::vector<std::string>& group : names_to_publish_last(files, was_written)) {
      std::ranges::copy_if(group, std::back_inserter(last), is_at_top);
    }
  }
  staging_->commit(replaces, last);
}

}  // namespace shardkit
