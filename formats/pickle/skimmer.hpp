#pragma once

#include <array>

#include "formats/pickle/decode.hpp"
#include "formats/pickle/memo.hpp"
#include "formats/pickle/spent_pages.hpp"
#include "lib/base/bytes.hpp"

namespace shardkit::pickle {

/// The decoder's shortcut through the small objects that an index has millions of. It reads one
/// whose fields are all numbers, strings, torch.Sizes or fetched values in a straight line, with no
/// stack and into nodes that it uses again. The value is the one that the decoder would have built.
class Skimmer {
 public:
  /// `spent` may be null.
  Skimmer(Memo& memo, Condenser& condenser, SpentPages* spent);

  /// `input` has just fetched the class `type`. If such an object of it follows, and the condenser
  /// takes it, passes over it and returns its token. Else, even if the input is malformed, changes
  /// nothing and returns kDeclined. Takes constant time.
  [[nodiscard]] int64_t condense_next(Value type, ByteReader& input);

 private:
  class Pass;

  Memo& memo_;
  Condenser& condenser_;
  SpentPages* spent_;
  Document scratch_;
  Value instance_;  ///< Class, no arguments, a dict of fields.
  Value call_;      ///< Class, a tuple of fields.
  /// The torch.Sizes among one object's fields. A chunk has two: its offsets and its sizes.
  std::array<Value, 2> sizes_;
};

}  // namespace shardkit::pickle
