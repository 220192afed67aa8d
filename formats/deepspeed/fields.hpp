/// Reading and making the values in DeepSpeed's pickles.
#pragma once

#include <string>
#include <vector>

#include "formats/pickle/access.hpp"
#include "formats/torch_save/tensor_pickle.hpp"

namespace shardkit::deepspeed {

/// What a parameter or a piece of an array counts for in a file's WorkBudget.
constexpr size_t kItemCost = 256;

/// Visits the keys and values of a mapping, and nothing of any other value.
template <class Visit>
void for_each_item(pickle::Value mapping, const Visit& visit) {
  const std::vector<pickle::Value>* items = pickle::mapping_items(mapping);
  for (size_t i = 0; items != nullptr && i < items->size(); i += 2) {
    visit((*items)[i], (*items)[i + 1]);
  }
}

[[nodiscard]] pickle::Value item_or_none(pickle::Value mapping, std::string_view key);

/// Whether Python would take it for false.
[[nodiscard]] bool is_falsy(pickle::Value value);

/// Throws Fault unless the value is a plain tensor that is not quantized.
[[nodiscard]] torch_save::PlainTensor require_tensor(pickle::Value value);

/// The states of the groups, as the optimizer's own state dict numbers them. Those that it lacks
/// are None.
[[nodiscard]] std::vector<pickle::Value> states_by_group(pickle::Value inner, size_t group_count);

/// Does nothing if the mapping lacks the key, as those of other versions may.
void replace_item(pickle::Value mapping, std::string_view key, pickle::Value value);

/// `items` are key, value, key, value, ...
[[nodiscard]] pickle::Value ordered_dict(pickle::Document& document,
                                         std::vector<pickle::Value> items);

}  // namespace shardkit::deepspeed
