/// Everything that the program prints goes through here.
#pragma once

#include <chrono>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "shardkit/error.hpp"

namespace shardkit::cli {

enum class Style : std::uint8_t { bold, dim, red, green, yellow };
enum class ColorMode : std::uint8_t { automatic, always, never };

/// Results go to stdout; progress, warnings and errors to stderr.
class Console {
 public:
  bool json = false;
  bool quiet = false;
  bool verbose = false;
  ColorMode color = ColorMode::automatic;
  /// Set on every MPI process but the leader, so that nothing is printed twice. Errors are printed
  /// all the same.
  bool silent = false;
  /// Set if a report file goes to standard output. Then print() drops its text.
  bool stdout_taken = false;
  /// Set once a writer has committed, so that a failure to print says that the output is there.
  std::optional<std::string> committed_target;

  /// Throws Error if the write fails, and ends the program quietly if the reader has gone.
  void print(std::string_view text);
  void line(std::string_view text = {});
  void flush();

  /// Prints to stderr, unless -q was given.
  void note(std::string_view text);
  /// Like note(), but prints only with -v.
  void detail(std::string_view text);
  /// Like note(), and keeps the finding for the JSON document. One whose severity is `note` is
  /// printed only under -v.
  void warn(const Finding& warning);
  void warn(std::span<const Finding> warnings);
  void error(std::string_view message);
  /// Prints the first few findings to stderr, and what to do next. There must be at least one.
  void report_damage(std::span<const Finding> findings);
  /// Lists the losses, and ends with the flags that accept them.
  void report_losses(const LossError& refusal);

  [[nodiscard]] const std::vector<Finding>& warnings() const { return warnings_; }
  [[nodiscard]] const std::vector<Finding>& notes() const { return notes_; }

  /// The text of a finding with its label in colour, for stdout.
  [[nodiscard]] std::string describe(const Finding& finding) const;
  [[nodiscard]] std::string paint(Style style, std::string_view text) const;

  /// The columns of the terminal. If stdout is no terminal, the width is so large that nothing
  /// wraps.
  [[nodiscard]] static size_t width();
  [[nodiscard]] static bool is_terminal();

  /// A callback for Resources::progress that draws on stderr. It is empty unless stderr is a
  /// terminal.
  [[nodiscard]] std::function<void(int64_t, int64_t)> progress_callback();

 private:
  using Clock = std::chrono::steady_clock;

  [[noreturn]] void stdout_failed() const;
  [[nodiscard]] bool colors(int fd) const;
  [[nodiscard]] std::string describe_for(int fd, const Finding& finding) const;
  void to_stderr(std::string_view text);
  void draw_progress(int64_t done, int64_t total);
  void clear_progress();

  std::vector<Finding> warnings_;
  std::vector<Finding> notes_;
  bool progress_shown_ = false;
  int64_t progress_done_ = 0;
  int64_t progress_total_ = -1;
  Clock::time_point pass_started_;
  Clock::time_point next_draw_;
};

/// Gives a text such as "0.40 s", "3 min 05 s" or "1 h 02 min".
[[nodiscard]] std::string format_duration(double seconds);

}  // namespace shardkit::cli
