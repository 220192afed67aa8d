#include "lib/io/s3/s3.hpp"

#include <algorithm>
#include <deque>
#include <map>
#include <memory>
#include <mutex>

#include "lib/base/limits.hpp"
#include "lib/base/runtime.hpp"
#include "lib/base/text.hpp"
#include "lib/io/readable.hpp"
#include "lib/io/s3/client.hpp"

namespace shardkit {
namespace {

/// Keeps the small reads by which remote files are opened. Each fetches some of its surroundings
/// too, so that a file takes a few requests however often it is opened. Any thread may read.
class IndexCache {
 public:
  /// `file` has a path, and the same bytes as any other that had this path.
  void read(const Readable& file, int64_t offset, std::span<char> into);

  [[nodiscard]] bool has_end_of(const Readable& file) const;

 private:
  /// A path and an offset.
  using Place = std::pair<std::string, int64_t>;

  /// Returns the bytes of `range`, or null unless one block has all of them.
  [[nodiscard]] std::shared_ptr<const char> find(const Readable& file, ByteRange range) const;
  void keep(Place place, std::shared_ptr<const std::string> block);

  mutable std::mutex mutex_;
  std::multimap<Place, std::shared_ptr<const std::string>> blocks_;
  std::deque<decltype(blocks_)::iterator> oldest_first_;
  int64_t held_bytes_ = 0;
};

constexpr int64_t kCacheBytes = 64 * kMiB;
constexpr int64_t kSurroundingBytes = 32 * kKiB;

std::shared_ptr<const char> IndexCache::find(const Readable& file, ByteRange range) const {
  const std::string path(file.path());
  const std::lock_guard lock(mutex_);
  for (auto block = blocks_.lower_bound({path, 0});
       block != blocks_.end() && block->first <= Place(path, range.offset); ++block) {
    const int64_t offset = range.offset - block->first.second;
    if (offset + range.length <= std::ssize(*block->second)) {
      return {block->second, block->second->data() + offset};
    }
  }
  return nullptr;
}

void IndexCache::keep(Place place, std::shared_ptr<const std::string> block) {
  const std::lock_guard lock(mutex_);
  held_bytes_ += std::ssize(*block);
  oldest_first_.push_back(blocks_.emplace(std::move(place), std::move(block)));
  while (held_bytes_ > kCacheBytes) {
    held_bytes_ -= std::ssize(*oldest_first_.front()->second);
    blocks_.erase(oldest_first_.front());
    oldest_first_.pop_front();
  }
}

void IndexCache::read(const Readable& file, int64_t offset, std::span<char> into) {
  if (std::ssize(into) > kCacheBytes / 4) return file.read(offset, into);
  if (const std::shared_ptr<const char> kept = find(file, {offset, std::ssize(into)})) {
    std::copy_n(kept.get(), into.size(), into.data());
    return;
  }
  const int64_t begin = std::max<int64_t>(0, offset - kSurroundingBytes);
  const int64_t end = std::min(file.size(), offset + std::ssize(into) + kSurroundingBytes);
  auto block = std::make_shared<const std::string>(file.read({begin, end - begin}));
  block->copy(into.data(), into.size(), offset - begin);
  keep({std::string(file.path()), begin}, std::move(block));
}

bool IndexCache::has_end_of(const Readable& file) const {
  return file.size() == 0 || find(file, {file.size() - 1, 1}) != nullptr;
}

/// What the objects of a store share.
struct Connection {
  Connection(S3Settings settings, const std::atomic<bool>* cancel)
      : client(std::move(settings), cancel) {}

  S3Client client;
  IndexCache cache;
};

class CachedObject final : public Readable {
 public:
  /// `object` keeps the cache alive.
  CachedObject(std::shared_ptr<const Readable> object, IndexCache& cache)
      : object_(std::move(object)), cache_(cache) {}

  [[nodiscard]] int64_t size() const override { return object_->size(); }

 private:
  void read_within(int64_t offset, std::span<char> into) const override {
    cache_.read(*object_, offset, into);
  }

  std::shared_ptr<const Readable> object_;
  IndexCache& cache_;
};

class S3Object final : public Readable, public std::enable_shared_from_this<S3Object> {
 public:
  S3Object(std::shared_ptr<Connection> connection, const S3Path& path, const ObjectVersion& version)
      : connection_(std::move(connection)),
        request_{.path = path},
        url_(path.spelled()),
        size_(version.size) {
    if (!version.etag.empty()) request_.headers["if-match"] = printable(version.etag);
  }

  [[nodiscard]] int64_t size() const override { return size_; }
  [[nodiscard]] std::string_view path() const override { return url_; }
  [[nodiscard]] std::shared_ptr<const Readable> index_view() const override {
    return std::make_shared<CachedObject>(shared_from_this(), connection_->cache);
  }
  [[nodiscard]] bool is_unfetched() const override { return !connection_->cache.has_end_of(*this); }

