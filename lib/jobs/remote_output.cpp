#include "lib/jobs/remote_output.hpp"

#include "lib/base/text.hpp"
#include "lib/jobs/target.hpp"

namespace shardkit {
namespace {

std::string as_prefix(std::string url) {
  while (url.ends_with('/')) url.pop_back();
  return url + "/";
}

}  // namespace

RemoteOutput::RemoteOutput(std::string url, bool force, Runtime runtime)
    : url_(std::move(url)),
      force_(force),
      runtime_(std::move(runtime)),
      sink_(remote_sink_for(url_, runtime_)) {}

void RemoteOutput::add_source(const StateDict& source) {
  for (const Origin& origin : source.origins()) {
    add_source_folder(origin.path);
    for (const std::string& path : origin.other_sources) {
      if (path == parent_of(url_) || as_prefix(path) == as_prefix(url_)) add_source_folder(path);
    }
  }
}

void RemoteOutput::add_source_folder(const std::string& path) { require_apart_from(path); }

void RemoteOutput::require_apart_from(const std::string& path) {
  const std::string source = as_prefix(path);
  const std::string target = as_prefix(url_);
  if (!source.starts_with(target) && !target.starts_with(source)) return;
  throw_cannot_run("{} overlaps the source {}; write somewhere else", printable(url_),
                   printable(path));
}

bool RemoteOutput::must_replace_object() const {
  const std::shared_ptr<const Store> store = store_for(url_, runtime_);
  if (!store->open(url_)) return false;
  if (!force_) throw_cannot_run("{} exists; pass --force to replace it", printable(url_));
  require_checkpoint_file(*store, url_, url_);
  return true;
}

void RemoteOutput::require_room_for(std::span<const OutputFile> files) {
  const bool leads = runtime_.team->leads();
  const bool replaces = leads && !is_folder_output(files) && must_replace_object();
  if (will_write_) {
    sink_->claim(files, replaces);
  } else if (leads) {
    sink_->require_free(files);
  }
}

void RemoteOutput::commit(std::span<const OutputFile> files) {
  sink_->commit(names_to_publish_last(files, [](const std::string& /*name*/) { return true; }));
}

}  // namespace shardkit
