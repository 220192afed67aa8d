#include "cli/console.hpp"

#include <sys/ioctl.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <set>
#include <system_error>

#include "cli/wrap.hpp"
#include "lib/base/text.hpp"

namespace shardkit::cli {
namespace {

constexpr size_t kHangingIndent = 4;

bool is_capable_terminal(int fd) {
  const char* terminal = std::getenv("TERM");
  return isatty(fd) != 0 && (terminal == nullptr || std::string_view(terminal) != "dumb");
}

size_t width_of(int fd) {
  constexpr size_t kEndless = 1 << 20;
  winsize size{};
  return ioctl(fd, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : kEndless;
}

std::string_view ansi_code(Style style) {
  switch (style) {
    case Style::bold: return "1";
    case Style::dim: return "2";
    case Style::red: return "1;31";
    case Style::green: return "32";
    case Style::yellow: break;
  }
  return "1;33";
}

std::string styled(bool enabled, Style style, std::string_view text) {
  return enabled ? fmt::format("\x1b[{}m{}\x1b[0m", ansi_code(style), text) : std::string(text);
}

}  // namespace

void Console::stdout_failed() const {
  const int cause = errno;
  std::string message =
      "cannot write to standard output: " + std::generic_category().message(cause);
  if (committed_target) {
    message = fmt::format("the output is in place at {}, and only the report is lost: {}",
                          printable(*committed_target), message);
  }
  if (cause == EPIPE) {
    // A closed pipe ends the program quietly. Once the output is in place we say so, since death by
    // SIGPIPE would otherwise look like a job that failed.
    if (committed_target) std::fputs((message + "\n").c_str(), stderr);
    std::signal(SIGPIPE, SIG_DFL);
    std::raise(SIGPIPE);
  }
  throw Error(message);
}

void Console::print(std::string_view text) {
  if (silent || stdout_taken) return;
  clear_progress();
  if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size()) stdout_failed();
}

void Console::line(std::string_view text) { print(std::string(text) + "\n"); }

void Console::flush() {
  clear_progress();
  if (std::fflush(stdout) != 0) stdout_failed();
}

void Console::to_stderr(std::string_view text) {
  clear_progress();
  // Flushing keeps the two streams in order in a log. If it fails, the next flush() reports that.
  std::fflush(stdout);
  const std::string whole = std::string(text) + "\n";
  std::fwrite(whole.data(), 1, whole.size(), stderr);
}

void Console::note(std::string_view text) {
  if (!quiet && !silent) to_stderr(text);
}

void Console::detail(std::string_view text) {
  if (verbose) note(text);
}

void Console::warn(const Finding& warning) {
  const bool is_note = warning.severity == Severity::note;
  (is_note ? notes_ : warnings_).push_back(warning);
  if (silent || (is_note && !verbose)) return;
  if (!quiet || code_of(warning).is_loss) to_stderr(describe_for(STDERR_FILENO, warning));
}

void Console::warn(std::span<const Finding> warnings) {
  for (const Finding& warning : warnings) warn(warning);
}

void Console::error(std::string_view message) {
  to_stderr(fmt::format("{} {}", styled(colors(STDERR_FILENO), Style::red, "error:"), message));
}

void Console::report_damage(std::span<const Finding> findings) {
  constexpr size_t kMostShown = 10;
  for (const Finding& finding : findings.first(std::min(findings.size(), kMostShown))) {
    to_stderr(describe_for(STDERR_FILENO, finding));
  }
  if (findings.size() > kMostShown) to_stderr("... and more; `shardkit validate` lists them");
  if (const std::string_view step = code_of(findings[0]).next_step; !step.empty()) {
    note(wrap(fmt::format("next: {}", step), width_of(STDERR_FILENO), kHangingIndent));
  }
}

void Console::report_losses(const LossError& refusal) {
  std::set<std::string> advised;
  for (const Finding& loss : refusal.losses()) {
    to_stderr(describe_for(STDERR_FILENO, loss));
    if (!advised.insert(loss.code).second) continue;
    note(wrap(fmt::format("next: {}", code_of(loss).next_step), width_of(STDERR_FILENO),
              kHangingIndent));
  }
  error(refusal.what());
}

bool Console::colors(int fd) const {
  const char* no_color = std::getenv("NO_COLOR");
  return color == ColorMode::always || (color == ColorMode::automatic && is_capable_terminal(fd) &&
                                        (no_color == nullptr || *no_color == '\0'));
}

std::string Console::paint(Style style, std::string_view text) const {
  return styled(colors(STDOUT_FILENO), style, text);
}

std::string Console::describe(const Finding& finding) const {
  return describe_for(STDOUT_FILENO, finding);
}

std::string Console::describe_for(int fd, const Finding& finding) const {
  const std::string text = wrap(to_string(finding), width_of(fd), kHangingIndent);
  const size_t label = text.find(']') + 1;
  constexpr std::array kStyles = {Style::red, Style::yellow, Style::dim};
  const Style style = kStyles.at(static_cast<size_t>(finding.severity));
  return styled(colors(fd), style, text.substr(0, label)) + text.substr(label);
}

bool Console::is_terminal() { return isatty(STDOUT_FILENO) != 0; }

size_t Console::width() { return width_of(STDOUT_FILENO); }

std::function<void(int64_t, int64_t)> Console::progress_callback() {
  if (quiet || silent || !is_capable_terminal(STDERR_FILENO)) return {};
  return [this](int64_t done, int64_t total) { draw_progress(done, total); };
}

void Console::draw_progress(int64_t done, int64_t total) {
  constexpr std::chrono::milliseconds kInterval(200);
  const Clock::time_point now = Clock::now();
  const bool is_new_pass = total != progress_total_ || done < progress_done_;
  if (is_new_pass) {
    pass_started_ = now;
    next_draw_ = now + kInterval;
  }
  progress_done_ = done;
  progress_total_ = total;
  if (now < next_draw_ || done == 0) return;
  next_draw_ = now + kInterval;
  const double rate =
      static_cast<double>(done) / std::chrono::duration<double>(now - pass_started_).count();
  const std::string text = fmt::format(
      "\r{} of {} ({:.0f}%), {}/s, {} left\x1b[K", format_bytes(done), format_bytes(total),
      100.0 * static_cast<double>(done) / static_cast<double>(total),
      format_bytes(static_cast<int64_t>(rate)),
      format_duration(static_cast<double>(total - done) / rate));
  std::fputs(text.c_str(), stderr);
  progress_shown_ = true;
}

void Console::clear_progress() {
  if (progress_shown_) std::fputs("\r\x1b[K", stderr);
  progress_shown_ = false;
}

std::string format_duration(double seconds) {
  const auto whole = static_cast<int64_t>(seconds);
  if (whole < 60) return fmt::format("{:.{}f} s", seconds, whole < 1 ? 2 : 1);
  if (whole < 3600) return fmt::format("{} min {:02} s", whole / 60, whole % 60);
  return fmt::format("{} h {:02} min", whole / 3600, whole / 60 % 60);
}

}  // namespace shardkit::cli
