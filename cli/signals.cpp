#include "cli/signals.hpp"

#include <sys/resource.h>
#include <unistd.h>

#include <csignal>
#include <initializer_list>

namespace shardkit::cli {
namespace {

std::atomic<bool> cancelled = false;
std::atomic<int> caught_signal = 0;

/// Installs the handler without SA_RESTART, so that the signal ends a wait on a pipe.
void interrupt_on(int number, void (*handler)(int)) {
  struct sigaction action {};
  action.sa_handler = handler;
  sigaction(number, &action, nullptr);
}

void restart_alarm(int /*number*/) { alarm(1); }

void on_stop_signal(int number) {
  caught_signal = number;
  cancelled = true;
  // A wait that begins only after this signal is ended by an alarm, which rings every second.
  interrupt_on(SIGALRM, restart_alarm);
  alarm(1);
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
    struct sigaction previous {};
    sigaction(number, nullptr, &previous);
    if (previous.sa_handler != SIG_IGN) interrupt_on(number, on_stop_signal);
  }
}

const std::atomic<bool>& cancel_flag() { return cancelled; }

void die_if_signalled() {
  if (caught_signal == 0) return;
  std::signal(caught_signal, SIG_DFL);
  std::raise(caught_signal);
}

}  // namespace shardkit::cli
