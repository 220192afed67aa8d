#pragma once

#include <map>
#include <string>

#include "lib/format/entry_roles.hpp"
#include "lib/format/registry.hpp"
#include "lib/inventory/checkpoint.hpp"
#include "lib/io/store.hpp"
#include "lib/state_dict/builder.hpp"

namespace shardkit::testing {

/// One folder of files in memory, at any path.
class MemoryStore final : public Store {
 public:
  explicit MemoryStore(std::map<std::string, std::string> files) : files_(std::move(files)) {}

  [[nodiscard]] std::optional<FileInfo> stat(const std::string& path) const override {
    const auto file = files_.find(name_of(path));
    return file == files_.end() ? FileInfo{name_of(path), 0, true}
                                : FileInfo{file->first, std::ssize(file->second)};
  }

  [[nodiscard]] std::vector<FileInfo> list(const std::string& /*folder*/) const override {
    std::vector<FileInfo> listing;
    for (const auto& [name, bytes] : files_) listing.push_back({name, std::ssize(bytes)});
    return listing;
  }

  [[nodiscard]] std::shared_ptr<const Readable> open(const std::string& path) const override {
    const auto file = files_.find(name_of(path));
    return file == files_.end() ? nullptr : std::make_shared<MemoryBytes>(file->second);
  }

  void require_unchanged() const override {}

 private:
  std::map<std::string, std::string> files_;
};

/// An origin with no files.
inline Origin origin_in_memory() {
  return {.path = "/nowhere",
          .folder = Folder(std::make_shared<MemoryStore>(std::map<std::string, std::string>()),
                           "/nowhere"),
          .format = "memory"};
}

/// A state dict of just these entries, none of which has a record.
inline StateDict state_dict_of(const std::vector<Entry>& entries,
                               Origin origin = origin_in_memory()) {
  StateDictBuilder builder(std::move(origin));
  for (const Entry& entry : entries) builder.add_entry(entry);
  return std::move(builder).finish();
}

/// A step whose one part is `state_dict`, for the public functions. The step lists no files, so a
/// writer finds nothing to copy.
inline Checkpoint checkpoint_of(StateDict state_dict) {
  const Origin nowhere = origin_in_memory();
  const Format* format = registry().find(state_dict.origin().format);
  give_roles(state_dict);
  Inventory step{.path = nowhere.path, .found_at = nowhere.path, .folder = nowhere.folder};
  step.parts.push_back(
      {.name = ".",
       .location = {.path = nowhere.path,
                    .folder = nowhere.folder,
                    .format = format != nullptr ? format : &registry().default_target()},
       .format = state_dict.origin().format,
       .world_size = state_dict.world_size(),
       .state_dict = std::make_shared<StateDict>(std::move(state_dict))});
  return {std::move(step), OpenOptions(), Runtime()};
}

}  // namespace shardkit::testing
