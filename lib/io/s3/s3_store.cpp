#include "lib/io/s3/s3.hpp"

#include <algorithm>
#include <map>
#include <memory>
#include <mutex>

#include "lib/base/limits.hpp"
#include "lib/base/runtime.hpp"
#include "lib/base/text.hpp"
#include "lib/io/index_cache.hpp"
#include "lib/io/s3/client.hpp"

namespace shardkit {
namespace {

/// What the objects of a store share.
struct Connection {
  std::shared_ptr<S3Client> client;
  RequestPolicy policy;
  std::shared_ptr<IndexCache> cache = std::make_shared<IndexCache>();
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
  [[nodiscard]] RequestPolicy requests() const override { return connection_->policy; }
  [[nodiscard]] std::shared_ptr<const Readable> index_view() const override {
    return connection_->cache->view_of(shared_from_this());
  }
  [[nodiscard]] bool is_unfetched() const override {
    return !connection_->cache->has_end_of(*this);
  }

 private:
  /// Reads in parts, several at once. One connection would be slow for a large index, and a reply
  /// that is cut short then repeats only its own part.
  void read_within(int64_t offset, std::span<char> into) const override {
    constexpr int64_t kPartBytes = 16 * kMiB;
    connection_->policy.for_each(ceil_div(std::ssize(into), kPartBytes), [&](size_t part) {
      S3Request request = request_;
      const int64_t done = static_cast<int64_t>(part) * kPartBytes;
      request.offset = offset + done;
      request.into = into.subspan(done, std::min(kPartBytes, std::ssize(into) - done));
      connection_->client->send(request);
    });
  }

  std::shared_ptr<Connection> connection_;
  S3Request request_;
  std::string url_;
  int64_t size_;
};

class S3Store final : public Store {
 public:
  S3Store(std::shared_ptr<S3Client> client, RequestPolicy policy)
      : connection_(std::make_shared<Connection>(Connection{std::move(client), policy})) {}

  [[nodiscard]] bool is_remote() const override { return true; }
  [[nodiscard]] RequestPolicy requests_at(const std::string& /*path*/) const override {
    return connection_->policy;
  }
  [[nodiscard]] std::shared_ptr<const Store> fresh() const override {
    return std::make_shared<S3Store>(connection_->client, connection_->policy);
  }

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
    std::unique_lock lock(mutex_);
    if (const auto known = listings_.find(where.spelled()); known != listings_.end()) {
      return known->second;
    }
    lock.unlock();
    const S3Listing listing = list_folder(*connection_->client, where);
    lock.lock();
    std::vector<FileInfo> files;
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
    return listings_.try_emplace(where.spelled(), std::move(files)).first->second;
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
    std::unique_lock lock(mutex_);
    if (const auto known = objects_.find(path); known != objects_.end()) return known->second;
    if (listings_.contains(parent_of(path))) return std::nullopt;
    lock.unlock();
    const std::optional<ObjectVersion> version = look_at_object(*connection_->client, where);
    if (!version) return std::nullopt;
    lock.lock();
    return objects_.try_emplace(path, *version).first->second;
  }

  std::shared_ptr<Connection> connection_;
  mutable std::mutex mutex_;
  mutable std::map<std::string, std::vector<FileInfo>> listings_;
  mutable std::map<std::string, ObjectVersion> objects_;
};

}  // namespace

std::shared_ptr<const Store> make_s3_store(S3Settings settings, const Resources& resources) {
  return std::make_shared<S3Store>(
      std::make_shared<S3Client>(std::move(settings), resources.cancel),
      request_policy(Latency::network, resources.threads));
}

}  // namespace shardkit
