#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <optional>
#include <utility>

#include "lib/base/gather.hpp"
#include "lib/base/text.hpp"
#include "lib/io/file.hpp"
#include "lib/io/paths.hpp"
#include "lib/io/staging.hpp"
#include "lib/io/staging_paths.hpp"
#include "lib/write/overlap_guard.hpp"
#include "lib/write/overwrite.hpp"
#include "lib/write/target.hpp"

namespace shardkit {
namespace {

namespace fs = std::filesystem;

class LocalTarget final : public Target {
 public:
  LocalTarget(std::string shown, bool force, Runtime runtime);

  void add_source(const StateDict& source) override;
  void add_source_folder(const std::string& path) override;
  void require_apart_from(std::span<const std::string> paths) override;
  void add_enclosing_folder(const std::string& path) override;
  void stage(Findings& warnings) override;
  [[nodiscard]] const Runtime& runtime() const override { return runtime_; }
  void add_copy(const std::string& name, const std::string& path,
                const std::string& folder) override;
  void make_link(const std::string& name, const std::string& destination) override {
    links_.emplace_back(name, destination);
  }
  [[nodiscard]] bool can_read_back() const override { return true; }
  [[nodiscard]] std::string staged_path(const std::string& name) const override {
    return root() + "/" + name;
  }
  void require_room_for(std::span<const OutputFile> files) override;
  [[nodiscard]] SinkFiles create(const std::string& folder, std::span<const OutputFile> files,
                                 int64_t expected_bytes) override;
  void commit(std::span<const OutputFile> files) override;

 private:
  /// Where the output, a file or a folder, is to be made, once it is staged.
  [[nodiscard]] std::string root() const;
  [[nodiscard]] RequestPolicy requests() const {
    return request_policy(runtime_.latency, runtime_.threads);
  }
  /// The originals are looked at together, which a slow store answers side by side.
  void limit_modes_by_copies() { mode_limits_.add_copies(std::exchange(copies_, {}), requests()); }
  void warn_of_leftovers(Findings& warnings) const;

