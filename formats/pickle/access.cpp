#include "formats/pickle/access.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <unordered_map>

#include "lib/base/bytes.hpp"
#include "lib/base/position_index.hpp"
#include "lib/base/sha256.hpp"
#include "lib/base/text.hpp"

namespace shardkit::pickle {
namespace {

[[noreturn]] void throw_missing(Value value, std::string_view name) {
  throw_damage("its pickle has {} with no {}", describe_kind(value), quote(name));
}

const char* kind_in_words(Kind kind) {
  switch (kind) {
    case Kind::none: return "None";
    case Kind::boolean: return "a bool";
    case Kind::integer: return "an int";
    case Kind::real: return "a float";
    case Kind::text: return "a str";
    case Kind::bytes: return "bytes";
    case Kind::bytearray: return "a bytearray";
    case Kind::big_integer: return "a huge int";
    case Kind::tuple: return "a tuple";
    case Kind::list: return "a list";
    case Kind::dict: return "a dict";
    case Kind::set: return "a set";
    case Kind::frozenset: return "a frozenset";
    case Kind::global: return "a class";
    case Kind::persistent: return "a storage";
    case Kind::token:
    case Kind::opcodes:
    case Kind::call:
    case Kind::instance: break;
  }
  return "an object";
}

/// The node of a dict, or of the dict that an object was filled with; else null.
Node* mapping_node(Value value) {
  if (value.is(Kind::dict)) return &value.node();
  if (!value.is_object()) return nullptr;
  const Value filled = value.part(ObjectPart::dict_items);
  return filled.is(Kind::dict) ? &filled.node() : nullptr;
}

/// A search is long if it goes past this many of a dict's items, each a key with its value.
constexpr size_t kShortSearchItems = 1024;

/// Many objects of a hostile pickle can share one huge dict, and a search of all of it for each of
/// them would take quadratic time.
void count_long_search(Node& dict) {
  constexpr int kMostLongSearches = 1024;
  // Atomic, so that threads which only read a document can still share it.
  const std::atomic_ref searches(dict.long_searches);
  if (searches.load() >= kMostLongSearches) {
    throw_damage(Code::limit, "a dict of {} items is searched past the limit of {} times",
                 dict.items.size() / 2, kMostLongSearches);
  }
  ++searches;
}

/// A copy whose items can be changed without changing those of `mapping`.
Value copy_mapping(Document& document, Value mapping) {
  const Value copy = document.copy(mapping);
  if (mapping.is_object() && mapping_node(mapping) != nullptr) {
    copy.set_part(ObjectPart::dict_items, document.copy(mapping.part(ObjectPart::dict_items)));
  }
  return copy;
}

/// A copy whose attributes can be changed without changing those of `state`.
Value copy_state(Document& document, Value state) {
  const Value copy = copy_mapping(document, state);
  if (state.is(Kind::tuple)) {
    for (Value& dict : copy.items()) dict = copy_mapping(document, dict);
  }
  return copy;
}

class Fingerprinter {
 public:
  explicit Fingerprinter(std::function<std::string(Value)> digest_persistent)
      : digest_persistent_(std::move(digest_persistent)) {}

  std::string fingerprint_of(Value value, int depth) {
    require_nesting(depth);
    std::string tag(1, static_cast<char>(value.kind()));
    if (value.is(Kind::none)) return tag;
    if (!value.has_node() && !value.has_bytes()) {
      append(tag, value.is(Kind::real) ? std::bit_cast<int64_t>(value.real()) : value.integer());
      return tag;
    }
    if (value.has_bytes() && value.bytes().size() < kShortBytes) return tag.append(value.bytes());
    const void* identity =
        value.has_node() ? static_cast<const void*>(&value.node()) : value.bytes().data();
    // A node that is met again inside itself stands for "a cycle".
    const auto [known, is_new] = known_.emplace(identity, "cycle");
    if (!is_new) return known->second;
    std::string result = tag + digest(value, depth);
    known_[identity] = result;
    return result;
  }

 private:
  static constexpr size_t kShortBytes = 64;

