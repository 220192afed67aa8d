/// Who does the work: the threads of this process, and the processes of its team.
#pragma once

#include <functional>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "lib/base/errors.hpp"
#include "lib/base/posix.hpp"
#include "shardkit/resources.hpp"
#include "shardkit/team.hpp"

namespace shardkit {

/// A team of one. In this library a function is called collective if every member of the runtime's
/// team must call it, in the same order.
[[nodiscard]] Team& solo_team();

struct Runtime : Resources {
  Team* team = &solo_team();
  const Posix* posix = &system_posix();
  /// Where data that does not fit the memory may go; empty for the system's temporary folder.
  std::string scratch_folder;
  /// The least thread_count() of any member; 0 if it works alone.
  int threads_of_team = 0;

  void check_cancelled() const;
};

/// Collective. `team` may be null, for a process that works alone. Every member must cut a job into
/// the same tasks, so each gets the least memory and threads that any of them has.
[[nodiscard]] Runtime make_runtime(const Resources& resources, Team* team);

/// For a pass whose progress another one shows.
[[nodiscard]] inline Runtime without_progress(Runtime runtime) {
  runtime.progress = nullptr;
  return runtime;
}

/// The most threads that a copy between local files can keep busy.
constexpr int kMostLocalThreads = 16;

/// Resources::threads; or else the cores that this process may use, up to kMostLocalThreads.
[[nodiscard]] int thread_count(const Resources& resources);

/// Runs `work(worker, task)` for each task below `count`, starting them in order. After a failure
/// no task starts, and the failure of the earliest task is rethrown.
void parallel_for(size_t count, int workers, const std::function<void(int, size_t)>& work);

/// A T for each worker, made when that worker first asks for it.
template <class T>
class PerWorker {
 public:
  explicit PerWorker(int workers) : states_(workers) {}

  template <class... Args>
  T& get(int worker, Args&&... args) {
    std::optional<T>& state = states_[worker];
    return state ? *state : state.emplace(std::forward<Args>(args)...);
  }

 private:
  std::vector<std::optional<T>> states_;
};

struct TaskRange {
  size_t begin = 0;
  size_t end = 0;
  int64_t bytes = 0;
};

/// The run of tasks that falls to this member when they are dealt out evenly by bytes.
[[nodiscard]] TaskRange share_of(std::span<const int64_t> task_bytes, const Team& team);

/// Reports one pass to Resources::progress, and is where a cancelled pass stops.
class ProgressMeter {
 public:
  ProgressMeter(const Runtime& runtime, int64_t total_bytes)
      : runtime_(runtime), total_bytes_(total_bytes) {}

  void advance(int64_t bytes);

 private:
  const Runtime& runtime_;
  int64_t total_bytes_;
  int64_t done_bytes_ = 0;
  std::mutex mutex_;
};

}  // namespace shardkit
