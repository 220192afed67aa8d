#include "lib/io/store.hpp"

#include <algorithm>

#include "lib/base/text.hpp"
#include "lib/io/s3/s3.hpp"
#include "lib/io/sink.hpp"

namespace shardkit {
namespace {

std::string_view without_trailing_slashes(std::string_view path) {
  while (path.size() > 1 && path.ends_with('/')) path.remove_suffix(1);
  return path;
}

class OneFileStore final : public Store {
 public:
  OneFileStore(FileInfo file, std::shared_ptr<const Readable> content)
      : file_(std::move(file)), content_(std::move(content)) {}

  [[nodiscard]] std::optional<FileInfo> stat(const std::string& path) const override {
    return name_of(path) == file_.name ? std::optional(file_) : std::nullopt;
  }
  [[nodiscard]] std::vector<FileInfo> list(const std::string& /*folder*/) const override {
    return {file_};
  }
  [[nodiscard]] std::shared_ptr<const Readable> open(const std::string& path) const override {
    return stat(path) ? content_ : nullptr;
  }
  void require_unchanged() const override {}

 private:
  FileInfo file_;
  std::shared_ptr<const Readable> content_;
};

}  // namespace

std::optional<std::string> Store::read_head(const std::string& path, int64_t count) const {
  const std::shared_ptr<const Readable> content = open(path);
  return content ? std::optional(shardkit::read_head(*content, count)) : std::nullopt;
}

Folder::Folder(std::shared_ptr<const Store> store, std::string path)
    : store_(std::move(store)),
      path_(std::move(path)),
      listing_(std::make_shared<std::vector<FileInfo>>(store_->list(path_))) {
  path_.resize(without_trailing_slashes(path_).size());
}

Folder::Folder(std::shared_ptr<const Store> store, std::string path, const FileInfo& only)
    : store_(std::move(store)),
      path_(std::move(path)),
      listing_(std::make_shared<std::vector<FileInfo>>(1, only)) {}

Folder Folder::of_one_file(std::string path, const std::string& name,
                           std::shared_ptr<const Readable> content) {
  FileInfo file{name, content->size()};
  return {std::make_shared<OneFileStore>(std::move(file), std::move(content)), std::move(path)};
}

std::string Folder::path_of(std::string_view name) const {
  return fmt::format("{}{}{}", path_, path_.ends_with('/') ? "" : "/", name);
}

std::vector<Folder> Folder::subfolders(std::span<const std::string> names) const {
  std::vector<Folder> folders(names.size());
  if (names.empty()) return folders;
  requests().for_each(names.size(), [&](size_t i) { folders[i] = subfolder(names[i]); });
  return folders;
}

bool Folder::has_file(std::string_view name) const {
  const auto found = std::partition_point(listing_->begin(), listing_->end(),
                                          [&](const FileInfo& file) { return file.name < name; });
  return found != listing_->end() && found->name == name && !found->is_folder;
}

std::shared_ptr<const Readable> Folder::open(std::string_view name) const {
  // The listing can rule out a name in this folder, but not one in a subfolder.
  const bool in_subfolder = name.find('/') != std::string_view::npos;
  if (!in_subfolder && !has_file(name)) return nullptr;
  return store_->open(path_of(name));
}

std::shared_ptr<const Readable> Folder::open_existing(std::string_view name) const {
  std::shared_ptr<const Readable> content = open(name);
  if (!content) throw_vanished(path_of(name));
  return content;
}

void throw_vanished(const std::string& path) {
  throw_io<ChangedError>("{} has vanished", printable(path));
}

bool is_s3_url(std::string_view path) { return path.starts_with("s3://"); }

#ifdef SHARDKIT_WITH_S3
std::shared_ptr<const Store> store_for(const std::string& path, const Runtime& runtime) {
  if (!is_s3_url(path)) return make_local_store(*runtime.posix, runtime.threads);
  return make_s3_store(s3_settings_from_environment(), runtime);
}

std::unique_ptr<RemoteSink> remote_sink_for(const std::string& url, const Runtime& runtime) {
  return make_s3_sink(s3_settings_from_environment(), url, runtime);
}
#else
constexpr const char* kNoS3 =
    "this build of shardkit has no S3 support; build it with libcurl installed";

std::shared_ptr<const Store> store_for(const std::string& path, const Runtime& runtime) {
  if (is_s3_url(path)) throw_cannot_run("{}: {}", path, kNoS3);
  return make_local_store(*runtime.posix, runtime.threads);
}

std::unique_ptr<RemoteSink> remote_sink_for(const std::string& url, const Runtime& /*runtime*/) {
  throw_cannot_run("{}: {}", url, kNoS3);
}
#endif

bool is_safe_path(std::string_view relative) {
  return !relative.empty() && !relative.starts_with('/') &&
         relative.find('\0') == std::string_view::npos &&
         fmt::format("/{}/", relative).find("/../") == std::string::npos;
}

std::string parent_of(std::string_view path) {
  path = without_trailing_slashes(path);
  const size_t slash = path.rfind('/');
  if (slash == std::string_view::npos) return ".";
  return std::string(path.substr(0, std::max<size_t>(slash, 1)));
}

std::string name_of(std::string_view path) {
  path = without_trailing_slashes(path);
  return std::string(path.substr(path.rfind('/') + 1));
}

}  // namespace shardkit
