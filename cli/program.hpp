#pragma once

#include <memory>
#include <vector>

#include "cli/command.hpp"

namespace shardkit::cli {

/// The command line: every command with its flags.
class Program {
 public:
  /// `under_mpi` leaves only the commands that a team can run.
  explicit Program(bool under_mpi);
  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;
  ~Program();

  /// Parses, runs and reports. Returns the exit status. `team` is null unless the program runs
  /// under MPI.
  int run(int argc, char** argv, Team* team = nullptr);

  /// Whether the job ended in an exception, which other members of a team may know nothing of.
  [[nodiscard]] bool threw() const { return threw_; }

  [[nodiscard]] const CLI::App& app() const { return *app_; }
  [[nodiscard]] std::vector<Manual> manuals() const;

 private:
  /// Returns the command to run, or null if it has printed the help or the version instead.
  Command* parse(int argc, char** argv);
  [[noreturn]] void explain_usage_error(const std::exception& error) const;
  int report_failure(const std::exception& error, bool wants_json);

  Session session_;
  std::vector<std::unique_ptr<Command>> commands_;
  std::unique_ptr<CLI::App> app_;
  bool threw_ = false;
};

}  // namespace shardkit::cli
