/// Where checkpoints are read from.
#pragma once

#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "lib/base/runtime.hpp"
#include "lib/io/readable.hpp"

namespace shardkit {

struct FileInfo {
  std::string name;
  int64_t size = 0;
  bool is_folder = false;
};

/// Files under slash-separated paths. Every method may be called from any thread, and throws
/// IoError when it cannot get an answer.
class Store {
 public:
  virtual ~Store() = default;

  /// Whether its paths are URLs, which no file system of this host knows.
  [[nodiscard]] virtual bool is_remote() const { return false; }

  /// How to make requests for what lies at `path`.
  [[nodiscard]] virtual RequestPolicy requests_at(const std::string& /*path*/) const {
    return request_policy(Latency::memory);
  }

  /// A store of the same files that has seen none of them yet. It shares this one's connections
  /// and credentials.
  [[nodiscard]] virtual std::shared_ptr<const Store> fresh() const {
    throw std::logic_error("the store holds no run");
  }

  /// Nothing if there is neither a file nor a folder at `path`. Links are followed.
  [[nodiscard]] virtual std::optional<FileInfo> stat(const std::string& path) const = 0;

  /// The files and folders directly in `folder`, by name. A store lists each folder only once, so
  /// that all of a job sees the same files.
  [[nodiscard]] virtual std::vector<FileInfo> list(const std::string& folder) const = 0;
  /// Makes list() look again, for a job that must know whether its source has changed.
  virtual void forget_listings() const {}

  /// The names in `folder` that list() leaves out because they are links to nothing.
  [[nodiscard]] virtual std::vector<std::string> broken_links(const std::string& /*folder*/) const {
    return {};
  }

  /// What `path` holds, if it is a symbolic link.
  [[nodiscard]] virtual std::optional<std::string> link_target(const std::string& /*path*/) const {
    return std::nullopt;
  }

  /// Whether links make the two paths lead to one file or folder.
  [[nodiscard]] virtual bool are_the_same(const std::string& a, const std::string& b) const {
    return a == b;
  }

  /// Up to `count` bytes from the start of a file; nothing if there is none. The file does not
  /// count as opened, so it may change afterwards.
  [[nodiscard]] virtual std::optional<std::string> read_head(const std::string& path,
                                                             int64_t count) const;

  /// The file as stat() or list() first saw it; null if there is none. Opening reads none of its
  /// bytes.
  [[nodiscard]] virtual std::shared_ptr<const Readable> open(const std::string& path) const = 0;

  /// Throws if a file that was opened has changed since.
  virtual void require_unchanged() const = 0;

  /// The same for one file. A step may have thousands, each of which is a part.
  virtual void require_file_unchanged(const std::string& /*path*/) const { require_unchanged(); }
};

/// A listed folder of a store. Copies share the listing.
class Folder {
 public:
  Folder() = default;
  Folder(std::shared_ptr<const Store> store, std::string path);
  /// A view of a folder that shows only one of its files, and so needs no listing.
  Folder(std::shared_ptr<const Store> store, std::string path, const FileInfo& only);

  /// A folder that is in no file system, and has one file with this content.
  [[nodiscard]] static Folder of_one_file(std::string path, const std::string& name,
                                          std::shared_ptr<const Readable> content);

  [[nodiscard]] const Store& store() const { return *store_; }
  [[nodiscard]] const std::shared_ptr<const Store>& shared_store() const { return store_; }
  [[nodiscard]] const std::string& path() const { return path_; }
  [[nodiscard]] const std::vector<FileInfo>& listing() const { return *listing_; }

  [[nodiscard]] RequestPolicy requests() const { return store_->requests_at(path_); }

  [[nodiscard]] std::string path_of(std::string_view name) const;
  [[nodiscard]] bool has_file(std::string_view name) const;
  [[nodiscard]] Folder subfolder(std::string_view name) const { return {store_, path_of(name)}; }
  /// As subfolder() for each name, with the listings made side by side.
  [[nodiscard]] std::vector<Folder> subfolders(std::span<const std::string> names) const;

  /// Null if there is no such file. `name` may hold slashes, and has passed is_safe_path().
  [[nodiscard]] std::shared_ptr<const Readable> open(std::string_view name) const;
  /// As open(), for a file that was there earlier. Throws Error if it has vanished since.
  [[nodiscard]] std::shared_ptr<const Readable> open_existing(std::string_view name) const;

 private:
  std::shared_ptr<const Store> store_;
  std::string path_;
  std::shared_ptr<const std::vector<FileInfo>> listing_ = std::make_shared<std::vector<FileInfo>>();
};

/// Runs `work`, which parses files of `store` for a second time and relies on finding what was
/// found at first. If it fails and a file has changed or vanished, the Error names that file
/// instead.
template <class Work>
auto blame_changed_files(const Store& store, const Work& work) {
  try {
    return work();
  } catch (const std::exception&) {
    store.require_unchanged();
    throw;
  }
}

/// Throws the Error for a file that was there earlier.
[[noreturn]] void throw_vanished(const std::string& path);

[[nodiscard]] bool is_s3_url(std::string_view path);

/// The local file system. `posix` must outlive the store and its files. `most_threads` is
/// Resources::threads.
[[nodiscard]] std::shared_ptr<const Store> make_local_store(const Posix& posix,
                                                            int most_threads = 0);

/// The store that serves `path`: S3 for an s3:// URL, else the local file system.
[[nodiscard]] std::shared_ptr<const Store> store_for(const std::string& path,
                                                     const Runtime& runtime);

/// Whether a path from an index stays inside the checkpoint.
[[nodiscard]] bool is_safe_path(std::string_view relative);

/// The parts of `path` before and after its last slash. Trailing slashes are ignored.
[[nodiscard]] std::string parent_of(std::string_view path);
[[nodiscard]] std::string name_of(std::string_view path);

}  // namespace shardkit
