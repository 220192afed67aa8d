#pragma once

#include <functional>

#include "cli/command.hpp"
#include "shardkit/reshard.hpp"

namespace shardkit::cli {

/// What the commands that write a checkpoint share.
class WriteCommand : public Command {
 protected:
  /// The arguments SRC and DST, for a command that has one source.
  void add_paths(Flags& flags);
  /// --to, and what depends on it. `fallback` is its default, as the help shows it; without one it
  /// is required.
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

  void print_document(Console& console, const WriteReport& report) const;
  void print_files(Console& console, const WriteReport& report) const;
  void print_text(Console& console, const WriteReport& report, double seconds) const;

  std::string source_;
};

}  // namespace shardkit::cli
