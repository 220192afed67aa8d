/// The decoder's shortcut through the small objects that an index has millions of.
#pragma once

#include <array>

#include "formats/pickle/decode.hpp"
#include "formats/pickle/memo.hpp"
#include "formats/pickle/spent_pages.hpp"
#include "lib/base/bytes.hpp"

namespace shardkit::pickle {

/// Reads an object whose fields are all numbers, strings, torch.Sizes or fetched values in a
/// straight line, with no stack and into nodes that it uses again. The value is the one that the
/// decoder would have built. At anything unusual, the decoder goes on as if the skimmer had not
/// tried.
class Skimmer {
 public:
  /// `spent` may be null.
  Skimmer(Memo& memo, Condenser& condenser, SpentPages* spent);

  /// Requires that `input` has just fetched the class `type`. If a simple object of that class
  /// follows and the condenser takes it, consumes the object and returns its token. Otherwise, even
  /// on malformed input, changes nothing and returns kDeclined. Takes constant time.
  [[nodiscard]] int64_t condense_next(Value type, ByteReader& input);

 private:
  class Pass;

  Memo& memo_;
  Condenser& condenser_;
  SpentPages* spent_;
  Document scratch_;
  Value instance_;  ///< Holds a class, no arguments and a dict of fields.
  Value call_;      ///< Holds a class and a tuple of fields.
  /// The torch.Sizes among one object's fields. A chunk has two: its offsets and its sizes.
  std::array<Value, 2> sizes_;
};

}  // namespace shardkit::pickle
