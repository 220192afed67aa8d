#include "lib/base/requests.hpp"

#include <algorithm>
#include <array>

#include "lib/base/limits.hpp"
#include "lib/base/runtime.hpp"

namespace shardkit {

void RequestPolicy::for_each(size_t count, const std::function<void(size_t)>& request) const {
  parallel_for(count, in_flight, [&](int, size_t index) { request(index); });
}

RequestPolicy request_policy(Latency latency, int most_threads) {
  // Each has its latency, requests in flight, streams, usual bytes and least bytes.
  constexpr std::array<RequestPolicy, 3> kPolicies{{
      {Latency::memory, 1, 1, 512 * kKiB, 64 * kKiB},
      {Latency::disk, 1, 4, 512 * kKiB, 64 * kKiB},
      {Latency::network, 64, 32, 8 * kMiB, kMiB},
  }};
  RequestPolicy policy = kPolicies.at(static_cast<size_t>(latency));
  if (most_threads > 0) {
    policy.in_flight = std::min(policy.in_flight, most_threads);
    policy.streams = std::min(policy.streams, most_threads);
  }
  return policy;
}

}  // namespace shardkit
