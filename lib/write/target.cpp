#include "lib/write/target.hpp"

#include "lib/base/text.hpp"
#include "lib/format/frameworks.hpp"
#include "lib/format/registry.hpp"
#include "lib/write/overwrite.hpp"

namespace shardkit {
namespace {

std::string as_prefix(std::string url) {
  while (url.ends_with('/')) url.pop_back();
  return url + "/";
}

/// A target in an object store. It is uploaded under a lease, and its uploads are completed at the
/// end.
class RemoteTarget final : public Target {
 public:
  RemoteTarget(std::string url, bool force, Runtime runtime)
      : url_(std::move(url)),
        force_(force),
        runtime_(std::move(runtime)),
        sink_(remote_sink_for(url_, runtime_)) {}

  void add_source(const StateDict& source) override {
    for (const Origin& origin : source.origins()) {
      require_apart(origin.path);
      for (const std::string& path : origin.other_sources) {
        if (path == parent_of(url_) || as_prefix(path) == as_prefix(url_)) require_apart(path);
      }
    }
  }

  void add_source_folder(const std::string& path) override { require_apart(path); }

  void require_apart_from(std::span<const std::string> paths) override {
    for (const std::string& path : paths) require_apart(path);
  }

  void require_apart(const std::string& path) const {
    const std::string source = as_prefix(path);
    const std::string target = as_prefix(url_);
    if (!source.starts_with(target) && !target.starts_with(source)) return;
    throw_cannot_run("{} overlaps the source {}; write somewhere else", printable(url_),
                     printable(path));
  }

  void stage(Findings& /*warnings*/) override { will_write_ = true; }
  [[nodiscard]] const Runtime& runtime() const override { return runtime_; }

  void require_room_for(std::span<const OutputFile> files) override {
    const bool leads = runtime_.team->leads();
    const bool replaces = leads && !is_folder_output(files) && must_replace_object();
    if (will_write_) {
      sink_->claim(files, replaces);
    } else if (leads) {
      sink_->require_free(files);
    }
  }

  [[nodiscard]] SinkFiles create(const std::string& folder, std::span<const OutputFile> files,
                                 int64_t expected_bytes) override {
    return sink_->create(folder, files, expected_bytes);
  }

  void hand_over() override { sink_->hand_over(); }

  void commit(std::span<const OutputFile> files) override {
    sink_->commit(names_to_publish_last(files, [](const std::string& /*name*/) { return true; }));
  }

 private:
  [[nodiscard]] bool must_replace_object() const {
    const std::shared_ptr<const Store> store = store_for(url_, runtime_);
    if (!store->open(url_)) return false;
    if (!force_) throw_cannot_run("{} exists; pass --force to replace it", printable(url_));
    require_checkpoint_file(*store, url_, url_);
    return true;
  }

  std::string url_;
  bool force_;
  bool will_write_ = false;
  Runtime runtime_;
  std::unique_ptr<RemoteSink> sink_;
};

}  // namespace

std::unique_ptr<Target> make_target(std::string path, bool force, Runtime runtime) {
  if (!is_s3_url(path)) return make_local_target(std::move(path), force, std::move(runtime));
  return std::make_unique<RemoteTarget>(std::move(path), force, std::move(runtime));
}

std::array<std::vector<std::string>, 3> names_to_publish_last(
    std::span<const OutputFile> files, const std::function<bool(const std::string&)>& was_written) {
  std::vector<std::string> names;
  std::vector<std::string> indexes;
  std::vector<std::string> marks;
  for (const OutputFile& file : files) {
    const std::string name = name_of(file.name);
    if (frameworks().says(Named::marker, name) != nullptr || frameworks().is_pointer(name) ||
        frameworks().is_run_file(name)) {
      marks.push_back(file.name);
    } else if (registry().first_with_role(name, FileRole::index) != nullptr ||
               (file.size == 0 && was_written(file.name))) {
      indexes.push_back(file.name);
    } else if (registry().names_whole_file(name)) {
      names.push_back(file.name);
    }
  }
  return {std::move(names), std::move(indexes), std::move(marks)};
}

}  // namespace shardkit
