/// One format keeps a dict as one object, and another as a key for each thing in it.
#pragma once

#include <memory>
#include <optional>

#include "lib/read/record_reader.hpp"

namespace shardkit {

/// A checkpoint in which the objects that another one holds flattened are flattened too.
class Flattened {
 public:
  /// `source` must outlive this. An object that cannot be flattened stays as it is. Throws
  /// DamagedError if one that is to be flattened is damaged.
  Flattened(const StateDict& source, const StateDict& other, Runtime runtime);
  Flattened(const Flattened&) = delete;
  Flattened& operator=(const Flattened&) = delete;

  /// It is valid while this lives, since some of its data may lie in this reader's scratch space.
  [[nodiscard]] const StateDict& state_dict() const { return result_ ? *result_ : original_; }

 private:
  /// A checkpoint of just the parts of `entry`.
  std::optional<StateDict> parts_of(const Entry& entry);

  const StateDict& original_;
  Runtime runtime_;
  std::optional<Source> source_;
  std::optional<RecordReader> reader_;
  std::optional<StateDict> result_;
};

}  // namespace shardkit
