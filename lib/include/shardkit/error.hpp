/// How the library reports trouble. It never prints and never exits.
#pragma once

#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "shardkit/types.hpp"

namespace shardkit {

enum class Severity : std::uint8_t { error, warning };

struct ByteRange {
  std::int64_t offset = 0;
  std::int64_t length = 0;
};

/// Damage in a checkpoint, or something about it that its user should know.
struct Finding {
  Severity severity = Severity::error;
  std::string code;                 ///< Stable, such as "truncated-file".
  std::optional<std::string> key;   ///< The empty string is a valid key.
  std::optional<std::string> file;  ///< Relative to the checkpoint, as its index spells it.
  std::string message;              ///< For people; the wording may change.
  std::optional<Box> region;        ///< The elements concerned.
  std::optional<ByteRange> bytes;   ///< The part of `file` concerned.
};

/// The work could not be done: a bad argument, a failed read or write, an unsupported format.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The work was refused because the checkpoint is damaged.
class DamagedError : public Error {
 public:
  /// `findings` holds at least one error.
  explicit DamagedError(std::vector<Finding> findings);

  [[nodiscard]] const std::vector<Finding>& findings() const { return findings_; }

 private:
  std::vector<Finding> findings_;
};

}  // namespace shardkit
