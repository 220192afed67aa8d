#include "lib/io/store.hpp"

#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <map>
#include <mutex>
#include <set>

#include "lib/base/text.hpp"
#include "lib/io/local_file.hpp"
#include "lib/io/paths.hpp"
#include "lib/io/staging_paths.hpp"

namespace shardkit {
namespace {

/// What tells one version of a file from another.
struct FileVersion {
  int64_t size = 0;
  int64_t modified_seconds = 0;
  int64_t modified_nanoseconds = 0;
  bool is_folder = false;

  friend bool operator==(const FileVersion&, const FileVersion&) = default;
};

/// What one look at a name shows.
struct Sighting {
  /// The version of what the name leads to. Pipes and devices count as absent, since reading one
  /// could block for ever.
  std::optional<FileVersion> version;
  bool is_link = false;
  dev_t device = 0;

  [[nodiscard]] bool is_file() const { return version && !version->is_folder; }
};

Sighting look_at(const std::string& path) {
  struct stat status {};
  int result = ::lstat(path.c_str(), &status);
  Sighting seen{.is_link = result == 0 && S_ISLNK(status.st_mode)};
  if (seen.is_link) result = ::stat(path.c_str(), &status);
  if (result != 0) {
    if (errno == ENOENT || errno == ENOTDIR || errno == ENAMETOOLONG) return seen;
    throw_errno("look at", path);
  }
  seen.device = status.st_dev;
  if (S_ISREG(status.st_mode) || S_ISDIR(status.st_mode)) {
    seen.version = {status.st_size, status.st_mtim.tv_sec, status.st_mtim.tv_nsec,
                    S_ISDIR(status.st_mode)};
  }
  return seen;
}

FileInfo info_of(std::string name, const FileVersion& version) {
  return {std::move(name), version.is_folder ? 0 : version.size, version.is_folder};
}

std::string as_folder_key(std::string folder) {
  while (folder.size() > 1 && folder.ends_with('/')) folder.pop_back();
  return folder;
}

/// No request is made under the lock, since other threads would wait for it.
class LocalStore final : public Store {
 public:
  LocalStore(const Posix& posix, int most_threads)
      : context_(std::make_shared<LocalFileContext>(posix, most_threads)) {}

  [[nodiscard]] RequestPolicy requests_at(const std::string& path) const override {
    const std::string key = as_folder_key(path);
    const Latency latency = remembered(latencies_, key, [&] {
      return file_system_of(context_->posix, links_.resolve(key)).latency;
    });
    return request_policy(latency, context_->most_threads);
  }

  [[nodiscard]] std::shared_ptr<const Store> fresh() const override {
    return std::make_shared<LocalStore>(context_->posix, context_->most_threads);
  }

  [[nodiscard]] std::optional<FileInfo> stat(const std::string& path) const override {
    const std::optional<FileVersion> version = look_at(links_.resolve(path)).version;
    return version ? std::optional(info_of(name_of(path), *version)) : std::nullopt;
  }

  [[nodiscard]] std::vector<FileInfo> list(const std::string& folder) const override {
    return listing_of(folder)->files;
  }

  [[nodiscard]] std::vector<std::string> broken_links(const std::string& folder) const override {
    return listing_of(folder)->broken_links;
  }

  void forget_listings() const override {
    const std::lock_guard lock(mutex_);
    listings_.clear();
  }

  [[nodiscard]] std::optional<std::string> link_target(const std::string& path) const override {
    if (is_listed_as_no_link(path)) return std::nullopt;
    std::error_code error;
    const std::filesystem::path target = std::filesystem::read_symlink(links_.resolve(path), error);
    return error ? std::nullopt : std::optional(target.string());
  }

  [[nodiscard]] bool are_the_same(const std::string& a, const std::string& b) const override {
    std::error_code error;
    return std::filesystem::equivalent(links_.resolve(a), links_.resolve(b), error);
  }

  [[nodiscard]] std::optional<std::string> read_head(const std::string& path,
                                                     int64_t count) const override {
    const std::string pinned = links_.resolve(path);
    const Sighting seen = first_sighting(pinned);
    if (!seen.is_file()) return std::nullopt;
    return file_at(path, pinned, seen)->head(count);
  }

  [[nodiscard]] std::shared_ptr<const Readable> open(const std::string& asked_path) const override {
    const std::string path = links_.resolve(asked_path);
    const Sighting seen = first_sighting(path);
    if (!seen.is_file()) return nullptr;
    note_as_opened(path, seen);
    return file_at(asked_path, path, seen);
  }

  void require_unchanged() const override {
    std::unique_lock lock(mutex_);
    const std::vector<std::string> paths(opened_.begin(), opened_.end());
    Latency longest = Latency::memory;
    for (const auto& [device, traits] : file_systems_) longest = std::max(longest, traits.latency);
    lock.unlock();
    request_policy(longest, context_->most_threads).for_each(paths.size(), [&](size_t index) {
      require_as_first_seen(paths[index]);
    });
  }

