#include "formats/pickle/decode.hpp"

#include <bit>

#include "formats/pickle/access.hpp"
#include "formats/pickle/memo.hpp"
#include "formats/pickle/opcodes.hpp"
#include "formats/pickle/skimmer.hpp"
#include "formats/pickle/text_operands.hpp"
#include "lib/base/bytes.hpp"
#include "lib/base/huge_pages.hpp"

namespace shardkit::pickle {
namespace {

constexpr int kNewestProtocol = 5;

struct StackEntry {
  Value value;
  /// The document's node count before any part of the value was made.
  size_t first_node = 0;
};

/// Used in place of a plain std::vector, whose push_back is not inlined into the decoder's loop and
/// costs a fifth of its time.
class Stack {
 public:
  [[nodiscard]] size_t size() const { return size_; }
  StackEntry& operator[](size_t position) { return entries_[position]; }
  void cut_to(size_t size) { size_ = size; }

  void push(Value value, size_t first_node) {
    if (size_ == capacity_) [[unlikely]] {
      grow();
    }
    entries_[size_].value = value;
    entries_[size_].first_node = first_node;
    ++size_;
  }

 private:
  [[gnu::noinline]] void grow() {
    capacity_ = 2 * capacity_ + 16;
    entries_.resize(capacity_);
  }

  std::vector<StackEntry> entries_;
  size_t size_ = 0;
  size_t capacity_ = 0;
};

class Decoder {
 public:
  Decoder(std::string_view bytes, Document& document, Condenser* condenser, int threads,
          SpentPages* spent)
      : size_(bytes.size()),
        input_(bytes, "the pickle"),
        frame_end_(bytes.data()),
        document_(document),
        condenser_(condenser),
        spent_(spent),
        memo_(bytes, threads) {
    if (condenser != nullptr) skimmer_.emplace(memo_, *condenser, spent);
  }

  [[gnu::noinline]] SHARDKIT_INLINE_CALLS Decoded run() {
    read_protocol();
    for (Op op = input_.take<Op>(); op != Op::stop; op = input_.take<Op>()) step(op);
    if (next_frame_ != nullptr && next_frame_ < input_.rest().data()) throw_misplaced_frame();
    return {pop(), std::move(globals_)};
  }

 private:
  [[gnu::noinline]] void read_protocol() {
    // Protocols 0 and 1 have no header, and start with a mark or with a value.
    constexpr std::string_view kFirstOpcodes = "()]}cFGIJKLMNPSTUVX";
    if (!input_.done() && kFirstOpcodes.find(input_.rest()[0]) != std::string_view::npos) return;
    if (input_.take<Op>() != Op::proto) throw_damage("it is not a pickle");
    if (const int protocol = input_.take<std::uint8_t>(); protocol > kNewestProtocol) {
      throw_damage("it claims pickle protocol {}; the newest is {}", protocol, kNewestProtocol);
    }
  }

  void step(Op op) {
    switch (op) {
      case Op::frame: return start_frame();
      case Op::mark: return mark();
      case Op::pop: return discard();
      case Op::pop_mark: return stack_.cut_to(close_mark());
      case Op::dup: return push(share(top().value));

      case Op::none: return push({});
      case Op::newtrue: return push({Kind::boolean, int64_t{1}});
      case Op::newfalse: return push({Kind::boolean, int64_t{0}});
      case Op::binint1: return push(integer(input_.take<std::uint8_t>()));
      case Op::binint2: return push(integer(input_.take<std::uint16_t>()));
      case Op::binint: return push(integer(input_.take<std::int32_t>()));
      case Op::long1: return push_long(take_counted_bytes<std::uint8_t>());
      case Op::long4: return push_long(take_counted_bytes<uint32_t>());
      case Op::binfloat:
        return push(Value(std::bit_cast<double>(__builtin_bswap64(input_.take<std::uint64_t>()))));

      case Op::short_binunicode: return push_text(take_counted_bytes<std::uint8_t>());
      case Op::binunicode: return push_text(take_counted_bytes<uint32_t>());
      case Op::binunicode8: return push_text(take_counted_bytes<std::uint64_t>());
      case Op::short_binbytes: return push({Kind::bytes, take_counted_bytes<std::uint8_t>()});
      case Op::binbytes: return push({Kind::bytes, take_counted_bytes<uint32_t>()});
      case Op::binbytes8: return push({Kind::bytes, take_counted_bytes<std::uint64_t>()});
      case Op::bytearray8: return push({Kind::bytearray, take_counted_bytes<std::uint64_t>()});

      case Op::empty_tuple: return wrap(Kind::tuple, stack_.size());
      case Op::empty_list: return wrap(Kind::list, stack_.size());
      case Op::empty_dict: return wrap(Kind::dict, stack_.size());
      case Op::empty_set: return wrap(Kind::set, stack_.size());
      case Op::tuple1: return wrap(Kind::tuple, first_of_top(1));
      case Op::tuple2: return wrap(Kind::tuple, first_of_top(2));
      case Op::tuple3: return wrap(Kind::tuple, first_of_top(3));
      case Op::tuple: return wrap(Kind::tuple, close_mark());
      case Op::frozenset: return wrap(Kind::frozenset, close_mark());
      case Op::binpersid: return wrap(Kind::persistent, first_of_top(1));
      case Op::append: return fill(Kind::list, first_of_top(1));
      case Op::appends: return fill(Kind::list, close_mark());
      case Op::setitem: return fill(Kind::dict, first_of_top(2));
      case Op::setitems: return fill(Kind::dict, close_mark());
      case Op::additems: return fill(Kind::set, close_mark());

      case Op::global: return inline_global();
      case Op::stack_global: return make_global();
      case Op::reduce: return call();
      case Op::newobj: return make_object(Kind::instance);
      case Op::newobj_ex: return make_instance_with_keywords();
      case Op::build: return build();

      case Op::memoize: return put(memo_.next_slot());
      case Op::binput: return put(input_.take<std::uint8_t>());
      case Op::long_binput: return put(take_long_slot());
      case Op::binget: return get(input_.take<std::uint8_t>());
      case Op::long_binget: return get(input_.take<uint32_t>());
      default: return step_old(op);
    }
  }

