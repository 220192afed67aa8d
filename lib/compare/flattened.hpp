/// Lets two formats be compared when one keeps a dict as one object, and the other has a key for
/// each item of it.
#pragma once

#include <memory>
#include <optional>

#include "lib/read/record_reader.hpp"

namespace shardkit {

/// A state dict whose objects are flattened wherever another state dict holds them flattened.
class Flattened {
 public:
  /// `source` must outlive this object. An object that cannot be flattened stays as it is. Throws
  /// DamagedError if one that is to be flattened is damaged.
  Flattened(const StateDict& source, const StateDict& other, Runtime runtime);
  Flattened(const Flattened&) = delete;
  Flattened& operator=(const Flattened&) = delete;

  /// The result is valid only while this object lives, since some of its data may lie in this
  /// reader's scratch space.
  [[nodiscard]] const StateDict& state_dict() const { return result_ ? *result_ : original_; }

 private:
  const StateDict& original_;
  Runtime runtime_;
  std::optional<Source> source_;
  std::optional<RecordReader> reader_;
  std::optional<StateDict> result_;
};

/// Flattens `entry` into a state dict of its own, whose data may lie in the reader's scratch space.
/// Returns nothing if it cannot be flattened, and throws DamagedError if it is damaged.
[[nodiscard]] std::optional<StateDict> flatten_entry(const Entry& entry, RecordReader& reader);

}  // namespace shardkit
