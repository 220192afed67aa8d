#include "lib/io/s3/s3_store.hpp"

#include <algorithm>
#include <map>
#include <pugixml.hpp>

#include "lib/io/s3/client.hpp"
#include "lib/support/limits.hpp"
#include "lib/support/runtime.hpp"
#include "lib/text/format.hpp"

namespace shardkit {
namespace {

struct S3Path {
  std::string bucket;
  std::string key;  ///< With no slash at its end.

  explicit S3Path(std::string_view path) {
    path.remove_prefix(std::min(path.size(), std::string_view("s3://").size()));
    while (path.ends_with('/')) path.remove_suffix(1);
    bucket = path.substr(0, path.find('/'));
    key = path.substr(std::min(path.size(), bucket.size() + 1));
    if (bucket.empty()) throw_cannot_run("an S3 path needs a bucket: s3://BUCKET/PREFIX");
  }

  [[nodiscard]] std::string spelled() const {
    return fmt::format("s3://{}{}{}", bucket, key.empty() ? "" : "/", key);
  }
};

struct ObjectVersion {
  int64_t size = 0;
  std::string etag;
};

class S3Object final : public Readable {
 public:
  S3Object(std::shared_ptr<const S3Client> client, const S3Path& path, ObjectVersion version)
      : client_(std::move(client)),
        request_{.url = s3_url(client_->settings(), path.bucket, path.key),
                 .shown_as = path.spelled(),
                 .etag = std::move(version.etag)},
        size_(version.size) {}

  [[nodiscard]] int64_t size() const override { return size_; }
  [[nodiscard]] std::string_view path() const override { return request_.shown_as; }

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
      client_->send(request);
    });
  }

  std::shared_ptr<const S3Client> client_;
  S3Request request_;
  int64_t size_;
};

class S3Store final : public Store {
 public:
  S3Store(S3Settings settings, const std::atomic<bool>* cancel)
      : client_(std::make_shared<S3Client>(std::move(settings), cancel)) {}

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
    std::string token;
    do {
      token = list_page(where, token, files);
    } while (!token.empty());
    std::sort(files.begin(), files.end(), [](const FileInfo& a, const FileInfo& b) {
      return std::tie(a.name, a.is_folder) < std::tie(b.name, b.is_folder);
    });
    listings_[where.spelled()] = files;
    return files;
  }

  [[nodiscard]] std::shared_ptr<const Readable> open(const std::string& path) const override {
    const S3Path where(path);
    std::optional<ObjectVersion> version = find_object(where);
    return version ? std::make_shared<S3Object>(client_, where, std::move(*version)) : nullptr;
  }

  /// There is nothing to check: each read names the ETag that was listed, and fails if it changed.
  void require_unchanged() const override {}

 private:
  /// Returns the token for the next page, if there is one.
  std::string list_page(const S3Path& where, const std::string& token,
                        std::vector<FileInfo>& files) const {
    const std::string prefix = where.key.empty() ? "" : where.key + "/";
    // The parameters must be sorted by name, since curl signs the query as it is given.
    const std::string query = fmt::format(
        "?{}delimiter=%2F&list-type=2&prefix={}",
        token.empty() ? ""
                      : "continuation-token=" + uri_encode(token, /*keep_slashes=*/false) + "&",
        uri_encode(prefix, /*keep_slashes=*/false));
    const S3Reply reply =
        client_->send({.url = s3_url(client_->settings(), where.bucket, "") + query,
                       .shown_as = where.spelled()});
    pugi::xml_document document;
    const bool parsed = document.load_buffer(reply.body.data(), reply.body.size());
    const pugi::xml_node result = document.child("ListBucketResult");
    if (!parsed || result.empty()) {
      throw_cannot_run("cannot list {}: the server's answer is no S3 listing",
                       printable(where.spelled()));
    }
    const auto name_in_folder = [&](std::string_view key) {
      return std::string(key.substr(std::min(prefix.size(), key.size())));
    };
    for (const pugi::xml_node object : result.children("Contents")) {
      const std::string name = name_in_folder(object.child_value("Key"));
      if (name.empty()) continue;
      files.push_back({name, std::max<int64_t>(0, object.child("Size").text().as_llong())});
      objects_.emplace(where.spelled() + "/" + name,
                       ObjectVersion{files.back().size, object.child_value("ETag")});
    }
    for (const pugi::xml_node folder : result.children("CommonPrefixes")) {
      const std::string name = name_in_folder(folder.child_value("Prefix"));
      if (name.size() > 1) {
        files.push_back({.name = name.substr(0, name.size() - 1), .is_folder = true});
      }
    }
    if (!result.child("IsTruncated").text().as_bool()) return "";
    std::string next = result.child_value("NextContinuationToken");
    if (next.empty() || next == token) {
      throw_cannot_run("cannot list {}: the server's listing does not go on",
                       printable(where.spelled()));
    }
    return next;
  }

  std::optional<ObjectVersion> find_object(const S3Path& where) const {
    const std::string path = where.spelled();
    const std::lock_guard lock(mutex_);
    if (const auto known = objects_.find(path); known != objects_.end()) return known->second;
    if (where.key.empty() || listings_.contains(parent_of(path))) return std::nullopt;
    const S3Reply reply =
        client_->send({.url = s3_url(client_->settings(), where.bucket, where.key),
                       .shown_as = path,
                       .head_only = true});
    if (reply.status == http::kNotFound) return std::nullopt;
    const ObjectVersion version{.size = reply.length, .etag = reply.etag};
    objects_[path] = version;
    return version;
  }

  std::shared_ptr<const S3Client> client_;
  mutable std::mutex mutex_;
  mutable std::map<std::string, std::vector<FileInfo>> listings_;
  mutable std::map<std::string, ObjectVersion> objects_;
};

}  // namespace

std::shared_ptr<const Store> make_s3_store(S3Settings settings, const std::atomic<bool>* cancel) {
  return std::make_shared<S3Store>(std::move(settings), cancel);
}

}  // namespace shardkit
