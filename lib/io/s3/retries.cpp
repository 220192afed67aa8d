#include "lib/io/s3/retries.hpp"

#include <algorithm>
#include <random>
#include <thread>

#include "lib/base/errors.hpp"

namespace shardkit {
namespace {

/// Each pause is up to twice the last, at random, so that many clients do not come back together.
std::chrono::milliseconds pause_after(int attempts) {
  thread_local std::minstd_rand random(std::random_device{}());
  constexpr int kFirstPauseMilliseconds = 100;
  constexpr int kMostDoublings = 6;
  const int longest = kFirstPauseMilliseconds << std::min(attempts - 1, kMostDoublings);
  return std::chrono::milliseconds(std::uniform_int_distribution(longest / 2, longest)(random));
}

}  // namespace

bool Retries::pause_for_another() {
  using Clock = std::chrono::steady_clock;
  constexpr std::chrono::seconds kPatience(90);
  constexpr std::chrono::milliseconds kNap(20);
  const Clock::time_point now = Clock::now();
  if (attempts_ == 1) first_failure_ = now;
  if (most_attempts_ ? attempts_ >= *most_attempts_ : now - first_failure_ > kPatience) {
    return false;
  }
  for (const auto end = now + pause_after(attempts_); Clock::now() < end;) {
    if (cancel_ != nullptr && cancel_->load()) throw_cannot_run("interrupted");
    std::this_thread::sleep_for(kNap);
  }
  ++attempts_;
  return true;
}

}  // namespace shardkit
