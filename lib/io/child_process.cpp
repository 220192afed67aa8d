#include "lib/io/child_process.hpp"

#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <csignal>
#include <thread>

#include "lib/base/limits.hpp"

namespace shardkit {
namespace {

/// Takes one stream of a child. It is a file in memory, so the child never waits for a reader.
class Capture {
 public:
  Capture() : fd_(memfd_create("output", MFD_CLOEXEC)) {
    if (fd_ < 0) throw_errno("create", "a file in memory");
  }
  Capture(const Capture&) = delete;
  Capture& operator=(const Capture&) = delete;
  ~Capture() { close(fd_); }

  [[nodiscard]] int fd() const { return fd_; }

  [[nodiscard]] std::string text() const {
    std::string bytes(kMiB, '\0');
    bytes.resize(std::max<int64_t>(0, pread(fd_, bytes.data(), bytes.size(), 0)));
    bytes.erase(bytes.find_last_not_of('\n') + 1);
    return bytes;
  }

 private:
  int fd_;
};

}  // namespace

ChildOutcome run_child(std::vector<std::string> command, const std::atomic<bool>* cancel) {
  std::vector<char*> arguments;
  for (std::string& word : command) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  const Capture output;
  const Capture errors;
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, output.fd(), STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&actions, errors.fd(), STDERR_FILENO);
  pid_t child = 0;
  const int failure =
      posix_spawnp(&child, arguments[0], &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (failure != 0) {
    errno = failure;
    throw_errno("run", command[0]);
  }

  int status = 0;
  while (waitpid(child, &status, WNOHANG) == 0) {
    if (cancel != nullptr && cancel->load()) {
      kill(child, SIGKILL);
      waitpid(child, &status, 0);
      throw_cannot_run("interrupted");
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  return {.has_succeeded = status == 0, .output = output.text(), .errors = errors.text()};
}

}  // namespace shardkit
