/// How the library stops a job. The choice of function decides the program's exit status: damage
/// becomes a finding and gives 1, and any other error gives 2.
#pragma once

#include <fmt/format.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "lib/base/codes.hpp"
#include "shardkit/error.hpp"

namespace shardkit {

using std::int64_t;
using std::size_t;
using std::uint32_t;

/// Bytes that break their format. A parser throws it without knowing the key or the file; the
/// caller that knows them turns it into a Finding.
class Fault : public Error {
 public:
  /// If `code` is empty, the caller that catches the Fault chooses one.
  Fault(std::optional<Code> code, const std::string& message) : Error(message), code_(code) {}

  [[nodiscard]] std::optional<Code> code() const { return code_; }
  [[nodiscard]] Code code_or(Code fallback) const { return code_.value_or(fallback); }

 private:
  std::optional<Code> code_;
};

/// A file has vanished or changed since it was listed.
class ChangedError : public IoError {
 public:
  using IoError::IoError;
};

/// Runs `work`, and returns the message of the Error with which it refused, if it did. An IoError
/// is thrown on, since a file that could not be read must not pass for one in an unknown format.
std::optional<std::string> refusal_of(const std::function<void()>& work);

/// The job cannot be done, and that proves nothing about the checkpoint: exit status 2.
template <class... Args>
[[noreturn]] void throw_cannot_run(fmt::format_string<Args...> format, Args&&... args) {
  throw Error(fmt::format(format, std::forward<Args>(args)...));
}

template <class Failure = IoError, class... Args>
[[noreturn]] void throw_io(fmt::format_string<Args...> format, Args&&... args) {
  throw Failure(fmt::format(format, std::forward<Args>(args)...));
}

/// As throw_io(), after a failed system call: "cannot <action> <path>: <what errno says>".
[[noreturn]] void throw_errno(std::string_view action, std::string_view path);

/// The checkpoint's bytes are wrong. The Fault becomes a finding with this code: exit status 1.
template <class... Args>
[[noreturn]] void throw_damage(Code code, fmt::format_string<Args...> format, Args&&... args) {
  throw Fault(code, fmt::format(format, std::forward<Args>(args)...));
}

/// Reports damage without a code, where only the caller knows whether the bytes are an index or a
/// record.
template <class... Args>
[[noreturn]] void throw_damage(fmt::format_string<Args...> format, Args&&... args) {
  throw Fault(std::nullopt, fmt::format(format, std::forward<Args>(args)...));
}

/// A value that a user may have typed is wrong. The caller catches the Fault, adds the file and the
/// rule, and gives up with exit status 2. Where a checkpoint held the value, it counts as damage.
template <class... Args>
[[noreturn]] void throw_invalid(fmt::format_string<Args...> format, Args&&... args) {
  throw Fault(std::nullopt, fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace shardkit
