/// Who does the work, and within what limits: the threads of this process, the processes of its
/// team, and its control group.
#pragma once

#include <cstdint>
#include <functional>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "lib/base/errors.hpp"
#include "lib/base/posix.hpp"
#include "lib/base/requests.hpp"
#include "shardkit/resources.hpp"

namespace shardkit {

/// The limits that a batch system or a container puts on this process.
struct CgroupLimits {
  std::optional<int> cores;  ///< A quota of CPU time, rounded up.
  std::optional<std::int64_t> memory_bytes;
};

/// Reads the tightest limits among the process's control group and the groups above it, under
/// cgroup version 1 or 2. `root` stands for the root of the file system.
[[nodiscard]] CgroupLimits read_cgroup_limits(const std::string& root);

/// The limits of this process. They are read once, on the first call.
[[nodiscard]] const CgroupLimits& cgroup_limits();

/// A team of one. In this library a function is called collective if every member of the runtime's
/// team must call it, in the same order.
[[nodiscard]] Team& solo_team();

struct Runtime : Resources {
  Team* team = &solo_team();
  const Posix* posix = &system_posix();
  /// Where data that does not fit the memory may go; empty for the system's temporary folder.
  std::string scratch_folder;
  /// The least thread_count() of any member, or 0 if this process works alone.
  int threads_of_team = 0;
  /// The longest latency that any member has to the job's source or target.
  Latency latency = Latency::memory;

  void check_cancelled() const;
};

/// Collective. `team` may be null, for a process that works alone. Every member must cut a job into
/// the same tasks, so each gets the least memory and threads that any of them has.
[[nodiscard]] Runtime make_runtime(const Resources& resources, Team* team);

/// Collective. Returns `runtime` for a job that also uses a store with this latency.
[[nodiscard]] Runtime with_latency(Runtime runtime, Latency latency);

/// Returns `runtime` without its progress callback, for a pass whose progress another pass shows.
[[nodiscard]] inline Runtime without_progress(Runtime runtime) {
  runtime.progress = nullptr;
  return runtime;
}

/// Returns Resources::threads if it is set. Else it is the cores that this process may use, up to
/// one for each 8 MiB of the usual memory, below which a thread's requests would shrink.
[[nodiscard]] int thread_count(const Resources& resources);

/// Runs `work(worker, task)` for each task below `count`, starting them in order. After a failure
/// no task starts, and the failure of the earliest task is rethrown. Within a task of another such
/// loop, the threads of all the enclosing loops count towards `workers`.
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

/// The range of tasks that falls to this member when they are dealt out evenly by bytes.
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
