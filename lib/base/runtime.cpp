#include "lib/base/runtime.hpp"

#include <sched.h>

#include <algorithm>
#include <exception>
#include <filesystem>
#include <fstream>
#include <numeric>
#include <system_error>
#include <thread>
#include <utility>

#include "lib/base/gather.hpp"
#include "lib/base/limits.hpp"
#include "lib/base/text.hpp"

namespace shardkit {
namespace {

/// Reads one limit. Returns nothing for a missing file, and for "max" and -1, which say that there
/// is no limit.
std::optional<int64_t> limit_in(const std::filesystem::path& file, int position = 0) {
  std::ifstream words(file);
  std::string word;
  for (int i = 0; i <= position; ++i) words >> word;
  const std::optional<int64_t> number = parse_integer(word);
  return number > 0 ? number : std::nullopt;
}

void tighten(CgroupLimits& limits, const std::filesystem::path& group) {
  for (const char* name : {"memory.max", "memory.high", "memory.limit_in_bytes"}) {
    const std::optional<int64_t> bytes = limit_in(group / name);
    if (bytes) limits.memory_bytes = std::min(*bytes, limits.memory_bytes.value_or(*bytes));
  }
  const auto add_quota = [&](std::optional<int64_t> quota, std::optional<int64_t> period) {
    constexpr int64_t kMostCores = 1 << 20;
    if (!quota || !period) return;
    const auto cores = static_cast<int>(std::min(ceil_div(*quota, *period), kMostCores));
    limits.cores = std::min(cores, limits.cores.value_or(cores));
  };
  add_quota(limit_in(group / "cpu.max"), limit_in(group / "cpu.max", 1));
  add_quota(limit_in(group / "cpu.cfs_quota_us"), limit_in(group / "cpu.cfs_period_us"));
}

class SoloTeam final : public Team {
 public:
  [[nodiscard]] int member() const override { return 0; }
  [[nodiscard]] int size() const override { return 1; }
  void collect(std::string_view message,
               const std::function<void(std::string_view)>& receive) override {
    receive(message);
  }
  std::string broadcast(std::string message) override { return message; }
};

/// How many threads work for the outermost parallel_for() around this thread; null outside any.
thread_local std::atomic<int>* threads_of_loop = nullptr;

/// Counts one thread more, unless there are `most` already.
bool claim_thread(std::atomic<int>& threads, int most) {
  int count = threads;
  while (count < most) {
    if (threads.compare_exchange_weak(count, count + 1)) return true;
  }
  return false;
}

}  // namespace

CgroupLimits read_cgroup_limits(const std::string& root) {
  CgroupLimits limits;
  std::ifstream memberships(root + "/proc/self/cgroup");
  // Each line is NUMBER:CONTROLLERS:PATH, with no controllers under version 2.
  for (std::string line; std::getline(memberships, line);) {
    const std::vector<std::string> fields = split(line, ':');
    if (fields.size() < 3) continue;
    const std::vector<std::string> controllers = split(fields[1], ',');
    const auto has = [&](const char* name) { return std::ranges::count(controllers, name) > 0; };
    if (!fields[1].empty() && !has("cpu") && !has("memory")) continue;
    // A container may see its own group at the top, whatever path the line gives.
    std::filesystem::path group = root + "/sys/fs/cgroup/" + fields[1];
    tighten(limits, group);
    for (const std::string& step : split(line.substr(line.find('/') + 1), '/')) {
      if (step == "..") break;
      group /= step;
      tighten(limits, group);
    }
  }
  return limits;
}

const CgroupLimits& cgroup_limits() {
  static const CgroupLimits limits = read_cgroup_limits("");
  return limits;
}

Team& solo_team() {
  static SoloTeam team;
  return team;
}

Runtime make_runtime(const Resources& resources, Team* team) {
  Runtime runtime{resources};
  if (team == nullptr) return runtime;
  struct Means {
    int64_t memory_bytes;
    int64_t threads;
    int64_t limits_threads;
  };
  Means least{resources.memory_bytes, thread_count(resources), int64_t{resources.threads > 0}};
  gather(*team, least, [&](const Means& theirs) {
    least = {std::min(least.memory_bytes, theirs.memory_bytes),
             std::min(least.threads, theirs.threads), least.limits_threads | theirs.limits_threads};
  });
  least = broadcast(*team, least);
  runtime.team = team;
  runtime.memory_bytes = least.memory_bytes;
  runtime.threads_of_team = static_cast<int>(least.threads);
  // A member without a limit would add threads for a slow store, and so cut other tasks.
  if (least.limits_threads != 0) runtime.threads = runtime.threads_of_team;
  return runtime;
}

Runtime with_latency(Runtime runtime, Latency latency) {
  Latency longest = std::max(runtime.latency, latency);
  gather(*runtime.team, longest, [&](Latency theirs) { longest = std::max(longest, theirs); });
  runtime.latency = broadcast(*runtime.team, longest);
  return runtime;
}

void Runtime::check_cancelled() const {
  if (cancel != nullptr && cancel->load(std::memory_order_relaxed)) throw_io("interrupted");
}

int thread_count(const Resources& resources) {
  if (resources.threads > 0) return resources.threads;
  // A batch job is often confined to fewer cores than the machine has.
  cpu_set_t allowed;
  const int cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0
                        ? CPU_COUNT(&allowed)
                        : static_cast<int>(std::thread::hardware_concurrency());
  const auto most = static_cast<int>(Resources().memory_bytes / (8 * kMiB));
  return std::clamp(std::min(cores, cgroup_limits().cores.value_or(cores)), 1, most);
}

std::int64_t default_memory_bytes() {
  constexpr int64_t kLeastBytes = 8 * kMiB;
  const int64_t usual = Resources().memory_bytes;
  const std::optional<int64_t> limit = cgroup_limits().memory_bytes;
  // The index, the dirty pages of the output and other processes count against the limit too.
  return limit ? std::clamp(*limit / 4, kLeastBytes, usual) : usual;
}

void parallel_for(size_t count, int workers, const std::function<void(int, size_t)>& work) {
  std::atomic<size_t> next = 0;
  std::mutex mutex;
  std::exception_ptr failure;
  size_t failed_task = count;
  std::atomic<int> own_count = 1;
  std::atomic<int>& busy = threads_of_loop != nullptr ? *threads_of_loop : own_count;
  const auto run_next = [&](int worker) {
    const size_t task = next.fetch_add(1);
    if (task >= count) return false;
    try {
      work(worker, task);
    } catch (...) {
      next = count;
      const std::lock_guard lock(mutex);
      if (task < failed_task) {
        failed_task = task;
        failure = std::current_exception();
      }
    }
    return true;
  };
  // Each thread that runs out of tasks gives its place back, but the last leaves it to the caller.
  std::atomic<int> working = 1;
  const auto leave = [&] {
    if (--working > 0) --busy;
  };
  const auto help = [&](int worker) {
    threads_of_loop = &busy;
    while (run_next(worker)) {
    }
    leave();
  };
  std::vector<std::jthread> threads;
  const auto add_threads = [&] {
    // All are claimed before any starts, so that the loops within the first tasks cannot take them.
    int claimed = 0;
    while (next + claimed + 1 < count && std::ssize(threads) + claimed + 1 < workers &&
           claim_thread(busy, workers)) {
      ++claimed;
    }
    working += claimed;
    try {
      for (; claimed > 0; --claimed) {
        threads.emplace_back(help, static_cast<int>(threads.size()) + 1);
      }
    } catch (const std::system_error&) {
      // A limit on threads only slows the work: those that did start take all the tasks.
      working -= claimed;
      busy -= claimed;
      workers = 1;
    }
  };
  std::atomic<int>* const outer = std::exchange(threads_of_loop, &busy);
  // The threads that other loops give back meanwhile come to help this one.
  do {
    add_threads();
  } while (run_next(0));
  threads_of_loop = outer;
  leave();
  threads.clear();  // Joins them.
  if (failure) std::rethrow_exception(failure);
}

TaskRange share_of(std::span<const int64_t> task_bytes, const Team& team) {
  const int64_t total = std::accumulate(task_bytes.begin(), task_bytes.end(), int64_t{0});
  const int64_t share = total / team.size() + 1;
  TaskRange mine;
  int64_t before = 0;
  for (size_t task = 0; task < task_bytes.size(); ++task) {
    // A task goes to the member whose share holds its middle byte.
    const int64_t owner = (before + task_bytes[task] / 2) / share;
    before += task_bytes[task];
    if (owner > team.member()) break;
    mine.end = task + 1;
    if (owner < team.member()) {
      mine.begin = mine.end;
    } else {
      mine.bytes += task_bytes[task];
    }
  }
  return mine;
}

void ProgressMeter::advance(int64_t bytes) {
  runtime_.check_cancelled();
  if (!runtime_.progress) return;
  const std::lock_guard lock(mutex_);
  done_bytes_ = std::min(done_bytes_ + bytes, total_bytes_);
  runtime_.progress(done_bytes_, total_bytes_);
}

}  // namespace shardkit
