#include "cli/signals.hpp"

#include <sys/resource.h>

#include <csignal>
#include <initializer_list>

namespace shardkit::cli {
namespace {

std::atomic<bool> cancelled = false;
std::atomic<int> caught_signal = 0;

void on_stop_signal(int number) {
  caught_signal = number;
  cancelled = true;
}

}  // namespace

void prepare_process() {
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  rlimit files{};
  if (getrlimit(RLIMIT_NOFILE, &files) == 0) {
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
  }
}

void catch_stop_signals() {
  for (const int number : {SIGINT, SIGTERM, SIGHUP}) {
    // A signal that nohup or the shell has turned off stays off.
    const auto previous = std::signal(number, on_stop_signal);
    if (previous == SIG_IGN) std::signal(number, SIG_IGN);
  }
}

const std::atomic<bool>& cancel_flag() { return cancelled; }

void die_if_signalled() {
  if (caught_signal == 0) return;
  std::signal(caught_signal, SIG_DFL);
  std::raise(caught_signal);
}

}  // namespace shardkit::cli
