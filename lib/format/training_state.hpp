/// Telling a model's weights from the rest of a state dict. An output that holds only a model
/// leaves training state out by its nature, but must not lose a weight in silence.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "lib/base/runtime.hpp"
#include "lib/state_dict/state_dict.hpp"

namespace shardkit {

/// Knows the state that only serves to resume a job, by an entry's role or by the names in its key.
/// The profiles are asked about each name only once.
class TrainingState {
 public:
  [[nodiscard]] bool has(const Entry& entry);
  [[nodiscard]] bool has_key(std::string_view key);

 private:
  std::unordered_map<std::string, bool> known_names_;
};

/// The keys of those `objects` that are no training state and have weights inside, such as a
/// module, a tuple of tensors or a sparse tensor. Reads their records, and throws DamagedError.
[[nodiscard]] std::vector<std::string> objects_with_weights(const StateDict& state_dict,
                                                            std::span<const Entry* const> objects,
                                                            const Runtime& runtime);

}  // namespace shardkit