  std::string shown_;
  bool force_;
  Runtime runtime_;
  StagingPaths staging_paths_;
  FileSystem file_system_{.latency =
                              Latency::memory};  ///< Only the leader knows it before stage().
  std::optional<OverlapGuard> overlaps_;         ///< Only the leader has one.
  ModeLimits mode_limits_;
  std::vector<ModeLimits::Copy> copies_;  ///< Those that are still to be added to the limits.
  std::vector<std::pair<std::string, std::string>> links_;
  std::optional<Staging> staging_;
};

LocalTarget::LocalTarget(std::string shown, bool force, Runtime runtime)
    : shown_(std::move(shown)), force_(force), runtime_(std::move(runtime)) {
  // Only the leader looks at the target before it is staged. An NFS client remembers that a name
  // was missing, and would go on saying so after the leader has made it.
  if (runtime_.team->leads()) {
    staging_paths_ = choose_staging_paths(*runtime_.posix, resolve_target(shown_));
    file_system_ =
        file_system_of(*runtime_.posix, nearest_existing(parent_of(staging_paths_.staging)));
    overlaps_.emplace(staging_paths_, shown_);
  }
  runtime_ = with_latency(runtime_, file_system_.latency);
}

void LocalTarget::add_source(const StateDict& source) {
  if (!runtime_.team->leads()) return;
  overlaps_->require_apart(source);
  limit_modes_by(source, mode_limits_);
}

void LocalTarget::add_source_folder(const std::string& path) {
  if (!runtime_.team->leads() || is_s3_url(path)) return;
  overlaps_->require_apart(path);
  note_input(path);
  mode_limits_.add_data_folder(path);
}

void LocalTarget::require_apart_from(std::span<const std::string> paths) {
  if (!runtime_.team->leads()) return;
  requests().for_each(paths.size(), [&](size_t i) {
    if (!is_s3_url(paths[i])) overlaps_->require_apart(paths[i]);
  });
}

void LocalTarget::add_enclosing_folder(const std::string& path) {
  if (runtime_.team->leads() && !is_s3_url(path)) mode_limits_.add_data_folder(path);
}

void LocalTarget::add_copy(const std::string& name, const std::string& path,
                           const std::string& folder) {
  if (runtime_.team->leads() && !is_s3_url(path)) copies_.push_back({name, path, folder});
}

void LocalTarget::stage(Findings& warnings) {
  Team& team = *runtime_.team;
  std::string run_name;
  if (team.leads()) {
    require_usable(*runtime_.posix, staging_paths_, /*replaces=*/false);
    staging_.emplace(*runtime_.posix, staging_paths_);
    run_name = name_of(staging_->folder());
    warn_of_leftovers(warnings);
  }
  run_name = broadcast(team, run_name);
  const bool fills_in_place = broadcast(team, staging_paths_.fills_in_place);
  // The leader's choice holds for all, but each host may mount the target at a path of its own.
  if (!team.leads()) {
    staging_paths_ = make_staging_paths(resolve_target(shown_), fills_in_place);
    file_system_ = file_system_of(*runtime_.posix, staging_paths_.staging);
  }
  runtime_.scratch_folder = staging_paths_.staging + "/" + run_name;
}

void LocalTarget::warn_of_leftovers(Findings& warnings) const {
  // Nobody should be told to remove what this job reads.
  if (fs::exists(staging_paths_.backup) && !holds_input(staging_paths_.backup)) {
    warnings.add(make_finding(
        Code::backup,
        {.message = fmt::format(
             "a run that died left an earlier output at {}; remove it if it is not needed",
             printable(staging_paths_.backup))}));
  }
  for (const std::string& path : staging_->leftovers()) {
    if (holds_input(path)) continue;
    warnings.add(make_finding(
        Code::backup,
        {.message = fmt::format("another run left {}; remove it once no run on any host uses it",
                                printable(path))}));
  }
}

void LocalTarget::require_room_for(std::span<const OutputFile> files) {
  if (!runtime_.team->leads()) return;
  limit_modes_by_copies();
  require_usable(*runtime_.posix, staging_paths_,
                 must_replace(staging_paths_.target, shown_, files, force_));
  if (!staging_) return;
  const bool has_subfolders = std::any_of(files.begin(), files.end(), [](const OutputFile& file) {
    return file.name.find('/') != std::string::npos;
  });
  staging_->rehearse(staging_paths_.fills_in_place ? has_subfolders : is_folder_output(files));
}

std::string LocalTarget::root() const { return Staging::output_in(runtime_.scratch_folder); }

SinkFiles LocalTarget::create(const std::string& folder, std::span<const OutputFile> files,
                              int64_t expected_bytes) {
  const std::string beneath = folder.empty() ? "" : "/" + folder.substr(0, folder.size() - 1);
  Team& team = *runtime_.team;
  // The others look at no path until the leader has made it, since NFS remembers a missing name.
  if (!team.leads()) wait_for_leader(team);
  auto made = std::make_unique<OutputFiles>(runtime_, file_system_, root() + beneath,
                                            shown_ + beneath, files, expected_bytes);
  if (team.leads()) {
    made->create(runtime_);
    wait_for_leader(team);
  }
  return made;
}

void LocalTarget::commit(std::span<const OutputFile> files) {
  runtime_.check_cancelled();
  // The target is judged again, since it may have changed during a long copy.
  const bool replaces = must_replace(staging_paths_.target, shown_, files, force_);
  limit_modes_by_copies();
  mode_limits_.apply(root(), /*keeps_top_mode=*/path_exists(staging_paths_.target), requests());
  for (const auto& [name, destination] : links_) {
    const std::string path = root() + "/" + name;
    if (::unlink(path.c_str()) != 0 || ::symlink(destination.c_str(), path.c_str()) != 0) {
      throw_errno("make the link", shown_ + "/" + name);
    }
    sync_folder(*runtime_.posix, parent_of(path));
  }
  std::vector<std::string> last;
  if (staging_paths_.fills_in_place) {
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

}  // namespace

std::unique_ptr<Target> make_local_target(std::string path, bool force, Runtime runtime) {
  return std::make_unique<LocalTarget>(std::move(path), force, std::move(runtime));
}

}  // namespace shardkit
