#include "lib/write/overlap_guard.hpp"

#include <filesystem>

#include "lib/base/text.hpp"
#include "lib/write/overwrite.hpp"

namespace shardkit {

OverlapGuard::OverlapGuard(const StagingPaths& staging_paths, std::string shown)
    : shown_(std::move(shown)),
      target_(identity_of(staging_paths.target)),
      around_target_(identities_up_from(parent_of(staging_paths.target))) {
  if (target_) around_target_.insert(*target_);
  if (const auto staging = identity_of(staging_paths.staging)) around_target_.insert(*staging);
}

bool OverlapGuard::target_holds(const std::string& path) const {
  return target_ && identities_up_from(real_path(path)).contains(*target_);
}

bool OverlapGuard::overlaps(const std::string& source) const {
  const std::optional<FileIdentity> identity = identity_of(source);
  return (identity && around_target_.contains(*identity)) || target_holds(source);
}

void OverlapGuard::throw_overlap(const std::string& source) const {
  throw_cannot_run("{} overlaps the source {}; write somewhere else", printable(shown_),
                   printable(source));
}

void OverlapGuard::require_apart(const StateDict& source) const {
  for (size_t number = 0; number < source.origins().size(); ++number) {
    const Origin& origin = source.origins()[number];
    const bool is_local = !origin.folder.store().is_remote();
    if (is_local && overlaps(origin.path)) throw_overlap(origin.path);
    if (is_local && target_) {
      // The source may be a folder of links to files that lie in the target.
      const std::vector<std::string> names = own_file_names(source, number);
      origin.folder.requests().for_each(names.size(), [&](size_t i) {
        const std::string path = origin.folder.path_of(names[i]);
        if (std::filesystem::exists(path) && target_holds(path)) throw_overlap(origin.path);
      });
    }
    for (const std::string& path : origin.other_sources) {
      if (!is_s3_url(path) && target_holds(path)) throw_overlap(path);
    }
  }
}

void OverlapGuard::require_apart(const std::string& source) const {
  if (overlaps(source)) throw_overlap(source);
  if (!target_ || !std::filesystem::is_directory(source)) return;
  // The source may be a folder of links to files that lie in the target.
  for (const std::filesystem::directory_entry& item : std::filesystem::recursive_directory_iterator(
           source, std::filesystem::directory_options::skip_permission_denied)) {
    if (item.is_symlink() && target_holds(item.path())) throw_overlap(source);
  }
}

}  // namespace shardkit
