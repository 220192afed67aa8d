/// The common state: the dict in which Megatron saves all that is not sharded. Since Megatron-Core
/// 0.19 it is an entry, and before that it was a file beside the index.
#pragma once

#include <map>
#include <memory>
#include <span>
#include <vector>

#include "formats/torch_save/archive.hpp"
#include "formats/torch_save/record_edits.hpp"
#include "lib/state_dict/builder.hpp"

namespace shardkit::megatron {

constexpr const char* kCommonKey = "common_state/shard_0_1";
constexpr const char* kCommonFile = "common.pt";

using SavedObject = std::unique_ptr<torch_save::Archive>;

/// Reads the objects into memory, and checks their CRCs. Throws Error if one cannot be read.
[[nodiscard]] std::vector<SavedObject> read_objects(const StateDict& state_dict,
                                                    std::span<const Entry* const> entries,
                                                    int threads);

/// The value that an entry's object stands for, which Megatron saves in a list of one.
[[nodiscard]] inline pickle::Value value_of(const torch_save::Archive& object) {
  return object.root().sequence(1)[0];
}

/// The common state of one part, which may be changed and then stored in place of the old one.
class CommonState {
 public:
  /// Throws Error if the part has none, or it cannot be read.
  explicit CommonState(const StateDict& state_dict);

  [[nodiscard]] pickle::Value dict() const { return dict_; }
  [[nodiscard]] pickle::Document& document() { return archive_->document(); }

  /// Gives a dict an item, in place of any that it has under this key.
  void set(pickle::Value dict, std::string_view key, pickle::Value value);
  static void erase(pickle::Value dict, std::string_view key);

  /// Returns the object's value, which may then be put into this state, tensors and all.
  pickle::Value adopt(SavedObject object);

  /// The bytes that torch.save would give for the state as it is now.
  [[nodiscard]] std::shared_ptr<const Readable> pack();

 private:
  SavedObject archive_;
  pickle::Value dict_;
  std::vector<SavedObject> adopted_;
  torch_save::OtherStorages adopted_storages_;
};

/// Makes what CommonState::pack() gave the common state of the builder's part.
void replace_common_state(StateDictBuilder& builder, std::shared_ptr<const Readable> packed);

}  // namespace shardkit::megatron
