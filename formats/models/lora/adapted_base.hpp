/// The base model's tensors, as an adapter names them.
#pragma once

#include <map>

#include "formats/hugging_face/base_model.hpp"
#include "formats/models/lora/adapter_state.hpp"
#include "lib/state_dict/builder.hpp"

namespace shardkit::models {

using TensorsByName = std::map<std::string, Entry, std::less<>>;

/// A job's class may have a head around the body that the base's files hold, or the other way
/// round. Then the names of one have the body's prefix, and those of the other do not.
struct BodyPrefix {
  std::string removed;
  std::string added;

  /// The name that `tensors` has, or would have, for one of the adapter's.
  [[nodiscard]] std::string name_in(const TensorsByName& tensors, const std::string& name) const;
};

struct AdaptedBase {
  /// Dequantized where that can be done. It is empty if the base is only a config.
  TensorsByName tensors;
  BodyPrefix prefix;
  /// What transformers renames as it loads, for an adapter that has the names of an older version.
  std::map<std::string, std::string> renamed;
  /// The starts of the base's names that differ in the adapter, with what it has for each.
  std::map<std::string, std::string> starts_in_adapter;

  /// The name that the base has, or would have, for one of the adapter's tensors.
  [[nodiscard]] std::string name_of(const std::string& name) const;
  /// The other way round, as far as the adapter's modules show it.
  [[nodiscard]] std::string name_in_adapter(const std::string& name) const;
};

/// Adds the storage of the base's weights to `builder`. Throws DamagedError if their index is
/// wrong.
[[nodiscard]] AdaptedBase adopt_base(const hugging_face::BaseModel& base, const AdapterState& state,
                                     const ModelRequest& request, StateDictBuilder& builder);

}  // namespace shardkit::models
