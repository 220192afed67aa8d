#pragma once

#include <functional>

#include "cli/command.hpp"
#include "shardkit/convert.hpp"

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

  /// Writes the one source. `takes_whole_step` says whether the target gets all of its step, and
  /// not one part of it.
  int write_source(Session& session,
                   const std::function<bool(bool has_main_part)>& takes_whole_step);
  /// Completes the options, runs `job` and prints its report.
  int write(Session& session, const std::function<ConvertReport()>& job);

  OpenOptions open_;
  ConvertOptions options_;
  std::string target_;

 private:
  [[nodiscard]] int64_t bytes_of(const ConvertReport& report) const;

  void print_document(Console& console, const ConvertReport& report) const;
  void print_files(Console& console, const ConvertReport& report) const;
  void print_text(Console& console, const ConvertReport& report, double seconds) const;

  std::string source_;
};

}  // namespace shardkit::cli