  /// The opcodes that only protocols 0 and 1, or Python 2, write. They are kept out of the hot
  /// loop.
  [[gnu::noinline]] void step_old(Op op) {
    switch (op) {
      case Op::text_int:
      case Op::text_long: return push(parse_text_integer(take_line(), document_));
      case Op::text_float: return push(parse_text_float(take_line()));
      case Op::unicode: return push(parse_escaped_unicode(take_line(), document_));
      case Op::string: return push(parse_quoted_string(take_line(), document_));
      case Op::short_binstring: return push(python2_string(take_counted_bytes<std::uint8_t>()));
      case Op::binstring: return push(python2_string(take_counted_bytes<uint32_t>()));
      case Op::list: return wrap(Kind::list, close_mark());
      case Op::dict: return make_filled_dict();
      case Op::put: return put(parse_text_slot(take_line()));
      case Op::get: return get(parse_text_slot(take_line()));
      case Op::inst: return make_classic_instance_by_name();
      case Op::obj: return make_classic_instance_of_first();
      case Op::persid:
        push({Kind::text, take_line()});
        return wrap(Kind::persistent, first_of_top(1));
      default:
        throw_malformed(
            fmt::format("the opcode 0x{:02x}, which no checkpoint uses", static_cast<int>(op)));
    }
  }

  [[noreturn, gnu::noinline]] void throw_malformed(std::string_view what) const {
    throw_damage("the pickle has {}, before byte {}", what, size_ - input_.rest().size());
  }

  [[noreturn]] void throw_misplaced_frame() const {
    throw_malformed("a frame of the wrong length");
  }

  /// Python reads a frame whole, and loses its place if the frame ends inside an opcode. Most
  /// frames end where the next one starts, which that one then confirms at no cost. Only the
  /// opcodes of the others are walked.
  [[gnu::noinline]] void start_frame() {
    const char* const start = input_.rest().data() - sizeof(Op);
    if (next_frame_ != nullptr ? start != next_frame_ : start < frame_end_) throw_misplaced_frame();
    const auto length = input_.take<std::uint64_t>();
    const std::string_view rest = input_.rest();
    if (length > rest.size()) throw_damage("the pickle is cut short");
    frame_end_ = rest.data() + length;
    const bool is_last = length == rest.size();
    next_frame_ = !is_last && static_cast<Op>(rest[length]) == Op::frame ? frame_end_ : nullptr;
    if (!is_last && next_frame_ == nullptr) require_whole_opcodes(rest.substr(0, length));
  }

  std::string_view take_lasting(size_t count) {
    const std::string_view bytes = input_.take(count);
    return spent_ != nullptr ? spent_->keep(bytes) : bytes;
  }

  template <class Length>
  std::string_view take_counted_bytes() {
    return take_lasting(input_.take<Length>());
  }

  std::string_view take_line() {
    const std::string_view line = take_lasting(input_.rest().find('\n'));
    input_.take(1);
    return line;
  }

  /// The position of the first of the top `count` values.
  [[nodiscard]] size_t first_of_top(size_t count) const {
    if (stack_.size() - floor_ < count) [[unlikely]] {
      throw_malformed("an opcode with too few operands");
    }
    return stack_.size() - count;
  }

