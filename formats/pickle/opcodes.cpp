#include "formats/pickle/opcodes.hpp"

#include <algorithm>

#include "lib/base/limits.hpp"

namespace shardkit::pickle {
namespace {

/// Steps over a pickle's opcodes and their operands, holding one block of the file at a time.
class OpcodeWalker {
 public:
  OpcodeWalker(const Readable& file, int64_t offset) : file_(file), position_(offset) {}

  /// Returns the position after the STOP.
  int64_t run() {
    for (auto op = static_cast<Op>(take_byte()); op != Op::stop;
         op = static_cast<Op>(take_byte())) {
      skip_operand(op);
    }
    return position_;
  }

  /// As run(), but the file may also end between two opcodes.
  void run_to_end() {
    while (position_ < file_.size()) {
      const auto op = static_cast<Op>(take_byte());
      if (op == Op::stop) return;
      skip_operand(op);
    }
  }

 private:
  static constexpr int64_t kBlockBytes = 16 * kKiB;

  void skip_operand(Op op) {
    switch (op) {
      case Op::proto:
      case Op::binint1:
      case Op::binget:
      case Op::binput: return skip(1);
      case Op::binint2: return skip(2);
      case Op::binint:
      case Op::long_binget:
      case Op::long_binput: return skip(4);
      case Op::binfloat:
      case Op::frame: return skip(8);

      case Op::long1:
      case Op::short_binstring:
      case Op::short_binunicode:
      case Op::short_binbytes: return skip(take_length(1));
      case Op::long4:
      case Op::binstring:
      case Op::binunicode:
      case Op::binbytes: return skip(take_length(4));
      case Op::binunicode8:
      case Op::binbytes8:
      case Op::bytearray8: return skip(take_length(8));

      case Op::text_int:
      case Op::text_long:
      case Op::text_float:
      case Op::string:
      case Op::unicode:
      case Op::persid:
      case Op::get:
      case Op::put: return skip_line();
      case Op::global:
      case Op::inst: skip_line(); return skip_line();

      default: require_plain_opcode(op);
    }
  }

  /// Without this check, a damaged pickle would be followed through all the data after it.
  void require_plain_opcode(Op op) const {
    constexpr std::string_view kWithoutOperand =
        "()012NQR]abdelostu}\x81\x85\x86\x87\x88\x89\x8f\x90\x91\x92\x93\x94";
    if (kWithoutOperand.find(static_cast<char>(op)) == std::string_view::npos) {
      throw_damage("the pickle has the opcode 0x{:02x}, which no checkpoint uses, before byte {}",
                   static_cast<int>(op), position_);
    }
  }

  void require_left(std::uint64_t count) const {
    if (count > static_cast<std::uint64_t>(file_.size() - position_)) {
      throw_damage(Code::truncated_file, "it ends inside a pickle, at byte {}", file_.size());
    }
  }

  void skip(std::uint64_t count) {
    require_left(count);
    position_ += static_cast<int64_t>(count);
  }

  void skip_line() {
    while (take_byte() != '\n') {
    }
  }

  std::uint8_t take_byte() {
    if (position_ >= block_offset_ + std::ssize(block_)) {
      require_left(1);
      block_offset_ = position_;
      block_ = file_.read({position_, std::min(kBlockBytes, file_.size() - position_)});
    }
    const char byte = block_[position_ - block_offset_];
    ++position_;
    return static_cast<std::uint8_t>(byte);
  }

  std::uint64_t take_length(int byte_count) {
    std::uint64_t length = 0;
    for (int i = 0; i < byte_count; ++i) length |= std::uint64_t{take_byte()} << (8 * i);
    return length;
  }

  const Readable& file_;
  int64_t position_;
  int64_t block_offset_ = 0;
  std::string block_;
};

}  // namespace

ByteRange find_extent(const Readable& file, int64_t offset) {
  return {offset, OpcodeWalker(file, offset).run() - offset};
}

void require_whole_opcodes(std::string_view frame) {
  const Slice bytes(frame);
  try {
    OpcodeWalker(bytes, 0).run_to_end();
  } catch (const Fault&) {
    // The walker's message would speak of a file, and count its bytes from the frame's start.
    throw_damage("the pickle has a frame that does not hold whole opcodes");
  }
}

}  // namespace shardkit::pickle