  std::string digest(Value value, int depth) {
    if (value.has_bytes()) return digest_of({std::string(value.bytes())});
    if (value.is(Kind::global)) return digest_of({full_name(value)});
    if (value.is(Kind::persistent)) return digest_persistent_(value.items()[0]);
    const bool spells_set = value.is(Kind::call) &&
                            (value.name() == "set" || value.name() == "frozenset") &&
                            value.arguments().size() == 1 && value.arguments()[0].is(Kind::list);
    if (spells_set) return digest_set(value.arguments()[0], depth);
    const bool unordered = value.is(Kind::dict) || value.is(Kind::set) || value.is(Kind::frozenset);
    return digest_items(value, unordered, depth);
  }

  /// The digest of the set that is made from `list`. It is kept, since many sets may be made from
  /// one list.
  std::string digest_set(Value list, int depth) {
    const auto [known, is_new] = known_sets_.emplace(&list.node(), "cycle");
    if (!is_new) return known->second;
    std::string result = digest_items(list, /*unordered=*/true, depth);
    known_sets_[&list.node()] = result;
    return result;
  }

  std::string digest_items(Value value, bool unordered, int depth) {
    std::vector<std::string> parts;
    for (size_t i = 0; i < value.items().size(); ++i) {
      // A dict's key and its value make one part, so that sorting keeps them together.
      if (!value.is(Kind::dict) || i % 2 == 0) parts.emplace_back();
      const std::string part = fingerprint_of(value.items()[i], depth + 1);
      append_sized(parts.back(), part);
    }
    if (unordered) std::sort(parts.begin(), parts.end());
    return digest_of(parts);
  }

  static std::string digest_of(const std::vector<std::string>& parts) {
    Sha256 hash;
    for (const std::string& part : parts) hash.add(part);
    return hash.finish();
  }

