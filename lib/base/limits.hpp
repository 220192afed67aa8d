/// Bounds on what a file may ask of us, far above real checkpoints. docs/guarantees.md lists them.
#pragma once

#include <cstdint>

#include "lib/base/errors.hpp"
#include "shardkit/plan.hpp"

namespace shardkit {

constexpr int64_t kKiB = 1024;
constexpr int64_t kMiB = 1024 * kKiB;
constexpr int64_t kGiB = 1024 * kMiB;

namespace limits {

constexpr int64_t kIndexBytes = 4 * kGiB - 1;
constexpr int64_t kObjectBytes = 2 * kGiB;
constexpr int64_t kJsonBytes = 2 * kGiB;
constexpr int64_t kTensorBytes = int64_t{1} << 46;
constexpr int64_t kStateDictBytes = int64_t{1} << 56;
constexpr int64_t kChunks = 200'000'000;
constexpr int64_t kRanks = kMostRanks;
constexpr size_t kKeyBytes = 8 * kKiB;
constexpr size_t kDims = 64;
constexpr int kNesting = 500;

}  // namespace limits

/// Keeps the work that a file causes in proportion to its size, however often it refers to the same
/// data.
class WorkBudget {
 public:
  WorkBudget(int64_t input_size, const char* subject)
      : left_(kFactor * input_size + kAllowance), subject_(subject) {}

  void spend(size_t amount) {
    left_ -= static_cast<int64_t>(amount);
    if (left_ < 0) {
      throw_damage(Code::limit, "{} expands past the limit of {} times its size", subject_,
                   +kFactor);
    }
  }

 private:
  static constexpr int64_t kFactor = 64;
  static constexpr int64_t kAllowance = 4 * kMiB;
  int64_t left_;
  const char* subject_;
};

inline void require_nesting(int depth) {
  if (depth > limits::kNesting) {
    throw_damage(Code::limit, "values are nested past the limit of {} levels", limits::kNesting);
  }
}

inline void require_key_length(size_t bytes) {
  if (bytes > limits::kKeyBytes) {
    throw_damage(Code::limit, "a name of {} bytes is past the limit of {}", bytes,
                 limits::kKeyBytes);
  }
}

inline void require_ndim(size_t ndim) {
  if (ndim > limits::kDims) {
    throw_damage(Code::limit, "{} dims are past the limit of {}", ndim, limits::kDims);
  }
}

/// Rounds up; safe for any `count` >= 0.
constexpr int64_t ceil_div(int64_t count, int64_t divisor) {
  return count / divisor + (count % divisor != 0 ? 1 : 0);
}

constexpr int64_t round_up(int64_t count, int64_t multiple) {
  return ceil_div(count, multiple) * multiple;
}

}  // namespace shardkit
