#pragma once

#include <functional>
#include <map>
#include <string>

#include "lib/base/runtime.hpp"
#include "lib/state_dict/builder.hpp"
#include "shardkit/reshard.hpp"

namespace shardkit::testing {

/// A folder that is removed with all that is in it.
class TempFolder {
 public:
  TempFolder();
  TempFolder(const TempFolder&) = delete;
  TempFolder& operator=(const TempFolder&) = delete;
  ~TempFolder();

  [[nodiscard]] const std::string& path() const { return path_; }
  [[nodiscard]] std::string operator/(const std::string& name) const { return path_ + "/" + name; }

 private:
  std::string path_;
};

/// The path of "good/zstd" and the like.
[[nodiscard]] std::string fixture(const std::string& name);

/// Everything at or beneath `path`, hidden or not: each relative name with its bytes.
using Snapshot = std::map<std::string, std::string>;
[[nodiscard]] Snapshot snapshot(const std::string& path);

/// The message of the Error that `work` throws, or "no error".
[[nodiscard]] std::string error_of(const std::function<void()>& work);

[[nodiscard]] bool mentions(const std::string& text, std::string_view part);

[[nodiscard]] BoxList box_list(size_t ndim, const std::vector<Box>& boxes);

/// Calls `visit` with the coordinates of each element of `box`, row by row.
void for_each_cell(BoxView box, const std::function<void(const Shape&)>& visit);

/// Builds a state dict in memory whose int32 elements each hold their own row-major position.
class CountingStateDict {
 public:
  CountingStateDict();

  /// Box i goes to rank i. With `transposed`, each lies in memory with its dims reversed.
  CountingStateDict& add(const std::string& key, const Shape& shape, const std::vector<Box>& boxes,
                         bool transposed = false);

  [[nodiscard]] StateDict get() const { return StateDictBuilder(builder_).finish(); }

 private:
  StateDictBuilder builder_;
};

/// The entries of the part at `path` that holds the weights.
[[nodiscard]] StateDict read_weights(const std::string& path, const Runtime& runtime = {});

/// Converts a state dict to the format that the options name, or else to DCP.
WriteReport write_state_dict(const StateDict& source, const std::string& target,
                             const WriteOptions& options = {}, const Runtime& runtime = {});

/// Whether each tensor of the checkpoint at `path` counts from 0 up, with its CRCs right.
[[nodiscard]] bool counts_up(const std::string& path, const Resources& resources = {});

}  // namespace shardkit::testing
