/// Writing pickles. They are always of protocol 2, the only one that torch.load takes with
/// weights_only.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "formats/pickle/opcodes.hpp"
#include "formats/pickle/value.hpp"
#include "lib/base/limits.hpp"
#include "lib/base/position_index.hpp"

namespace shardkit::pickle {

/// Thrown on a Kind::token, which cannot be written: the object that it stands for is gone.
class CondensedValue : public std::exception {};

class Encoder {
 public:
  Encoder& op(Op opcode) {
    *room(1) = static_cast<char>(opcode);
    return *this;
  }
  Encoder& protocol();
  Encoder& boolean(bool value) { return op(value ? Op::newtrue : Op::newfalse); }
  Encoder& integer(int64_t number);
  Encoder& real(double number);
  Encoder& text(std::string_view content);
  Encoder& global(std::string_view module, std::string_view name);
  Encoder& integers(std::span<const int64_t> numbers);  ///< Writes a tuple of the numbers.

  /// Memoizes the value on top of the stack, and returns the slot for fetch().
  uint32_t memoize();
  Encoder& fetch(uint32_t slot);

  /// Writes any graph, with its sharing and cycles. Throws a `limit` Fault if it is too deep or
  /// costly.
  Encoder& value(Value root, WorkBudget& budget);

  /// These two let a long pickle be sent away in pieces. The memo stays as it is.
  [[nodiscard]] std::string_view written() const { return {out_.data(), size_}; }
  void discard_written() { size_ = 0; }

  [[nodiscard]] std::string take() {
    out_.resize(std::exchange(size_, 0));
    return std::move(out_);
  }

 private:
  /// Adds `bytes` to the pickle, and returns them to be filled. A string's own append() is not
  /// inlined, and most opcodes have only a byte or two.
  char* room(size_t bytes) {
    if (size_ + bytes > out_.size()) [[unlikely]] {
      extend(bytes);
    }
    size_ += bytes;
    return out_.data() + size_ - bytes;
  }
  void extend(size_t bytes);
  void raw(std::string_view bytes) { bytes.copy(room(bytes.size()), bytes.size()); }

  template <class Operand>
  void op_with(Op opcode, Operand operand);
  /// Writes `short_form` if `count` fits in one byte, and else `long_form`, which takes four.
  void op_with_count(Op short_form, Op long_form, size_t count);
  void write(Value value, int depth);
  void write_all(std::span<const Value> values, int depth);
  void write_string(Value value);
  void write_fixed(Value value, int depth);
  void write_items(Value container, Op opcode, int depth);
  void write_object(Value object, int depth);
  /// If the value at `identity` has been memoized, writes a fetch of it and returns true.
  bool fetch_known(const void* identity);
  /// Memoizes the value that was just written, and returns true. If a cycle through its parts has
  /// already memoized a copy, replaces the value by that copy and returns false.
  bool memoize_once(const void* identity);

  std::string out_;
  size_t size_ = 0;  ///< How much of `out_` is filled.
  uint32_t next_slot_ = 0;
  AddressIndex memoized_;
  std::vector<uint32_t> slots_;  ///< One for each of `memoized_`.
  WorkBudget* budget_ = nullptr;
};

/// A whole pickle of `root`.
[[nodiscard]] std::string encode(Value root, WorkBudget& budget);

}  // namespace shardkit::pickle