  StackEntry& top() { return stack_[first_of_top(1)]; }

  void push(Value value) { stack_.push(value, document_.node_count()); }

  Value pop() {
    const Value value = top().value;
    stack_.cut_to(stack_.size() - 1);
    return value;
  }

  /// As in Python, POP takes away the innermost mark if no value lies above it.
  void discard() {
    if (stack_.size() == floor_) {
      close_mark();
    } else {
      note_state_setter(pop());
    }
  }

  /// An object whose __reduce__ names a state setter is followed by the call setter(object, state),
  /// whose result is popped. That call becomes a part of the object, since nothing else holds it.
  [[gnu::noinline]] void note_state_setter(Value popped) {
    if (stack_.size() == floor_) return;
    const Value object = top().value;
    const bool is_call_of_two = popped.is(Kind::call) && popped.arguments().size() == 2;
    // As with BUILD, it is too late to give a state to what a condenser has taken.
    if ((popped.is(Kind::token) && object.is_object()) ||
        (is_call_of_two && object.is(Kind::token))) {
      throw_malformed("a state for a finished object");
    }
    if (!is_call_of_two) return;
    const Value first_argument = popped.arguments()[0];
    const bool sets_object = object.is_object() && first_argument.is_object() &&
                             &first_argument.node() == &object.node();
    if (!sets_object || !object.part(ObjectPart::state).is(Kind::none)) return;
    object.set_part(ObjectPart::state, popped.arguments()[1]);
    object.set_part(ObjectPart::state_setter, popped.part(ObjectPart::callee));
    share(object);
  }

  void mark() {
    marks_.push_back(floor_);
    floor_ = stack_.size();
  }

  /// Removes the innermost mark, and returns the position of the first value above it.
  size_t close_mark() {
    if (marks_.empty()) [[unlikely]] {
      throw_malformed("an opcode with no mark");
    }
    const size_t first = floor_;
    floor_ = marks_.back();
    marks_.pop_back();
    return first;
  }

  void push_text(std::string_view bytes) {
    if (!is_pickled_text(bytes)) [[unlikely]] {
      throw_malformed("a string that is not UTF-8");
    }
    push({Kind::text, bytes});
  }

  void push_long(std::string_view bytes) {
    push(bytes.size() > sizeof(int64_t) ? Value(Kind::big_integer, bytes)
                                        : integer(small_long(bytes)));
  }

  void move_items(size_t first, Values& items) {
    if (items.empty()) items.reserve(stack_.size() - first);
    for (size_t i = first; i < stack_.size(); ++i) items.push_back(stack_[i].value);
    stack_.cut_to(first);
  }

  /// Replaces the values from `first` up by a node that holds them.
  void wrap(Kind kind, size_t first) {
    const size_t first_node =
        first < stack_.size() ? stack_[first].first_node : document_.node_count();
    const Value value = document_.make(kind);
    move_items(first, value.items());
    stack_.push(value, first_node);
  }

  /// Moves the values from `first` up into the container beneath them.
  void fill(Kind kind, size_t first) {
    if (first == floor_) throw_malformed("items with no container");
    if (kind == Kind::dict && (stack_.size() - first) % 2 != 0) {
      throw_malformed("a key with no value");
    }
    const Value target = stack_[first - 1].value;
    Value container = target;
    if (target.is_object() && kind != Kind::set) {
      const ObjectPart part = kind == Kind::dict ? ObjectPart::dict_items : ObjectPart::list_items;
      if (target.part(part).is(Kind::none)) target.set_part(part, document_.make(kind));
      container = target.part(part);
    }
    if (!container.is(kind)) throw_malformed("items for " + describe_kind(target));
    make_room_huge(container.items(), stack_.size() - first);
    move_items(first, container.items());
    if (target.node().shared) share(target);
    if (spent_ != nullptr) spent_->release_before(input_.rest().data());
  }

  /// GLOBAL is followed by the module and the name, each on a line of its own.
  void inline_global() {
    for (int line = 0; line < 2; ++line) push_text(take_line());
    make_global();
  }

  void make_global() {
    wrap(Kind::global, first_of_top(2));
    for (const Value& part : top().value.items()) {
      require_key_length(part.text().size());
      if (part.text().find('\n') != std::string_view::npos) {
        throw_malformed("a class name with a line break");
      }
    }
    globals_.push_back(share(top().value));
  }

  void make_object(Kind kind) {
    if (!top().value.is(Kind::tuple)) throw_malformed("a call whose arguments are no tuple");
    const size_t first = first_of_top(2);
    if (const Value& callee = stack_[first].value; !callee.has_node() && !callee.is(Kind::token)) {
      throw_malformed("a call of a value that is no class or function");
    }
    wrap(kind, first);
  }

