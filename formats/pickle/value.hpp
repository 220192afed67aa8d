/// A pickle as data. Nothing in it is ever called: an object stays a note of how Python would make
/// it.
#pragma once

#include <forward_list>
#include <memory_resource>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "formats/pickle/node_memory.hpp"
#include "lib/base/bytes.hpp"

/// Inlines all that a hot function calls. With header-only fmt that would take in the whole of fmt
/// at every error message, and the compiler would not finish.
#ifdef FMT_HEADER_ONLY
#define SHARDKIT_INLINE_CALLS
#else
#define SHARDKIT_INLINE_CALLS [[gnu::flatten]]
#endif

namespace shardkit::pickle {

/// The order matters: has_bytes(), has_node() and is_object() each test for a range of these.
enum class Kind : std::uint32_t {
  none,
  boolean,
  integer,
  real,
  token,  ///< A number that a Condenser put in place of an object.
  // These point to bytes.
  text,
  bytes,
  bytearray,
  big_integer,  ///< Little-endian two's complement.
  opcodes,      ///< Opcodes that the encoder writes as they are. The decoder never makes these.
  // These point to a node.
  tuple,
  list,
  dict,  ///< The items are key, value, key, value, ...
  set,
  frozenset,
  global,      ///< The items are the module and the name.
  persistent,  ///< The one item is the persistent id.
  call,        ///< Made by REDUCE. ObjectPart numbers the items.
  instance,    ///< Made by NEWOBJ or NEWOBJ_EX, with the same items as a call.
};

/// The items of a call or an instance. Those after `arguments` may be None or left out.
enum class ObjectPart : std::uint8_t {
  callee,
  arguments,
  state,
  list_items,
  dict_items,
  keywords,
  state_setter,  ///< The function that gives the object its state, in place of BUILD.
};

class Value;

/// The items of a node lie in the memory of its Document. Any other list is an ordinary one.
using Values = std::pmr::vector<Value>;

struct Node {
  Values items;
  /// True if the node can be reached from more than one place, or may come to be.
  bool shared = false;
  /// How many times find_item() has had to search far into this dict.
  std::uint16_t long_searches = 0;
};
static_assert(sizeof(Node) == sizeof(Values) + alignof(Node),
              "the small members of a Node must share one word");

/// A handle to a decoded value, valid while its Document lives. Each accessor throws Fault if the
/// value is of another kind.
class Value {
 public:
  Value() = default;
  Value(Kind kind, int64_t number) : kind_(kind), integer_(number) {}
  Value(Kind kind, std::string_view bytes)
      : kind_(kind), size_(static_cast<uint32_t>(bytes.size())), bytes_(bytes.data()) {}
  Value(Kind kind, Node* node) : kind_(kind), node_(node) {}
  explicit Value(double number) : kind_(Kind::real), real_(number) {}

  [[nodiscard]] Kind kind() const { return kind_; }
  [[nodiscard]] bool is(Kind kind) const { return kind_ == kind; }
  [[nodiscard]] bool has_bytes() const { return kind_ >= Kind::text && kind_ < Kind::tuple; }
  [[nodiscard]] bool has_node() const { return kind_ >= Kind::tuple; }
  [[nodiscard]] bool is_sequence() const { return is(Kind::tuple) || is(Kind::list); }
  [[nodiscard]] bool is_object() const { return kind_ >= Kind::call; }

  /// The number in an integer, a boolean or a token.
  [[nodiscard]] int64_t integer() const {
    require(kind_ == Kind::integer || kind_ == Kind::boolean || kind_ == Kind::token, "an integer");
    return integer_;
  }
  [[nodiscard]] double real() const {
    require(is(Kind::real), "a float");
    return real_;
  }
  [[nodiscard]] std::string_view text() const {
    require(is(Kind::text), "a string");
    return bytes();
  }
  [[nodiscard]] std::string_view bytes() const {
    require(has_bytes(), "bytes");
    return {bytes_, size_};
  }
  [[nodiscard]] Node& node() const {
    require(has_node(), "a container");
    return *node_;
  }
  [[nodiscard]] Values& items() const { return node().items; }

  /// The items of a tuple or list, of which there are at least `least`.
  [[nodiscard]] Values& sequence(size_t least = 0) const {
    require(is_sequence(), "a tuple or list");
    require(node_->items.size() >= least, "a longer tuple or list");
    return node_->items;
  }

  /// One item of a call or an instance; None if it is absent.
  [[nodiscard]] Value part(ObjectPart which) const {
    require(is_object(), "an object");
    const auto index = static_cast<size_t>(which);
    return index < node_->items.size() ? node_->items[index] : Value();
  }
  void set_part(ObjectPart which, Value value) const {
    require(is_object(), "an object");
    const auto index = static_cast<size_t>(which);
    if (index >= node_->items.size()) node_->items.resize(index + 1);
    node_->items[index] = value;
  }
  [[nodiscard]] Values& arguments(size_t least = 0) const {
    return part(ObjectPart::arguments).sequence(least);
  }

