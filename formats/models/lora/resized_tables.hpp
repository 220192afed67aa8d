/// A job that adds tokens changes its embedding and head, even if it then leaves them frozen. PEFT
/// saves them with the adapter in that case alone, and servers take no adapter that has them.
#pragma once

#include "formats/models/lora/adapter_state.hpp"

namespace shardkit::models {

class ResizedTables {
 public:
  ResizedTables(const AdapterState& state, std::span<const DataFile> own_files);

  /// Whether the tensor has a row or a value for each token, and something shows that the base has
  /// another number of tokens.
  [[nodiscard]] bool has(const PeftTensor& tensor) const;

 private:
  std::optional<int64_t> token_count_;  ///< The job's, if it is not the base's.
};

}  // namespace shardkit::models
