/// Preparing many things at once, and using them one after another.
#pragma once

#include <condition_variable>
#include <exception>
#include <mutex>
#include <optional>
#include <type_traits>

#include "lib/base/runtime.hpp"

namespace shardkit {

/// What a function returned, or else what it threw.
template <class T>
class Prepared {
 public:
  template <class Prepare>
  explicit Prepared(const Prepare& prepare) {
    try {
      value_.emplace(prepare());
    } catch (...) {
      failure_ = std::current_exception();
    }
  }

  [[nodiscard]] bool has_failed() const { return failure_ != nullptr; }

  /// Throws what the function threw.
  [[nodiscard]] T& get() {
    if (failure_) std::rethrow_exception(failure_);
    return value_.value();
  }

 private:
  std::optional<T> value_;
  std::exception_ptr failure_;
};

/// For each task below `count`, runs `prepare(task)` and then `use(task, Prepared&)`. Only the
/// calls of `prepare` run side by side, so the result is that of a plain loop. A worker holds one
/// prepared value at a time, which bounds the memory.
template <class Prepare, class Use>
void prepare_and_use_in_order(size_t count, int workers, const Prepare& prepare, const Use& use) {
  std::mutex mutex;
  std::condition_variable turn_changed;
  size_t turn = 0;
  bool has_failed = false;
  parallel_for(count, workers, [&](int, size_t task) {
    Prepared<std::invoke_result_t<Prepare, size_t>> prepared([&] { return prepare(task); });
    std::unique_lock lock(mutex);
    turn_changed.wait(lock, [&] { return turn == task; });
    // The others wake when the lock is released, also by an exception.
    ++turn;
    turn_changed.notify_all();
    if (has_failed) return;
    has_failed = true;
    use(task, prepared);
    has_failed = false;
  });
}

}  // namespace shardkit
