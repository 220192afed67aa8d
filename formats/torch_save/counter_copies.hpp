/// Stating the counters that each rank's torch.save file holds, where they are no entries.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "formats/torch_save/importer.hpp"

namespace shardkit::torch_save {

/// One of these serves all the files of a part.
class CounterCopies {
 public:
  explicit CounterCopies(StateDictBuilder& builder) : builder_(builder) {}

  /// States that `value` is the file's copy of `counter`, and returns its number. It does neither
  /// unless the value is a number or a sound tensor of one element.
  std::optional<double> add(Importer& importer, std::string counter, pickle::Value value);

  /// Adds each value in the file's dicts whose key counts the job's steps. The counters' names
  /// start with `prefix`, which the files of one series share.
  void add_all(Importer& importer, const std::string& prefix);

  /// The number that add() would return, without stating it.
  [[nodiscard]] std::optional<double> number_of(Archive& archive, pickle::Value value);

 private:
  void add_within(Importer& importer, const std::string& key, pickle::Value value, int depth);

  StateDictBuilder& builder_;
  /// The numbers that have been read, by their dtype and CRC. The ranks mostly agree, so this
  /// spares a request for each.
  std::map<std::pair<DType, uint32_t>, double> known_;
};

}  // namespace shardkit::torch_save
