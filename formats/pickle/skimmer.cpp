#include "formats/pickle/skimmer.hpp"

#include "formats/pickle/opcodes.hpp"
#include "formats/pickle/text_operands.hpp"

namespace shardkit::pickle {

/// One attempt at one object. Each function takes its part of the grammar, or returns false.
///
///     object = EMPTY_TUPLE NEWOBJ EMPTY_DICT MARK field* SETITEMS BUILD | tuple(field) REDUCE
///     field  = integer | string | NONE | fetch | fetch(Size) tuple(integer) TUPLE1 REDUCE
///
/// A MEMOIZE may follow each opcode that makes a string or a node.
class Skimmer::Pass {
 public:
  static constexpr size_t kMostItems = 16;
  /// A short string: its opcode, its length, its bytes and a MEMOIZE. No field is longer.
  static constexpr size_t kLongestFieldBytes = 1 + 1 + 255 + 1;
  /// A pass reads no more than this, and checks no bounds: the caller must have this many bytes.
  /// The room of one more field covers the opcodes around the fields.
  static constexpr size_t kMostBytes = (kMostItems + 1) * kLongestFieldBytes;

  Pass(Skimmer& skimmer, const char* begin) : skimmer_(skimmer), at_(begin) {}

  [[nodiscard]] const char* end() const { return at_; }
  [[nodiscard]] uint32_t memoized() const { return memoized_; }

  /// Returns null if the input does not follow the grammar.
  const Value* read_object(Value type) {
    const bool has_state = take(Op::empty_tuple);
    const Value& object = has_state ? skimmer_.instance_ : skimmer_.call_;
    object.items().front() = type;
    Values& fields = object.items().back().items();
    const bool matches = has_state ? read_state(fields) : read_arguments(fields);
    return matches ? &object : nullptr;
  }

 private:
  bool take(Op op) {
    if (*at_ != static_cast<char>(op)) return false;
    ++at_;
    return true;
  }

  template <class T>
  T operand() {
    const T value = load<T>(at_);
    at_ += sizeof(T);
    return value;
  }

  void allow_memoize() {
    if (take(Op::memoize)) ++memoized_;
  }

  bool take_with_memoize(Op op) {
    if (!take(op)) return false;
    allow_memoize();
    return true;
  }

  bool read_state(Values& items) {
    return take_with_memoize(Op::newobj) && take_with_memoize(Op::empty_dict) && take(Op::mark) &&
           read_items<&Pass::read_field>(items) && items.size() % 2 == 0 && take(Op::setitems) &&
           take(Op::build);
  }

  bool read_arguments(Values& items) {
    return read_tuple<&Pass::read_field>(items) && take_with_memoize(Op::reduce);
  }

  static bool ends_items(Op op) {
    return op == Op::setitems || op == Op::tuple || (op >= Op::tuple1 && op <= Op::tuple3);
  }

  template <auto kReadItem>
  bool read_items(Values& items) {
    items.clear();
    for (size_t count = 0; !ends_items(static_cast<Op>(*at_)); ++count) {
      if (count == kMostItems || !(this->*kReadItem)(items)) return false;
    }
    return true;
  }

  template <auto kReadItem>
  bool read_tuple(Values& items) {
    constexpr std::array kByCount = {Op::tuple1, Op::tuple2, Op::tuple3};
    const bool marked = take(Op::mark);
    if (!read_items<kReadItem>(items)) return false;
    if (marked) return take_with_memoize(Op::tuple);
    return !items.empty() && items.size() <= kByCount.size() &&
           take_with_memoize(kByCount[items.size() - 1]);
  }

  bool read_integer(Values& items) {
    int64_t number = 0;
    if (take(Op::binint1)) {
      number = operand<std::uint8_t>();
    } else if (take(Op::binint2)) {
      number = operand<std::uint16_t>();
    } else if (take(Op::binint)) {
      number = operand<std::int32_t>();
    } else if (take(Op::long1) && static_cast<std::uint8_t>(*at_) <= sizeof number) {
      number = small_long(take_counted_bytes());
    } else {
      return false;
    }
    items.emplace_back(Kind::integer, number);
    return true;
  }

  std::string_view take_counted_bytes() {
    const size_t size = operand<std::uint8_t>();
    const std::string_view bytes(at_, size);
    at_ += size;
    return bytes;
  }

  bool read_field(Values& items) {
    const Value* fetched = nullptr;
    if (take(Op::long_binget)) {
      fetched = skimmer_.memo_.fetch(operand<uint32_t>());
    } else if (take(Op::binget)) {
      fetched = skimmer_.memo_.fetch(operand<std::uint8_t>());
    } else if (take(Op::short_binunicode)) {
      items.emplace_back(Kind::text, take_counted_bytes());
      if (!is_pickled_text(items.back().bytes())) return false;
      if (skimmer_.spent_ != nullptr) skimmer_.spent_->keep(items.back().bytes());
      allow_memoize();
      return true;
    } else if (take(Op::none)) {
      items.emplace_back();
      return true;
    } else {
      return read_integer(items);
    }
    if (fetched == nullptr) return false;
    if (fetched->is(Kind::global)) return read_size(*fetched, items);
    items.push_back(*fetched);
    return true;
  }

  bool read_size(const Value& type, Values& items) {
    if (size_count_ == skimmer_.sizes_.size() || !type.is_named("Size")) return false;
    const Value& size = skimmer_.sizes_[size_count_];
    ++size_count_;
    size.items().front() = type;
    items.push_back(size);
    const Value& arguments = size.items().back();
    Values& numbers = arguments.items().front().items();
    return read_tuple<&Pass::read_integer>(numbers) && take_with_memoize(Op::tuple1) &&
           take_with_memoize(Op::reduce);
  }

  Skimmer& skimmer_;

  const char* at_;
  uint32_t memoized_ = 0;
  size_t size_count_ = 0;
};

Skimmer::Skimmer(Memo& memo, Condenser& condenser, SpentPages* spent)
    : memo_(memo),
      condenser_(condenser),
      spent_(spent),
      instance_(scratch_.make(Kind::instance,
                              {Value(), scratch_.make(Kind::tuple), scratch_.make(Kind::dict)})),
      call_(scratch_.make(Kind::call, {Value(), scratch_.make(Kind::tuple)})) {
  for (Value& size : sizes_) {
    size = scratch_.make(Kind::call,
                         {Value(), scratch_.make(Kind::tuple, {scratch_.make(Kind::tuple)})});
  }
}

SHARDKIT_INLINE_CALLS int64_t Skimmer::condense_next(Value type, ByteReader& input) {
  const std::string_view rest = input.rest();
  if (rest.size() < Pass::kMostBytes) return Condenser::kDeclined;
  Pass pass(*this, rest.data());
  const Value* object = pass.read_object(type);
  if (object == nullptr || !memo_.can_pass_over(pass.memoized())) return Condenser::kDeclined;
  const int64_t token = condenser_.condense(*object);
  if (token != Condenser::kDeclined) {
    input.take(pass.end() - rest.data());
    memo_.pass_over(pass.memoized());
  }
  return token;
}

}  // namespace shardkit::pickle
