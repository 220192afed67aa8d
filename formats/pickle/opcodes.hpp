/// The opcodes of a pickle, and finding a pickle's end by them without decoding it.
#pragma once

#include <cstdint>
#include <cstring>
#include <string_view>

#include "lib/io/readable.hpp"

namespace shardkit::pickle {

/// The opcodes of protocols 0 to 5, under the names that Python's pickletools gives them.
enum class Op : unsigned char {
  mark = '(',
  stop = '.',
  pop = '0',
  pop_mark = '1',
  dup = '2',
  binfloat = 'G',
  binint = 'J',
  binint1 = 'K',
  binint2 = 'M',
  none = 'N',
  binpersid = 'Q',
  reduce = 'R',
  binstring = 'T',
  short_binstring = 'U',
  binunicode = 'X',
  binbytes = 'B',
  short_binbytes = 'C',
  append = 'a',
  build = 'b',
  global = 'c',
  appends = 'e',
  binget = 'h',
  long_binget = 'j',
  binput = 'q',
  long_binput = 'r',
  setitem = 's',
  tuple = 't',
  setitems = 'u',
  empty_tuple = ')',
  empty_list = ']',
  empty_dict = '}',
  proto = 0x80,
  newobj = 0x81,
  tuple1 = 0x85,
  tuple2 = 0x86,
  tuple3 = 0x87,
  newtrue = 0x88,
  newfalse = 0x89,
  long1 = 0x8a,
  long4 = 0x8b,
  short_binunicode = 0x8c,
  binunicode8 = 0x8d,
  binbytes8 = 0x8e,
  empty_set = 0x8f,
  additems = 0x90,
  frozenset = 0x91,
  newobj_ex = 0x92,
  stack_global = 0x93,
  memoize = 0x94,
  frame = 0x95,
  bytearray8 = 0x96,
  // Python 3 writes these only under protocols 0 and 1. Those that clash with a C++ keyword have a
  // prefix.
  text_int = 'I',
  text_long = 'L',
  text_float = 'F',
  string = 'S',
  unicode = 'V',
  persid = 'P',
  get = 'g',
  put = 'p',
  list = 'l',
  dict = 'd',
  inst = 'i',
  obj = 'o',
};

/// The operand of a LONG1 or LONG4 that has at most 8 bytes.
[[nodiscard]] inline std::int64_t small_long(std::string_view bytes) {
  const bool negative = !bytes.empty() && (bytes.back() & 0x80) != 0;
  // The high bytes, which the copy does not reach, extend the sign.
  std::int64_t value = negative ? -1 : 0;
  std::memcpy(&value, bytes.data(), bytes.size());
  return value;
}

/// The bytes of the pickle that starts at `offset`, for a file in which other data follows it.
/// Reads at most a block past its end. Throws a `truncated-file` Fault if the file ends first.
[[nodiscard]] ByteRange find_extent(const Readable& file, int64_t offset);

/// Throws Fault unless `frame` holds whole opcodes with their operands, up to its end or a STOP.
void require_whole_opcodes(std::string_view frame);

}  // namespace shardkit::pickle
