#pragma once

#include <atomic>

namespace shardkit::cli {

/// Makes a closed pipe and a file size limit fail a write rather than kill the program, and raises
/// the limit on open files as far as it goes.
void prepare_process();

/// From now on SIGINT, SIGTERM and SIGHUP only set cancel_flag() and end any wait on a pipe, so
/// that a writer can clean up.
void catch_stop_signals();

/// The flag for Resources::cancel.
[[nodiscard]] const std::atomic<bool>& cancel_flag();

/// If one of those signals came, ends the program with it, so that the shell sees what happened.
void die_if_signalled();

}  // namespace shardkit::cli
