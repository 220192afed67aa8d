#pragma once

#include <fmt/core.h>

#include <string>
#include <utility>

#include "shardkit/error.hpp"

namespace shardkit {

using std::int64_t;
using std::size_t;
using std::uint32_t;

/// Bytes that break their format. A parser throws it without knowing the key or the file; the
/// caller that knows them turns it into a Finding.
class Fault : public Error {
 public:
  /// An empty `code` leaves the choice to that caller.
  Fault(std::string code, const std::string& message) : Error(message), code_(std::move(code)) {}

  [[nodiscard]] std::string code_or(const char* fallback) const {
    return code_.empty() ? fallback : code_;
  }

 private:
  std::string code_;
};

/// Throws Error.
template <class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) {
  throw Error(fmt::format(format, std::forward<Args>(args)...));
}

/// Throws a Fault with a code of its own.
template <class... Args>
[[noreturn]] void fault(const char* code, fmt::format_string<Args...> format, Args&&... args) {
  throw Fault(code, fmt::format(format, std::forward<Args>(args)...));
}

/// Throws a Fault that the caller names.
template <class... Args>
[[noreturn]] void malformed(fmt::format_string<Args...> format, Args&&... args) {
  fault("", format, std::forward<Args>(args)...);
}

/// Throws Error: "cannot <action> <path>: <what errno says>".
[[noreturn]] void fail_errno(std::string_view action, std::string_view path);

}  // namespace shardkit
