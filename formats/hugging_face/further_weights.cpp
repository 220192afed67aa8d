#include "formats/hugging_face/further_weights.hpp"

#include "formats/pickle/value_text.hpp"
#include "formats/torch_save/nesting.hpp"
#include "lib/format/entry_roles.hpp"
#include "lib/format/frameworks.hpp"
#include "lib/format/registry.hpp"
#include "lib/format/training_state.hpp"
#include "lib/read/previews.hpp"

namespace shardkit::hugging_face {
namespace {

/// The last three names of a key. A copy of a model shares them, under whatever prefix it was
/// saved.
std::string_view end_of_key(std::string_view key) {
  size_t dot = key.size();
  for (int names = 0; names < 3; ++names) {
    dot = dot == 0 ? key.npos : key.rfind('.', dot - 1);
    if (dot == key.npos) return key;
  }
  return key.substr(dot + 1);
}

bool holds_secret(pickle::Value root) {
  constexpr size_t kMostBytes = 16 * kMiB;
  // A tensor's pickle has strings too, and its key may well have the word "token".
  const auto without_tensors = [](pickle::Value value) {
    return torch_save::as_plain_tensor(value) ? std::optional<std::string>("") : std::nullopt;
  };
  return pickle::to_masked_repr(root, "", kMostBytes, without_tensors).find(kSecretMask) !=
         std::string::npos;
}

}  // namespace

bool has_name_of_weights(const std::string& name) {
  return registry().names_whole_file(name) ||
         frameworks().says(Named::other_weights, name) != nullptr;
}

WeightsContents FurtherWeights::look_into(const DataFile& file) {
  WeightsContents contents;
  if (file.name.ends_with(".safetensors")) return contents;
  // A file that is no archive, or a damaged one, keeps the answers of the doubt.
  refusal_of([&] {
    torch_save::Archive archive(file.content);
    contents.has_secret = holds_secret(archive.root());
    contents.may_have_weights =
        std::ranges::any_of(archive.globals(), torch_save::names_float_type);
    bool has_parameter = false;
    for (const torch_save::Leaf& leaf : torch_save::flatten(archive.root(), {}, archive.budget())) {
      const std::string key = join_path(leaf.path);
      if (!torch_save::as_plain_tensor(leaf.value) || model_has(key)) return;
      has_parameter |= ends_like_a_parameter(key);
    }
    // A moving average may be saved under other keys than the model's.
    contents.is_further_module = has_parameter && !Name(file.name).has_word("ema");
  });
  return contents;
}

bool FurtherWeights::model_has(std::string_view key) {
  if (key_ends_.empty()) {
    for (const Entry& entry : model_.entries()) {
      key_ends_.insert({end_of_key(entry.key), end_of_key(entry.stored_key())});
    }
  }
  return key_ends_.contains(end_of_key(key));
}

}  // namespace shardkit::hugging_face
