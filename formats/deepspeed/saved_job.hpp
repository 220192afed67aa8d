/// The job that saved a ZeRO checkpoint: what the reader learns of it for the writer, the names of
/// its files, and how to read and make the values in their pickles.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "formats/pickle/access.hpp"
#include "formats/torch_save/tensor_pickle.hpp"
#include "lib/state_dict/path.hpp"
#include "lib/state_dict/state_dict.hpp"

namespace shardkit::deepspeed {

struct Param {
  std::string name;
  Shape shape;
  /// The dtype that the job computes in, if the module has the parameter under this name.
  std::optional<DType> working_dtype;

  [[nodiscard]] int64_t size() const { return volume(shape); }
};

/// Parameters that lie in one flat array: an optimizer's group, or under stage 3 a sub-group.
struct FlatGroup {
  std::vector<Param> params;  ///< In the order in which they are stored.
  /// How many elements follow each parameter, for alignment. It may be empty.
  std::vector<int64_t> gaps;
  /// The names of the optimizer's states that have a value for each element.
  std::vector<std::string> states;
  int64_t length_on_rank_0 = 0;
  bool has_step = false;       ///< Whether the optimizer's state counts its steps.
  std::optional<double> step;  ///< That count, if it is a sound number.
};

struct SavedJob final : FormatExtras {
  int64_t stage = 2;
  int world_size = 1;
  bool is_bf16 = false;  ///< Whether the optimizer files' names start with "bf16_".
  /// Before DeepSpeed 0.20, a Ulysses job has rank R's place in its sequence-parallel group, which
  /// is R modulo this size, as the mp_rank in that rank's file names.
  int64_t sequence_ranks = 1;
  /// BF16_Optimizer stands in for stage 1's own when gradients are summed in float32.
  bool has_bf16_optimizer = false;
  std::vector<FlatGroup> groups;
  std::vector<Param> frozen;
  std::vector<std::string> module_keys;  ///< The keys of the module's state dict, in its order.
  /// The key of each tied name, and the key of the entry whose chunks it shares.
  std::vector<std::pair<std::string, std::string>> tied_keys;
  /// The module that has the class `fragment_address`, if any file names it.
  std::string fragment_module;
  size_t entry_count = 0;  ///< How many entries the reader made, before any selection.
  /// Why the files cannot be written for other ranks; empty if they can.
  std::string why_not_reshardable;

  [[nodiscard]] bool is_stage_3() const { return stage == 3; }
  /// Sets `why_not_reshardable`, unless there is a reason already.
  void forbid_reshard(std::string reason);

  [[nodiscard]] std::string optimizer_file(int rank) const;
  /// Under stage 3 each rank has a model file; under the others there is one for all.
  [[nodiscard]] std::string model_file(int rank) const;
};

struct OptimizerFile {
  bool is_bf16 = false;
  int64_t rank = 0;
};

/// Returns nothing if `name` is not that of an optimizer file.
[[nodiscard]] std::optional<OptimizerFile> parse_optimizer_file(std::string_view name);
[[nodiscard]] bool is_optimizer_file(const std::string& name);

[[nodiscard]] bool is_model_file(const std::string& name);

/// Whether a job writes a file of this name only under tensor, pipeline, expert or sequence
/// parallelism.
[[nodiscard]] bool shows_model_parallelism(const std::string& name);

/// SavedJob::sequence_ranks, as the names in the folder show it. Returns nothing if they are those
/// of a model-parallel job, in which each partition has a file for every mp_rank.
[[nodiscard]] std::optional<int64_t> find_sequence_ranks(const Folder& folder);

/// The path of the entry for a parameter's optimizer state, or for its weights if `state` is empty.
[[nodiscard]] NestingPath path_of(const std::string& param, const std::string& state = "");

/// What a parameter or a partition counts for in a file's WorkBudget.
constexpr size_t kItemCost = 256;

/// Visits the keys and values of a mapping, and nothing of any other value.
template <class Visit>
void for_each_item(pickle::Value mapping, const Visit& visit) {
  const pickle::Values* items = pickle::mapping_items(mapping);
  for (size_t i = 0; items != nullptr && i < items->size(); i += 2) {
    visit((*items)[i], (*items)[i + 1]);
  }
}

[[nodiscard]] pickle::Value item_or_none(pickle::Value mapping, std::string_view key);

/// Whether a top-level item is the engine's own state, or what the user passed as client_state.
[[nodiscard]] bool is_training_state(pickle::Value name);

/// Whether Python would take the value for false.
[[nodiscard]] bool is_falsy(pickle::Value value);

/// Returns the tensor. Throws Fault unless the value is a plain tensor that is not quantized.
[[nodiscard]] torch_save::PlainTensor require_tensor(pickle::Value value);

/// The state of each group in `inner`, the wrapped optimizer's state dict; None if it has none.
[[nodiscard]] pickle::Values states_by_group(pickle::Value inner, size_t group_count);

/// Sets an item if the mapping has it. Other versions of DeepSpeed may not save it.
void replace_item(pickle::Value mapping, std::string_view key, pickle::Value value);

/// Makes an OrderedDict from keys and values in turn.
[[nodiscard]] pickle::Value ordered_dict(pickle::Document& document, pickle::Values items);

}  // namespace shardkit::deepspeed