  void require_file_unchanged(const std::string& asked_path) const override {
    const std::string path = links_.resolve(asked_path);
    std::unique_lock lock(mutex_);
    if (!opened_.contains(path)) return;
    lock.unlock();
    require_as_first_seen(path);
  }

 private:
  struct Listing {
    std::vector<FileInfo> files;
    std::vector<std::string> links;  ///< The broken ones too.
    std::vector<std::string> broken_links;
  };

  /// The value that `known` has for `key`, which `find` gives if it has none yet.
  template <class Key, class Value, class Find>
  Value remembered(std::map<Key, Value>& known, const Key& key, const Find& find) const {
    std::unique_lock lock(mutex_);
    if (const auto found = known.find(key); found != known.end()) return found->second;
    lock.unlock();
    Value value = find();
    lock.lock();
    return known.try_emplace(key, std::move(value)).first->second;
  }

  /// A file that has changed since it was listed may be of a later save than those beside it, so
  /// the first look counts. That also asks each file's size only once.
  Sighting first_sighting(const std::string& path) const {
    std::unique_lock lock(mutex_);
    if (const auto known = first_seen_.find(path); known != first_seen_.end()) return known->second;
    lock.unlock();
    const Sighting seen = look_at(path);
    lock.lock();
    return seen.version ? first_seen_.try_emplace(path, seen).first->second : seen;
  }

  void require_as_first_seen(const std::string& path) const {
    const std::optional<FileVersion> now = look_at(path).version;
    if (!now) throw_vanished(path);
    if (now != first_sighting(path).version) {
      throw_io<ChangedError>("{} changed while it was read; is a job still saving it?",
                             printable(path));
    }
  }

  std::shared_ptr<const Listing> listing_of(const std::string& path) const {
    const std::string folder = as_folder_key(path);
    return remembered(listings_, folder, [&] { return make_listing(folder); });
  }

  std::shared_ptr<const Listing> make_listing(const std::string& folder) const {
    const std::vector<std::string> names = list_names(parent_of(links_.resolve(folder + "/.")));
    const auto pinned = [&](size_t i) { return links_.resolve(folder + "/" + names[i]); };
    std::vector<Sighting> seen(names.size());
    requests_at(folder).for_each(names.size(), [&](size_t i) { seen[i] = look_at(pinned(i)); });
    auto listing = std::make_shared<Listing>();
    for (size_t i = 0; i < names.size(); ++i) {
      if (seen[i].is_link) listing->links.push_back(names[i]);
      if (const std::optional<FileVersion>& version = seen[i].version) {
        listing->files.push_back(info_of(names[i], *version));
        const std::string path = pinned(i);
        const std::lock_guard lock(mutex_);
        first_seen_.try_emplace(path, seen[i]);
      } else if (seen[i].is_link) {
        listing->broken_links.push_back(names[i]);
      }
    }
    return listing;
  }

  bool is_listed_as_no_link(const std::string& path) const {
    const std::lock_guard lock(mutex_);
    const auto listing = listings_.find(as_folder_key(parent_of(path)));
    return listing != listings_.end() &&
           !std::ranges::binary_search(listing->second->links, name_of(path));
  }

  /// All who ask for a file share it, so the system opens it only once.
  std::shared_ptr<const LocalFile> file_at(const std::string& asked_path, const std::string& path,
                                           const Sighting& seen) const {
    return remembered(files_, asked_path, [&] {
      const FileSystem file_system = remembered(
          file_systems_, seen.device, [&] { return file_system_of(context_->posix, path); });
      return std::make_shared<const LocalFile>(context_, asked_path, path,
                                               seen.version.value().size, file_system);
    });
  }

  void note_as_opened(const std::string& path, const Sighting& seen) const {
    std::unique_lock lock(mutex_);
    if (!opened_.insert(path).second) return;
    context_->opened_bytes += seen.version.value().size;
    // Resolving a path is slow, so the first file of a folder stands for its ordinary others.
    const bool is_first = noted_folders_.insert(parent_of(path)).second;
    lock.unlock();
    if (is_first || seen.is_link || path.find(kHiddenMark) != std::string::npos) note_input(path);
  }

  std::shared_ptr<LocalFileContext> context_;
  mutable PinnedLinks links_;
  mutable std::mutex mutex_;
  mutable std::map<std::string, Sighting> first_seen_;  ///< By pinned path.
  mutable std::set<std::string> opened_;
  mutable std::map<std::string, std::shared_ptr<const LocalFile>> files_;
  mutable std::set<std::string> noted_folders_;
  mutable std::map<std::string, std::shared_ptr<const Listing>> listings_;
  mutable std::map<std::string, Latency> latencies_;
  mutable std::map<dev_t, FileSystem> file_systems_;
};

}  // namespace

std::shared_ptr<const Store> make_local_store(const Posix& posix, int most_threads) {
  return std::make_shared<LocalStore>(posix, most_threads);
}

}  // namespace shardkit
