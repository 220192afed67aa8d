#include "lib/io/store.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <map>
#include <mutex>
#include <set>

#include "lib/base/text.hpp"
#include "lib/io/file.hpp"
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

/// Pipes and devices count as absent: reading one could block for ever.
std::optional<FileVersion> version_of(const std::string& path) {
  struct stat status {};
  if (::stat(path.c_str(), &status) != 0) {
    if (errno == ENOENT || errno == ENOTDIR || errno == ENAMETOOLONG) return std::nullopt;
    throw_errno("look at", path);
  }
  if (!S_ISREG(status.st_mode) && !S_ISDIR(status.st_mode)) return std::nullopt;
  return FileVersion{status.st_size, status.st_mtim.tv_sec, status.st_mtim.tv_nsec,
                     S_ISDIR(status.st_mode)};
}

class LocalFile final : public Readable {
 public:
  LocalFile(const Posix& posix, std::string asked_path, const std::string& pinned_path,
            int64_t size, std::shared_ptr<const std::atomic<int64_t>> store_bytes)
      : asked_path_(std::move(asked_path)),
        file_(posix, pinned_path, O_RDONLY),
        size_(size),
        store_bytes_(std::move(store_bytes)) {}

  [[nodiscard]] int64_t size() const override { return size_; }
  [[nodiscard]] std::string_view path() const override { return asked_path_; }

 private:
  void read_within(int64_t offset, std::span<char> into) const override {
    file_.use([&](const File& file) {
      file.read(offset, into);
      if (outgrows_page_cache(*store_bytes_)) forget_read_pages(file, {offset, std::ssize(into)});
    });
  }

  std::string asked_path_;
  LazyFile file_;
  int64_t size_;
  std::shared_ptr<const std::atomic<int64_t>> store_bytes_;
};

class LocalStore final : public Store {
 public:
  explicit LocalStore(const Posix& posix) : posix_(posix) {}

  [[nodiscard]] bool is_remote() const override { return false; }

  [[nodiscard]] std::optional<FileInfo> stat(const std::string& path) const override {
    const std::optional<FileVersion> version = version_of(links_.resolve(path));
    if (!version) return std::nullopt;
    return FileInfo{name_of(path), version->is_folder ? 0 : version->size, version->is_folder};
  }

  [[nodiscard]] std::vector<FileInfo> list(const std::string& folder) const override {
    return listing_of(folder).files;
  }

  [[nodiscard]] std::vector<std::string> broken_links(const std::string& folder) const override {
    return listing_of(folder).broken_links;
  }

  void forget_listings() const override {
    const std::lock_guard lock(mutex_);
    listings_.clear();
  }

  [[nodiscard]] std::optional<std::string> link_target(const std::string& path) const override {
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
    const std::optional<FileVersion> version = version_of(pinned);
    if (!version || version->is_folder) return std::nullopt;
    return shardkit::read_head(*file_at(path, pinned, *version), count);
  }

  [[nodiscard]] std::shared_ptr<const Readable> open(const std::string& asked_path) const override {
    const std::string path = links_.resolve(asked_path);
    const std::optional<FileVersion> version = version_of(path);
    if (!version || version->is_folder) return nullptr;
    std::shared_ptr<const LocalFile> file = file_at(asked_path, path, *version);
    const std::lock_guard lock(mutex_);
    // A file that has changed since it was listed may be of a later save than those beside it.
    first_seen_.emplace(path, *version);
    if (opened_.insert(path).second) {
      *opened_bytes_ += version->size;
      note_as_input(path);
    }
    return file;
  }

  void require_unchanged() const override {
    const std::lock_guard lock(mutex_);
    for (const std::string& path : opened_) require_as_first_seen(path);
  }

  void require_file_unchanged(const std::string& asked_path) const override {
    const std::string path = links_.resolve(asked_path);
    const std::lock_guard lock(mutex_);
    if (opened_.contains(path)) require_as_first_seen(path);
  }

 private:
  void require_as_first_seen(const std::string& path) const {
    const std::optional<FileVersion> now = version_of(path);
    if (!now) throw_vanished(path);
    if (now != first_seen_.at(path)) {
      throw_io<ChangedError>("{} changed while it was read; is a job still saving it?",
                             printable(path));
    }
  }

  struct Listing {
    std::vector<FileInfo> files;
    std::vector<std::string> broken_links;
  };

  Listing listing_of(std::string folder) const {
    while (folder.size() > 1 && folder.ends_with('/')) folder.pop_back();
    const std::lock_guard lock(mutex_);
    if (const auto known = listings_.find(folder); known != listings_.end()) return known->second;
    Listing listing;
    for (const std::string& name : list_names(parent_of(links_.resolve(folder + "/.")))) {
      const std::string path = fmt::format("{}/{}", folder, name);
      const std::string pinned = links_.resolve(path);
      if (const std::optional<FileVersion> version = version_of(pinned)) {
        listing.files.push_back({name, version->is_folder ? 0 : version->size, version->is_folder});
        first_seen_.emplace(pinned, *version);
      } else if (link_target(path)) {
        listing.broken_links.push_back(name);
      }
    }
    return listings_[folder] = std::move(listing);
  }

  /// All who ask for one version of a file share it, so the system opens it only once.
  std::shared_ptr<const LocalFile> file_at(const std::string& asked_path, const std::string& path,
                                           const FileVersion& version) const {
    const std::lock_guard lock(mutex_);
    auto& [known_version, file] = files_[asked_path];
    if (!file || known_version != version) {
      known_version = version;
      file = std::make_shared<LocalFile>(posix_, asked_path, path, version.size, opened_bytes_);
    }
    return file;
  }

  /// Resolving a path is slow, so the first file of a folder stands for the ordinary ones after it.
  void note_as_input(const std::string& path) const {
    const bool is_first = noted_folders_.insert(parent_of(path)).second;
    const bool has_hidden_name = path.find(kHiddenMark) != std::string::npos;
    std::error_code error;
    if (is_first || has_hidden_name || std::filesystem::is_symlink(path, error)) note_input(path);
  }

  const Posix& posix_;
  mutable PinnedLinks links_;
  mutable std::mutex mutex_;
  mutable std::map<std::string, FileVersion> first_seen_;
  mutable std::set<std::string> opened_;
  mutable std::map<std::string, std::pair<FileVersion, std::shared_ptr<const LocalFile>>> files_;
  mutable std::set<std::string> noted_folders_;
  mutable std::map<std::string, Listing> listings_;
  /// The total size of the opened files. They share it, since they may outlive the store.
  std::shared_ptr<std::atomic<int64_t>> opened_bytes_ = std::make_shared<std::atomic<int64_t>>();
};

}  // namespace

std::shared_ptr<const Store> make_local_store(const Posix& posix) {
  return std::make_shared<LocalStore>(posix);
}

}  // namespace shardkit
