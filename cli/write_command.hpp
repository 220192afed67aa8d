#pragma once

#include <optional>

#include "cli/command.hpp"
#include "shardkit/convert.hpp"

namespace shardkit::cli {

/// What `reshard` and `convert` share: they are one job with different writers.
class WriteCommand : public Command {
 protected:
  void add_paths(Flags& flags);
  void add_shared_flags(Flags& flags, Session& session);

  int write(Session& session);

  /// Whether the target gets all of the step, and not one part of it.
  [[nodiscard]] virtual bool takes_whole_step(bool has_main_part) const = 0;

  OpenOptions open_;
  ConvertOptions options_;

 private:
  [[nodiscard]] int64_t bytes_of(const ConvertReport& report) const;

  void print_document(Console& console, const ConvertReport& report) const;
  void print_files(Console& console, const ConvertReport& report) const;
  void print_text(Console& console, const ConvertReport& report, double seconds) const;

  std::string source_;
  std::string target_;
};

}  // namespace shardkit::cli
