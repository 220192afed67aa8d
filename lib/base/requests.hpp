/// The one policy for latency: how many requests a store wants in flight, and how large. Every
/// phase of a job asks it, from the listing to the last sync.
#pragma once

#include <cstdint>
#include <functional>

namespace shardkit {

/// What a request waits for, from the shortest wait to the longest.
enum class Latency : std::uint8_t { memory, disk, network };

struct RequestPolicy {
  Latency latency = Latency::memory;
  /// How many small requests are worth having under way at once.
  int in_flight = 1;
  /// How many threads should move data even on fewer cores, since they mostly wait.
  int streams = 1;
  /// The usual size of a request for data: one that stays in the cache, or that hides the wait.
  std::int64_t usual_bytes = 0;
  /// Below this, a request costs more for being one than for its bytes.
  std::int64_t least_bytes = 0;

  /// Whether it pays to read bytes that may not be needed, in order to save a request.
  [[nodiscard]] bool is_slow() const { return latency == Latency::network; }

  /// Makes `count` requests, `in_flight` at a time. Fails as parallel_for() does.
  void for_each(std::size_t count, const std::function<void(std::size_t)>& request) const;
};

/// `most_threads` is Resources::threads, which bounds the requests too unless it is 0.
[[nodiscard]] RequestPolicy request_policy(Latency latency, int most_threads = 0);

}  // namespace shardkit