  std::function<std::string(Value)> digest_persistent_;
  std::unordered_map<const void*, std::string> known_;
  std::unordered_map<const Node*, std::string> known_sets_;
};

}  // namespace

Values* mapping_items(Value value) {
  Node* dict = mapping_node(value);
  return dict != nullptr ? &dict->items : nullptr;
}

Value* find_item(Value mapping, std::string_view key) {
  Node* dict = mapping_node(mapping);
  if (dict == nullptr) return nullptr;
  Values& items = dict->items;
  for (size_t i = 0; i < items.size(); i += 2) {
    if (i == 2 * kShortSearchItems) count_long_search(*dict);
    if (items[i].is(Kind::text) && items[i].text() == key) return &items[i + 1];
  }
  return nullptr;
}

Value get_item(Value mapping, std::string_view key) {
  const Value* found = find_item(mapping, key);
  if (found == nullptr) throw_missing(mapping, key);
  return *found;
}

std::array<Value, 2> state_dicts(Value state) {
  if (state.is(Kind::tuple) && state.items().size() == 2) {
    return {state.items()[0], state.items()[1]};
  }
  return {state, Value()};
}

Value* find_attribute(Value object, std::string_view name) {
  if (!object.is_object()) return nullptr;
  for (const Value& dict : state_dicts(object.part(ObjectPart::state))) {
    if (Value* found = find_item(dict, name)) return found;
  }
  return nullptr;
}

Value get_attribute(Value object, std::string_view name) {
  const Value* found = find_attribute(object, name);
  if (found == nullptr) throw_missing(object, name);
  return *found;
}

std::optional<Value> find_field(Value object, std::string_view name, size_t position) {
  if (const Value* found = find_attribute(object, name)) return *found;
  if (object.is_object() && position < object.arguments().size()) {
    return object.arguments()[position];
  }
  return std::nullopt;
}

Value get_field(Value object, std::string_view name, size_t position) {
  const std::optional<Value> found = find_field(object, name, position);
  if (!found) throw_missing(object, name);
  return *found;
}

Value state_with(Document& document, Value state, std::string_view name, Value value) {
  const Value changed = copy_state(document, state);
  for (const Value& dict : state_dicts(changed)) {
    if (Value* found = find_item(dict, name)) {
      *found = value;
      return changed;
    }
  }
  throw_missing(state, name);
}

Value object_with(Document& document, Value object, std::string_view name, Value value) {
  const Value changed = document.copy(object);
  changed.set_part(ObjectPart::state,
                   state_with(document, object.part(ObjectPart::state), name, value));
  return changed;
}

Value object_without(Document& document, Value object, std::string_view name) {
  const Value state = copy_state(document, object.part(ObjectPart::state));
  for (const Value& dict : state_dicts(state)) {
    const Value* found = find_item(dict, name);
    if (found == nullptr) continue;
    Values& items = *mapping_items(dict);
    const auto value = items.begin() + (found - items.data());
    items.erase(value - 1, value + 1);
  }
  const Value changed = document.copy(object);
  changed.set_part(ObjectPart::state, state);
  return changed;
}

std::optional<std::string> as_bytes(Value value, size_t most_bytes) {
  if (value.is(Kind::bytes) || value.is(Kind::bytearray)) {
    return std::string(value.bytes().substr(0, most_bytes));
  }
  if (!value.is(Kind::call) || value.module() != "_codecs" || value.name() != "encode" ||
      value.arguments().empty() || !value.arguments()[0].is(Kind::text)) {
    return std::nullopt;
  }
  const std::string_view text = value.arguments()[0].text();
  std::string bytes;
  // Each byte is spelled as a Latin-1 character, which takes one or two bytes of UTF-8.
  for (size_t i = 0; i < text.size() && bytes.size() < most_bytes;) {
    const auto lead = static_cast<unsigned char>(text[i]);
    const bool is_pair = lead >= 0x80 && i + 1 < text.size();
    bytes += static_cast<char>(is_pair ? (lead << 6) | (text[i + 1] & 0x3f) : lead);
    i += is_pair ? 2 : 1;
  }
  return bytes;
}

Shape to_shape(Value value) {
  const std::span<const Value> sizes = shape_items(value);
  Shape shape(sizes.size());
  for (size_t dim = 0; dim < sizes.size(); ++dim) shape[dim] = sizes[dim].integer();
  return shape;
}

void for_each_persistent(Value root, WorkBudget& budget,
                         const std::function<void(Value id)>& visit) {
  AddressIndex seen;
  std::vector<Value> pending{root};
  while (!pending.empty()) {
    const Value value = pending.back();
    pending.pop_back();
    if (!value.has_node()) continue;
    const bool is_new = seen.add(&value.node());
    if (!is_new) continue;
    budget.spend(value.items().size() + 1);
    if (!value.is(Kind::persistent)) {
      std::copy_if(value.items().rbegin(), value.items().rend(), std::back_inserter(pending),
                   [](Value item) { return item.has_node(); });
      continue;
    }
    // Several persistent nodes can hold the same id.
    const Value id = value.items()[0];
    const bool is_new_id = !id.has_node() || seen.add(&id.node());
    if (is_new_id) visit(id);
  }
}

std::string full_name(Value value) {
  if (value.name().empty()) return "object";
  const std::string_view module = value.module() == "__builtin__" ? "builtins" : value.module();
  std::string name;
  name.reserve(module.size() + 1 + value.name().size());
  name.append(module).append(".").append(value.name());
  return name;
}

std::string describe_kind(Value value) {
  if (value.is_object()) return "a " + printable(shorten(full_name(value), 100));
  return kind_in_words(value.kind());
}

void Value::throw_wrong_kind(const char* wanted) const {
  throw_damage("its pickle has {} where {} belongs", describe_kind(*this), wanted);
}

std::string fingerprint(Value root, const std::function<std::string(Value id)>& digest_persistent) {
  return Fingerprinter(digest_persistent).fingerprint_of(root, 0);
}

std::function<std::string(Value root)> make_fingerprinter(
    std::function<std::string(Value id)> digest_persistent) {
  return [all = Fingerprinter(std::move(digest_persistent))](Value root) mutable {
    return all.fingerprint_of(root, 0);
  };
}

}  // namespace shardkit::pickle
