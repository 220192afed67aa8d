/// The keys that PEFT gives the tensors of a model with LoRA, in a job's state and in its own
/// files.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace shardkit::models {

/// What PEFT puts before the names that the model has in memory.
constexpr std::string_view kPeftPrefix = "base_model.model.";

enum class LoraTensor : std::uint8_t {
  plain,       ///< The key shows nothing of PEFT.
  a,           ///< The factor of shape [rank, in].
  b,           ///< The factor of shape [out, rank].
  magnitude,   ///< DoRA's length for each output.
  base_layer,  ///< A tensor of the layer that is adapted.
  saved,       ///< A tensor of the trained copy of one of `modules_to_save`.
  original,    ///< A tensor of the module that such a copy replaces.
  other,       ///< Any further tensor of an adapter, such as the bias of B.
};

struct LoraKey {
  LoraTensor tensor = LoraTensor::plain;
  /// All that comes before PEFT's own words, with any prefix that the key had.
  std::string module;
  /// The adapter's name, such as "default". PEFT's files have none.
  std::string adapter;
  /// The key without the adapter's name, as PEFT's files have it.
  std::string saved_key;
  /// The key in the model without PEFT. It is empty for a tensor that only the adapter has.
  std::string model_key;
  bool is_of_embedding = false;  ///< For a factor.

  [[nodiscard]] bool is_factor() const {
    return tensor == LoraTensor::a || tensor == LoraTensor::b;
  }
};

/// Takes any key. Remove kPeftPrefix first, to get modules that an AdapterConfig can match.
[[nodiscard]] LoraKey parse_lora_key(const std::string& key);

/// PEFT wraps a module once for each of its `target_parameters`, and each wrapper calls what it
/// holds "base_layer".
[[nodiscard]] std::string without_base_layers(const std::string& name);

}  // namespace shardkit::models
