/// A model's parameters in the order in which Megatron lists them, by megatron-order.json.
#pragma once

#include <span>
#include <vector>

#include "lib/base/json.hpp"
#include "lib/state_dict/entry.hpp"

namespace shardkit::megatron {

/// What is one parameter to a job without TP: a weight, or one layer's or one expert's part of it.
struct Parameter {
  const Entry* weight = nullptr;
  std::vector<uint32_t> chunks;  ///< In the order of their offsets.
  int64_t expert = 0;
  int64_t expert_count = 0;  ///< 0 unless it is an expert's.
};

using Parameters = std::vector<Parameter>;

struct ModelOrder {
  Parameters first;
  std::vector<Parameters> layers;
  Parameters last;
};

/// One way in which Megatron may have ordered a layer.
struct LayerOrder {
  const Json* row = nullptr;
  bool is_stated = false;  ///< The job's settings say that it had this one.
};

/// The orders, with a stated one first. Throws Error if some setting rules them all out.
[[nodiscard]] std::vector<LayerOrder> layer_orders_for(const Json& settings);

/// `tensors` are all but the optimizer's, and their chunks tile them. Throws Error if the order
/// does not know one, or if its chunks are not those that Megatron saves.
[[nodiscard]] ModelOrder order_parameters(std::span<const Entry* const> tensors, LayerOrder order,
                                          bool has_pipeline);

}  // namespace shardkit::megatron
