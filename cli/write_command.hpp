#pragma once

#include <functional>

#include "cli/command.hpp"
#include "shardkit/reshard.hpp"

namespace shardkit::cli {

/// What the commands that write a checkpoint share.
class WriteCommand : public Command {
 protected:
  /// Adds the arguments SRC and DST, for a command that has one source.
  void add_paths(Flags& flags);
  /// Adds --to and the flags that depend on it. `fallback` is the default of --to, as the help
  /// shows it. If `fallback` is empty, --to is required.
  void add_format_flags(Flags& flags, const std::string& fallback);
  void add_shared_flags(Flags& flags, Session& session);

  using Writer = WriteReport(const Checkpoint&, const std::string&, const WriteOptions&,
                             const Resources&);
  /// Opens the one source, and has `writer` write it.
  int write_source(Session& session, Writer& writer);
  /// Completes the options, runs `job` and prints its report.
  int write(Session& session, const std::function<WriteReport()>& job);

  OpenOptions open_;
  WriteOptions options_;
  std::string target_;

 private:
  [[nodiscard]] int64_t bytes_of(const WriteReport& report) const;

  void print_report_json(Console& console, const WriteReport& report) const;
  void print_files(Console& console, const WriteReport& report) const;
  void print_report_text(Console& console, const WriteReport& report, double seconds) const;

  std::string source_;
};

}  // namespace shardkit::cli
