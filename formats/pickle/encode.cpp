#include "formats/pickle/encode.hpp"

#include <algorithm>
#include <bit>
#include <limits>

#include "formats/pickle/text_operands.hpp"
#include "lib/base/bytes.hpp"

namespace shardkit::pickle {
namespace {

/// Protocol 2 has no bytes: Python spells them as text to be encoded in Latin-1.
std::string latin1_as_utf8(std::string_view bytes) {
  std::string text;
  for (const char byte : bytes) append_code_point(text, static_cast<unsigned char>(byte));
  return text;
}

}  // namespace

void Encoder::extend(size_t bytes) {
  // Resizing touches the new bytes, so short steps leave the spare capacity untouched.
  out_.resize(size_ + bytes + std::clamp<size_t>(size_, 192, 64 * kKiB));
}

template <class Operand>
void Encoder::op_with(Op opcode, Operand operand) {
  char* at = room(1 + sizeof operand);
  *at = static_cast<char>(opcode);
  store(at + 1, operand);
}

void Encoder::op_with_count(Op short_form, Op long_form, size_t count) {
  if (count <= 0xff) {
    op_with(short_form, static_cast<std::uint8_t>(count));
  } else {
    op_with(long_form, static_cast<uint32_t>(count));
  }
}

Encoder& Encoder::protocol() {
  constexpr std::uint8_t kProtocol = 2;
  op_with(Op::proto, kProtocol);
  return *this;
}

Encoder& Encoder::integer(int64_t number) {
  if (number >= 0 && number <= 0xff) {
    op_with(Op::binint1, static_cast<std::uint8_t>(number));
  } else if (number >= 0 && number <= 0xffff) {
    op_with(Op::binint2, static_cast<std::uint16_t>(number));
  } else if (number == static_cast<std::int32_t>(number)) {
    op_with(Op::binint, static_cast<std::int32_t>(number));
  } else {
    op_with(Op::long1, std::uint8_t{sizeof number});
    store(room(sizeof number), number);
  }
  return *this;
}

Encoder& Encoder::real(double number) {
  op_with(Op::binfloat, __builtin_bswap64(std::bit_cast<std::uint64_t>(number)));
  return *this;
}

Encoder& Encoder::text(std::string_view content) {
  if (content.size() > std::numeric_limits<uint32_t>::max()) {
    throw_damage(Code::limit, "a string is past the limit of 4 GiB");
  }
  op_with(Op::binunicode, static_cast<uint32_t>(content.size()));
  raw(content);
  return *this;
}

Encoder& Encoder::global(std::string_view module, std::string_view name) {
  // Protocol 2 reaches a nested class through getattr.
  const auto steps = std::count(name.begin(), name.end(), '.');
  for (int64_t step = 0; step < steps; ++step) global("__builtin__", "getattr");
  size_t dot = name.find('.');
  op(Op::global);
  for (const std::string_view line : {module, name.substr(0, dot)}) {
    raw(line);
    *room(1) = '\n';
  }
  while (dot != std::string_view::npos) {
    name.remove_prefix(dot + 1);
    dot = name.find('.');
    text(name.substr(0, dot)).op(Op::tuple2).op(Op::reduce);
  }
  return *this;
}

Encoder& Encoder::integers(std::span<const int64_t> numbers) {
  op(Op::mark);
  for (const int64_t number : numbers) integer(number);
  return op(Op::tuple);
}

uint32_t Encoder::memoize() {
  op_with_count(Op::binput, Op::long_binput, next_slot_);
  return next_slot_++;
}

Encoder& Encoder::fetch(uint32_t slot) {
  op_with_count(Op::binget, Op::long_binget, slot);
  return *this;
}

Encoder& Encoder::value(Value root, WorkBudget& budget) {
  budget_ = &budget;
  write(root, 0);
  return *this;
}

bool Encoder::fetch_known(const void* identity) {
  const std::optional<size_t> known = memoized_.find(identity);
  if (known) fetch(slots_[*known]);
  return known.has_value();
}

bool Encoder::memoize_once(const void* identity) {
  if (!memoized_.add(identity)) {
    op(Op::pop);
    fetch_known(identity);
    return false;
  }
  slots_.push_back(memoize());
  return true;
}

void Encoder::write(Value value, int depth) {
  require_nesting(depth);
  budget_->spend(1);
  if (value.has_node() && fetch_known(&value.node())) return;
  switch (value.kind()) {
    case Kind::none: op(Op::none); return;
    case Kind::boolean: boolean(value.integer() != 0); return;
    case Kind::integer: integer(value.integer()); return;
    case Kind::real: real(value.real()); return;
    case Kind::token: throw CondensedValue();
    case Kind::opcodes: raw(value.bytes()); return;
    case Kind::text:
    case Kind::bytes:
    case Kind::bytearray:
    case Kind::big_integer: write_string(value); return;
    case Kind::list:
    case Kind::dict:
      // The container is memoized while it is still empty, so that its items can refer to it.
      op(value.is(Kind::list) ? Op::empty_list : Op::empty_dict);
      memoize_once(&value.node());
      write_items(value, value.is(Kind::list) ? Op::appends : Op::setitems, depth);
      return;
    case Kind::call:
    case Kind::instance: write_object(value, depth); return;
    default: write_fixed(value, depth);
  }
}

void Encoder::write_all(std::span<const Value> values, int depth) {
  for (const Value& value : values) write(value, depth + 1);
}

void Encoder::write_string(Value value) {
  constexpr size_t kWorthMemoizing = 32;
  const std::string_view bytes = value.bytes();
  // A bytearray can be changed in Python, so even a short one must keep its sharing.
  const bool memoized =
      bytes.size() >= kWorthMemoizing || (value.is(Kind::bytearray) && !bytes.empty());
  if (memoized && fetch_known(bytes.data())) return;
  budget_->spend(bytes.size());
  if (value.is(Kind::text)) {
    text(bytes);
  } else if (value.is(Kind::big_integer)) {
    op_with_count(Op::long1, Op::long4, bytes.size());
    raw(bytes);
  } else {
    if (value.is(Kind::bytearray)) global("__builtin__", "bytearray");
    global("_codecs", "encode")
        .text(latin1_as_utf8(bytes))
        .text("latin1")
        .op(Op::tuple2)
        .op(Op::reduce);
    if (value.is(Kind::bytearray)) op(Op::tuple1).op(Op::reduce);
  }
  if (memoized) memoize_once(bytes.data());
}

/// Writes a node that Python makes from all of its items at once.
void Encoder::write_fixed(Value value, int depth) {
  if (value.is(Kind::global)) {
    budget_->spend(value.module().size() + value.name().size());
    global(value.module(), value.name());
  } else if (value.is(Kind::persistent)) {
    write_all(value.items(), depth);
    op(Op::binpersid);
  } else if (value.is(Kind::tuple)) {
    op(Op::mark).write_all(value.items(), depth);
    op(Op::tuple);
  } else {
    global("__builtin__", value.is(Kind::set) ? "set" : "frozenset").op(Op::empty_list);
    write_items(value, Op::appends, depth);
    op(Op::tuple1).op(Op::reduce);
  }
  memoize_once(&value.node());
}

void Encoder::write_items(Value container, Op opcode, int depth) {
  if (container.is(Kind::none) || container.items().empty()) return;
  op(Op::mark).write_all(container.items(), depth);
  op(opcode);
}

void Encoder::write_object(Value object, int depth) {
  write(object.part(ObjectPart::callee), depth + 1);
  write(object.part(ObjectPart::arguments), depth + 1);
  const Value keywords = object.part(ObjectPart::keywords);
  const bool has_keywords = !keywords.is(Kind::none);
  if (has_keywords) write(keywords, depth + 1);
  if (object.is(Kind::call)) {
    op(Op::reduce);
  } else {
    op(has_keywords ? Op::newobj_ex : Op::newobj);
  }
  const bool is_first_copy = memoize_once(&object.node());
  if (!is_first_copy) return;
  write_items(object.part(ObjectPart::list_items), Op::appends, depth);
  write_items(object.part(ObjectPart::dict_items), Op::setitems, depth);
  const Value state = object.part(ObjectPart::state);
  if (const Value setter = object.part(ObjectPart::state_setter); !setter.is(Kind::none)) {
    write(setter, depth + 1);
    fetch_known(&object.node());
    write(state, depth + 1);
    op(Op::tuple2).op(Op::reduce).op(Op::pop);
  } else if (!state.is(Kind::none)) {
    write(state, depth + 1);
    op(Op::build);
  }
}

std::string encode(Value root, WorkBudget& budget) {
  return Encoder().protocol().value(root, budget).op(Op::stop).take();
}

}  // namespace shardkit::pickle
