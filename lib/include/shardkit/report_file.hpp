/// Writing a small result, such as a plan or an array, without replacing a file of another kind.
#pragma once

#include <functional>
#include <string>
#include <string_view>

namespace shardkit {

class Checkpoint;

/// A local path that has been checked before the work that fills it.
class ReportFile {
 public:
  using Append = std::function<void(std::string_view bytes)>;

  /// `start`, which is not empty, is what every file of its kind starts with. Throws Error if
  /// `path` has the name of a checkpoint's own file, or holds a file of another kind.
  ReportFile(std::string path, std::string_view start);

  [[nodiscard]] const std::string& path() const { return path_; }
  /// Whether the path is a name for this process's standard output.
  [[nodiscard]] bool is_standard_output() const;

  /// Call it if the file will hold the values of `key`. A new file is then no more readable than
  /// the part that has the key.
  void keep_as_private_as(const Checkpoint& source, const std::string& key);

  /// The file appears whole or is left as it was. A pipe or a device is written in place.
  /// Throws Error if `contents` are of another kind.
  void write(std::string_view contents) const;
  /// Like write(), for the bytes that `produce` appends. The first bytes that it appends must begin
  /// with `start`.
  void write_streamed(const std::function<void(const Append&)>& produce) const;

 private:
  std::string path_;
  std::string start_;
  unsigned mode_;
};

}  // namespace shardkit
