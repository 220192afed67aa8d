#pragma once

#include <optional>

#include "cli/command.hpp"
#include "formats/rewrite.hpp"

namespace shardkit::cli {

/// What `reshard` and `convert` share: they are one job with different writers.
class WriteCommand : public Command {
 protected:
  void add_paths(Flags& flags);
  void add_shared_flags(Flags& flags, Session& session);

  /// `format` is none to let the source decide.
  int write(Session& session, std::optional<TargetFormat> format);

  OpenOptions open_;
  RewriteOptions options_;

 private:
  [[nodiscard]] int64_t bytes_of(const RewriteReport& report) const;
  [[nodiscard]] std::string name_in_report(const OutputFile& file) const;
  void print_document(Console& console, const RewriteReport& report) const;
  void print_files(Console& console, const RewriteReport& report) const;
  void print_text(Console& console, const RewriteReport& report, double seconds) const;

  std::string source_;
  std::string target_;
};

}  // namespace shardkit::cli
