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
  /// Flattens `entry` into a state dict of its own.
  std::optional<StateDict> parts_of(const Entry& entry);

  const StateDict& original_;
  Runtime runtime_;
  std::optional<Source> source_;
  std::optional<RecordReader> reader_;
  std::optional<StateDict> result_;
};

}  // namespace shardkit