  void call() {
    make_object(Kind::call);
    offer_to_condenser();
  }

  void make_instance_with_keywords() {
    const Value keywords = pop();
    make_object(Kind::instance);
    top().value.set_part(ObjectPart::keywords, keywords);
  }

  void make_filled_dict() {
    wrap(Kind::dict, close_mark());
    if (top().value.items().size() % 2 != 0) throw_malformed("a key with no value");
  }

  /// INST and OBJ make an instance of a classic class of Python 2. The arguments are on top.
  void make_classic_instance(Value type) {
    const Value arguments = top().value;
    // Python calls the class only if there are arguments for it.
    top().value =
        document_.make(arguments.items().empty() ? Kind::instance : Kind::call, {type, arguments});
  }

  void make_classic_instance_by_name() {
    wrap(Kind::tuple, close_mark());
    inline_global();
    make_classic_instance(pop());
  }

  void make_classic_instance_of_first() {
    wrap(Kind::tuple, close_mark());
    Values& items = top().value.items();
    if (items.empty()) throw_malformed("an instance with no class");
    const Value type = items[0];
    items.erase(items.begin());
    make_classic_instance(type);
  }

  void build() {
    const Value state = pop();
    const Value object = top().value;
    if (!object.is_object()) throw_malformed("a state for " + describe_kind(object));
    object.set_part(ObjectPart::state, state);
    if (object.node().shared) share(object);
    offer_to_condenser();
  }

  /// Lets the condenser replace the object on top by a token. Its nodes are then used again, so it
  /// is offered only if none of them can be reached from elsewhere.
  void offer_to_condenser() {
    StackEntry& entry = top();
    if (condenser_ == nullptr || entry.first_node < shared_below_ || entry.value.node().shared) {
      return;
    }
    if (const int64_t token = condenser_->condense(entry.value); token != Condenser::kDeclined) {
      entry.value = {Kind::token, token};
      document_.rewind(entry.first_node);
    }
  }

  /// Notes that all the nodes made so far may now be reached other than through the stack.
  Value share(Value value) {
    if (value.has_node()) {
      value.node().shared = true;
      shared_below_ = document_.node_count();
    }
    return value;
  }

  /// A pickler numbers its slots in order, so there are never more than it has written bytes.
  /// Python would try to make room for all the slots below this one, which may take 64 GiB.
  uint32_t take_long_slot() {
    constexpr size_t kHarmlessSlots = 1 << 20;
    const auto slot = input_.take<uint32_t>();
    if (slot > size_ + kHarmlessSlots) throw_malformed("a slot past any that it could have filled");
    return slot;
  }

  void put(uint32_t slot) {
    const Value& value = top().value;
    memo_.note_filled(slot);
    if (std::optional<Value>* kept = memo_.find(slot)) *kept = share(value);
  }

  void get(uint32_t slot) {
    const Value* kept = memo_.fetch(slot);
    if (kept == nullptr) [[unlikely]] {
      throw_malformed("a reference to nothing");
    }
    if (skimmer_ && kept->is(Kind::global)) {
      const int64_t token = skimmer_->condense_next(*kept, input_);
      if (token != Condenser::kDeclined) {
        push({Kind::token, token});
        return;
      }
    }
    push(*kept);
  }

  size_t size_;
  ByteReader input_;
  const char* frame_end_;             ///< Where the latest frame ends.
  const char* next_frame_ = nullptr;  ///< That place, if another frame seems to start there.
  Document& document_;
  Condenser* condenser_;
  SpentPages* spent_;
  Memo memo_;
  std::optional<Skimmer> skimmer_;
  Stack stack_;
  size_t floor_ = 0;           ///< The position of the first value above the innermost mark.
  std::vector<size_t> marks_;  ///< The floors to go back to, as marks are closed.
  size_t shared_below_ = 0;    ///< The document's first nodes, this many, may be shared.
  std::vector<Value> globals_;
};

void require_pickle_size(size_t bytes) {
  if (bytes > limits::kIndexBytes) {
    throw_damage(Code::limit, "the pickle is past the limit of 4 GiB");
  }
}

}  // namespace

Decoded decode(std::string_view bytes, Document& document, Condenser* condenser, int threads) {
  require_pickle_size(bytes.size());
  return Decoder(bytes, document, condenser, threads, /*spent=*/nullptr).run();
}

Decoded decode_consuming(std::span<char> bytes, Document& document, Condenser* condenser,
                         int threads) {
  require_pickle_size(bytes.size());
  SpentPages spent(bytes);
  return Decoder(view_of(bytes), document, condenser, threads, &spent).run();
}

}  // namespace shardkit::pickle
