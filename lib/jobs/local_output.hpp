#pragma once

#include <optional>

#include "lib/io/permissions.hpp"
#include "lib/io/staging.hpp"
#include "lib/jobs/output.hpp"

namespace shardkit {

/// An output on a file system. It is built in a hidden folder, and renamed into place.
class LocalOutput final : public Output {
 public:
  LocalOutput(std::string shown, bool force, Runtime runtime);

  void add_source(const StateDict& source) override;
  void add_source_folder(const std::string& path) override;
  void require_apart_from(const std::string& path) override;
  void add_enclosing_folder(const std::string& path) override;
  void stage(Findings& warnings) override;
  [[nodiscard]] const Runtime& runtime() const override { return runtime_; }
  void add_copy(const std::string& name, const std::string& path,
                const std::string& folder) override;
  void require_room_for(std::span<const OutputFile> files) override;
  [[nodiscard]] SinkFiles create(const std::string& folder, std::span<const OutputFile> files,
                                 int64_t expected_bytes) override;
  void commit(std::span<const OutputFile> files) override;

 private:
  /// Where the output, a file or a folder, is to be made, once it is staged.
  [[nodiscard]] std::string root() const;
  void warn_of_leftovers(Findings& warnings) const;

  std::string shown_;
  bool force_;
  Runtime runtime_;
  Site site_;
  ModeLimits mode_limits_;
  std::optional<Staging> staging_;
};

}  // namespace shardkit