 private:
  /// Reads in parts, several at once. One connection would be slow for a large index, and a reply
  /// that is cut short then repeats only its own part.
  void read_within(int64_t offset, std::span<char> into) const override {
    constexpr int64_t kPartBytes = 16 * kMiB;
    constexpr int kConnections = 8;
    parallel_for(ceil_div(std::ssize(into), kPartBytes), kConnections, [&](int, size_t part) {
      S3Request request = request_;
      const int64_t done = static_cast<int64_t>(part) * kPartBytes;
      request.offset = offset + done;
      request.into = into.subspan(done, std::min(kPartBytes, std::ssize(into) - done));
      connection_->client.send(request);
    });
  }

  std::shared_ptr<Connection> connection_;
  S3Request request_;
  std::string url_;
  int64_t size_;
};

class S3Store final : public Store {
 public:
  S3Store(S3Settings settings, const std::atomic<bool>* cancel)
      : connection_(std::make_shared<Connection>(std::move(settings), cancel)) {}

  [[nodiscard]] bool is_remote() const override { return true; }

  [[nodiscard]] std::optional<FileInfo> stat(const std::string& path) const override {
    const S3Path where(path);
    const std::string name = name_of(where.spelled());
    // A name with a dot is probably a file, and any other a folder. Asking for the likelier one
    // first saves a request, and lets a file be read without the permission to list.
    const bool file_first =
        !where.key.empty() && !path.ends_with('/') && name.find('.') != std::string::npos;
    const auto as_file = [&]() -> std::optional<FileInfo> {
      const std::optional<ObjectVersion> version = find_object(where);
      if (!version) return std::nullopt;
      return FileInfo{.name = name, .size = version->size};
    };
    if (file_first) {
      if (std::optional<FileInfo> file = as_file()) return file;
    }
    if (!list(path).empty() || where.key.empty()) return FileInfo{.name = name, .is_folder = true};
    return file_first ? std::nullopt : as_file();
  }

  [[nodiscard]] std::vector<FileInfo> list(const std::string& folder) const override {
    const S3Path where(folder);
    const std::lock_guard lock(mutex_);
    if (const auto known = listings_.find(where.spelled()); known != listings_.end()) {
      return known->second;
    }
    std::vector<FileInfo> files;
    const S3Listing listing = list_folder(connection_->client, where);
    for (const auto& [name, version] : listing.objects) {
      files.push_back({name, version.size});
      objects_.emplace(where.spelled() + "/" + name, version);
    }
    for (const std::string& name : listing.folders) {
      files.push_back({.name = name, .is_folder = true});
    }
    std::sort(files.begin(), files.end(), [](const FileInfo& a, const FileInfo& b) {
      return std::tie(a.name, a.is_folder) < std::tie(b.name, b.is_folder);
    });
    listings_[where.spelled()] = files;
    return files;
  }

  void forget_listings() const override {
    const std::lock_guard lock(mutex_);
    listings_.clear();
  }

  [[nodiscard]] std::shared_ptr<const Readable> open(const std::string& path) const override {
    const S3Path where(path);
    const std::optional<ObjectVersion> version = find_object(where);
    return version ? std::make_shared<S3Object>(connection_, where, *version) : nullptr;
  }

  [[nodiscard]] std::optional<std::string> read_head(const std::string& path,
                                                     int64_t count) const override {
    const std::shared_ptr<const Readable> object = open(path);
    return object ? std::optional(shardkit::read_head(*object->index_view(), count)) : std::nullopt;
  }

  /// There is nothing to check: each read names the ETag that was listed, and fails if it changed.
  void require_unchanged() const override {}

 private:
  std::optional<ObjectVersion> find_object(const S3Path& where) const {
    const std::string path = where.spelled();
    const std::lock_guard lock(mutex_);
    if (const auto known = objects_.find(path); known != objects_.end()) return known->second;
    if (listings_.contains(parent_of(path))) return std::nullopt;
    std::optional<ObjectVersion> version = look_at_object(connection_->client, where);
    if (version) objects_[path] = *version;
    return version;
  }

  std::shared_ptr<Connection> connection_;
  mutable std::mutex mutex_;
  mutable std::map<std::string, std::vector<FileInfo>> listings_;
  mutable std::map<std::string, ObjectVersion> objects_;
};

}  // namespace

std::shared_ptr<const Store> make_s3_store(S3Settings settings, const std::atomic<bool>* cancel) {
  return std::make_shared<S3Store>(std::move(settings), cancel);
}

}  // namespace shardkit
