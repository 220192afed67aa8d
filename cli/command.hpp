/// What each command implements, and what it is given to run with.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "cli/console.hpp"
#include "cli/flags.hpp"
#include "shardkit/plan.hpp"
#include "shardkit/report_file.hpp"
#include "shardkit/resources.hpp"

namespace shardkit::cli {

constexpr int kExitOk = 0;
constexpr int kExitNegative = 1;  ///< The checkpoint is damaged, or the two differ.
constexpr int kExitFailed = 2;    ///< The job could not be done.

/// What the help and the man page say of a command.
struct Manual {
  struct Example {
    std::string purpose;
    std::string command;
  };

  std::string name;
  std::string summary;
  std::string description;
  std::vector<Example> examples;
  std::string exit_ok;        ///< Completes "Exit status: 0 if".
  std::string exit_negative;  ///< The same for exit status 1.
  bool runs_under_mpi = false;
};

/// The state that a command runs with: where it prints, and what it may use.
struct Session {
  Console console;
  Resources resources;
  Team* team = nullptr;  ///< Null unless the program runs under MPI.

  [[nodiscard]] bool leads() const { return team == nullptr || team->leads(); }

  /// Opens a checkpoint with this session's threads and cancel flag. The checkpoint stays open
  /// until the program ends, since the system frees a million keys far sooner than their
  /// destructors do.
  [[nodiscard]] std::shared_ptr<const Checkpoint> open(const std::string& path,
                                                       OpenOptions options) const;

  /// Says where a part was found, and prints the warnings of opening it.
  void announce(const CheckpointInfo& info, const std::string& typed_path);
  /// Names `found` if it lies beneath the path that was typed, as a run's step does.
  void note_if_beneath(const std::string& found, std::string typed_path);

  /// If the report goes to standard output, nothing else is printed there from now on.
  void yield_stdout_to(const ReportFile& report);
};

[[nodiscard]] inline bool selects_keys(const OpenOptions& options) {
  return !options.include.empty() || !options.exclude.empty();
}

/// Throws if the key flags left nothing to look at: a mistyped glob must not pass a check.
void require_selection(const OpenOptions& options, int64_t selected_keys);

class Command {
 public:
  virtual ~Command() = default;

  [[nodiscard]] virtual Manual manual() const = 0;
  virtual void add_flags(Flags& flags, Session& session) = 0;
  /// Returns the exit status, or throws.
  virtual int run(Session& session) = 0;
};

[[nodiscard]] std::unique_ptr<Command> make_inspect_command();
[[nodiscard]] std::unique_ptr<Command> make_get_command();
[[nodiscard]] std::unique_ptr<Command> make_validate_command();
[[nodiscard]] std::unique_ptr<Command> make_latest_command();
[[nodiscard]] std::unique_ptr<Command> make_list_command();
[[nodiscard]] std::unique_ptr<Command> make_plan_command();
[[nodiscard]] std::unique_ptr<Command> make_diff_command();
[[nodiscard]] std::unique_ptr<Command> make_reshard_command();
[[nodiscard]] std::unique_ptr<Command> make_convert_command();
[[nodiscard]] std::unique_ptr<Command> make_average_command();

void add_key_flags(Flags& flags, OpenOptions& options);
/// The flags that decide what a write holds, which `plan` takes too: the layout, the keys, the
/// dtype and the compression.
void add_content_flags(Flags& flags, OpenOptions& open, WriteOptions& options);
void add_reshard_flags(Flags& flags, WriteOptions& options);
void add_resource_flags(Flags& flags, Resources& resources);
void add_output_flags(Flags& flags, Console& console);

}  // namespace shardkit::cli
