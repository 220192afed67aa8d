#include "lib/read/budget.hpp"

#include <algorithm>

#include "lib/base/limits.hpp"
#include "lib/base/text.hpp"

namespace shardkit {

namespace {
/// PyTorch's zstd streams each need a window of 2 MiB.
constexpr int64_t kLeastWithStreams = 8 * kMiB;
}  // namespace

int64_t least_memory(const StateDict& state_dict) {
  return state_dict.has_zstd() ? kLeastWithStreams : kMiB;
}

Budget make_budget(const StateDict& state_dict, const Runtime& runtime) {
  // A worker holds a band, the records read ahead for it, and the band's cast and repacked forms.
  // The fifth share covers its small buffers and its queue of writes.
  constexpr int64_t kBuffersPerWorker = 5;
  const bool remote = state_dict.is_remote();
  const int64_t least_share = least_memory(state_dict);

  if (runtime.memory_bytes < least_share) {
    throw_cannot_run("--memory is too small: reading {} needs at least {}",
                     printable(state_dict.path()), format_bytes(least_share));
  }
  int wanted = runtime.threads_of_team > 0 ? runtime.threads_of_team : thread_count(runtime);
  if (remote && runtime.threads <= 0) wanted = kRemoteThreads;

  Budget budget;
  budget.workers = static_cast<int>(std::min<int64_t>(wanted, runtime.memory_bytes / least_share));
  budget.planned_workers = budget.workers;
  const int64_t share = runtime.memory_bytes / budget.workers;
  budget.stream_bytes = state_dict.has_zstd() ? share / 2 : 0;
  // Each level of computed records takes two bands more.
  const int64_t buffers = kBuffersPerWorker + 2 * state_dict.computed_depth();
  budget.band_bytes = (share - budget.stream_bytes) / buffers / kKiB * kKiB;
  budget.tile_bytes = std::min(remote ? 8 * kMiB : 512 * kKiB, budget.band_bytes);
  budget.request_bytes = std::min(remote ? kMiB : 64 * kKiB, budget.band_bytes);
  return budget;
}

Budget make_steady_budget(const StateDict& state_dict, const Runtime& runtime) {
  const Budget usual = make_budget(state_dict, runtime);
  Runtime with_all_threads = runtime;
  with_all_threads.threads = state_dict.is_remote() ? kRemoteThreads : kMostLocalThreads;
  Budget budget = make_budget(state_dict, with_all_threads);
  if (usual.workers < budget.workers) {
    budget.workers = usual.workers;
    budget.stream_bytes = usual.stream_bytes;
  }
  return budget;
}

Budget with_larger_bands(Budget budget, int64_t wanted_bytes, const StateDict& state_dict,
                         const Resources& resources) {
  // Beside the band there are the records read ahead, and two bands for each level of computing.
  const int64_t buffers = 2 + 2 * state_dict.computed_depth();
  const int64_t for_buffers = resources.memory_bytes / (state_dict.has_zstd() ? 2 : 1);
  const int64_t band_bytes = std::min(wanted_bytes, for_buffers / buffers - 2 * budget.tile_bytes);
  if (band_bytes <= budget.band_bytes) return budget;
  budget.band_bytes = band_bytes;
  budget.workers = static_cast<int>(std::min<int64_t>(
      budget.workers, for_buffers / buffers / (band_bytes + 2 * budget.tile_bytes)));
  return budget;
}

}  // namespace shardkit