  /// The module and the name of a global, or of the global that makes an object. Both are empty for
  /// any other value.
  [[nodiscard]] std::string_view module() const { return global_part(kModuleItem); }
  [[nodiscard]] std::string_view name() const { return global_part(kNameItem); }

  /// Whether this is the string `literal`. Unlike text(), it takes a value of any kind.
  template <size_t kSize>
  [[nodiscard]] bool is_text(const char (&literal)[kSize]) const {
    return is(Kind::text) && size_ == kSize - 1 && same_chars<kSize - 1>(bytes_, literal);
  }
  /// Whether name() is `literal`.
  template <size_t kSize>
  [[nodiscard]] bool is_named(const char (&literal)[kSize]) const {
    const Value& global = callee_or_self();
    return global.is(Kind::global) && global.node_->items[kNameItem].is_text(literal);
  }

 private:
  // The items of a global.
  static constexpr size_t kModuleItem = 0;
  static constexpr size_t kNameItem = 1;

  void require(bool holds, const char* wanted) const {
    if (!holds) [[unlikely]] {
      throw_wrong_kind(wanted);
    }
  }
  /// Defined in access.cpp, beside the words for the kinds.
  [[noreturn, gnu::noinline]] void throw_wrong_kind(const char* wanted) const;

  [[nodiscard]] const Value& callee_or_self() const {
    return is_object() ? node_->items[static_cast<size_t>(ObjectPart::callee)] : *this;
  }
  [[nodiscard]] std::string_view global_part(size_t index) const {
    const Value& global = callee_or_self();
    return global.is(Kind::global) ? global.node_->items[index].bytes() : std::string_view();
  }

  Kind kind_ = Kind::none;
  uint32_t size_ = 0;
  union {
    int64_t integer_ = 0;
    double real_;
    const char* bytes_;
    Node* node_;
  };
};

[[nodiscard]] inline Value integer(int64_t number) { return {Kind::integer, number}; }

/// Owns nodes. Decoded strings point into the pickle's bytes, which keep() can own too.
/// Nodes are freed together, so a cycle cannot leak and deep nesting cannot overflow the stack.
class Document {
 public:
  Document() = default;
  Document(const Document&) = delete;
  Document& operator=(const Document&) = delete;

  /// Makes a node with no items.
  Value make(Kind kind) {
    if (used_ == nodes_.size()) grow();
    Node* node = nodes_[used_];
    ++used_;
    node->items.clear();
    node->shared = false;
    node->long_searches = 0;
    return {kind, node};
  }
  Value make(Kind kind, Values items) {
    const Value value = make(kind);
    value.items() = std::move(items);
    return value;
  }
  Value make(Kind kind, std::initializer_list<Value> items) {
    const Value value = make(kind);
    value.items() = items;
    return value;
  }

  std::string_view keep(std::string bytes) {
    ++kept_count_;
    return kept_.emplace_front(std::move(bytes));
  }
  Value text(std::string_view content) { return {Kind::text, keep(std::string(content))}; }
  Value integers(Kind kind, std::span<const int64_t> numbers) {
    const Value value = make(kind);
    value.items().reserve(numbers.size());
    for (const int64_t number : numbers) value.items().push_back(integer(number));
    return value;
  }

  /// Makes another node with the same items. A value that has no node is returned as it is.
  Value copy(Value value) {
    if (!value.has_node()) return value;
    const Value made = make(value.kind());
    made.items() = value.items();
    return made;
  }

  [[nodiscard]] size_t node_count() const { return used_; }
  /// Takes back the nodes made since node_count() was `count`. Nothing may point to them.
  void rewind(size_t count) { used_ = count; }

  /// Frees the list by which nodes are used again. Those made so far stay as they are, but are no
  /// longer counted, so neither rewind() nor a snapshot reaches them.
  void settle() {
    nodes_ = std::vector<Node*>();
    used_ = 0;
  }

  /// A document as it was at one time.
  class Snapshot {
    friend class Document;
    Values items_;                 ///< Those of all nodes, end to end.
    std::vector<uint32_t> sizes_;  ///< By node.
    size_t kept_count_ = 0;
  };

  [[nodiscard]] Snapshot snapshot() const;
  /// Undoes every change since this document made the snapshot, far quicker than decoding it again.
  void restore(const Snapshot& snapshot);

 private:
  /// A node is never destroyed, since all that it owns is in `memory_`.
  void grow() { nodes_.push_back(new (memory_.cut(sizeof(Node))) Node{Values(&memory_)}); }

  NodeMemory memory_;
  std::vector<Node*> nodes_;
  size_t used_ = 0;
  std::forward_list<std::string> kept_;  ///< The latest comes first.
  size_t kept_count_ = 0;
};

}  // namespace shardkit::pickle
