#pragma once

#include <string>
#include <vector>

#include "cli/command.hpp"
#include "shardkit/latest.hpp"

namespace shardkit::cli {

/// What `latest` and `list` share: they judge the same steps in the same way.
class RunCommand : public Command {
 public:
  void add_flags(Flags& flags, Session& session) final;

 protected:
  [[nodiscard]] const std::string& path() const { return path_; }
  [[nodiscard]] RunOptions options() const;

  /// Says which numbered checkpoints were not taken for steps.
  static void note_others(Console& console, const std::vector<std::string>& others);

 private:
  std::string path_;
  RunOptions options_;
  bool deep_ = false;
  bool finite_ = false;
};

}  // namespace shardkit::cli
