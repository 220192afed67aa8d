/// Reading, changing and comparing decoded values in Python's terms.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "formats/pickle/value.hpp"
#include "lib/base/limits.hpp"

namespace shardkit::pickle {

/// The keys and values, in turn, of a dict or of an object that was filled like one; else null.
[[nodiscard]] Values* mapping_items(Value value);

/// The value of a mapping under a string key; null if there is none or it is no mapping.
/// The search is linear, so it throws a `limit` Fault if more than 1,024 searches of one dict go
/// past its first 1,024 items. So do the searches for attributes and fields below.
[[nodiscard]] Value* find_item(Value mapping, std::string_view key);
/// As find_item(), but throws Fault if the key is absent.
[[nodiscard]] Value get_item(Value mapping, std::string_view key);

/// The dicts in an object's state: one, or for a class with slots, two. Absent ones are None.
[[nodiscard]] std::array<Value, 2> state_dicts(Value state);

/// The value of an attribute; null if `object` is no object or has no such attribute.
[[nodiscard]] Value* find_attribute(Value object, std::string_view name);
/// As find_attribute(), but throws Fault if the attribute is absent.
[[nodiscard]] Value get_attribute(Value object, std::string_view name);

/// A dataclass field, whether it was pickled as an attribute or as the call's `position`th
/// argument.
[[nodiscard]] std::optional<Value> find_field(Value object, std::string_view name, size_t position);
/// As find_field(), but throws Fault if the field is absent.
[[nodiscard]] Value get_field(Value object, std::string_view name, size_t position);

/// A copy of a state, or of an object, in which an existing attribute has another value.
[[nodiscard]] Value state_with(Document& document, Value state, std::string_view name, Value value);
[[nodiscard]] Value object_with(Document& document, Value object, std::string_view name,
                                Value value);

/// A copy of an object that lacks the attribute.
[[nodiscard]] Value object_without(Document& document, Value object, std::string_view name);

/// The bytes that `value` stands for, which protocol 2 spells as a call; at most `most_bytes`.
[[nodiscard]] std::optional<std::string> as_bytes(Value value, size_t most_bytes);

/// The integers of a tuple, a list or a torch.Size; no more than a tensor may have dims.
[[nodiscard]] inline std::span<const Value> shape_items(Value value) {
  if (value.is_object() && value.is_named("Size")) {
    if (value.arguments().empty()) return {};
    value = value.arguments()[0];
  }
  require_ndim(value.sequence().size());
  return value.items();
}
[[nodiscard]] Shape to_shape(Value value);

/// Visits each persistent id that `root` reaches, once. Each value on the way costs one of
/// `budget`.
void for_each_persistent(Value root, WorkBudget& budget,
                         const std::function<void(Value id)>& visit);

/// Spells a global, or an object's class, as "module.name", with Python 3's name for the builtins.
[[nodiscard]] std::string full_name(Value value);

/// Names the value's type for a message, as in "a dict" or "a torch.Size".
[[nodiscard]] std::string describe_kind(Value value);

/// A digest that is equal for equal values, whatever their sharing and the order of their dicts
/// and sets. Each node is visited once. `digest_persistent` gives the digest of what an id stands
/// for.
[[nodiscard]] std::string fingerprint(
    Value root, const std::function<std::string(Value id)>& digest_persistent);

/// Does what fingerprint() does for many values of one document, and visits what they share once.
[[nodiscard]] std::function<std::string(Value root)> make_fingerprinter(
    std::function<std::string(Value id)> digest_persistent);

}  // namespace shardkit::pickle
