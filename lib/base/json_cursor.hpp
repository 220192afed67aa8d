#pragma once

#include <deque>
#include <functional>
#include <string>
#include <string_view>

#include "lib/base/json.hpp"

namespace shardkit {

/// Whose parser a document must satisfy. Neither takes comments or a byte-order mark, and both let
/// a name be repeated.
enum class JsonDialect : std::uint8_t {
  strict,  ///< Standard JSON, with numbers that a double holds and no lone surrogates.
  python,  ///< What find_json_fault() accepts, such as NaN.
};

/// Walks through a large JSON document in place, without making a tree of it, so that a header with
/// a million keys costs little. It reads only objects, plain strings and lists of counts by itself,
/// and gives every other value to a full parser. What is not JSON throws Fault.
class JsonCursor {
 public:
  /// `text` must outlive the cursor. The strings that the cursor returns last as long as the
  /// cursor.
  JsonCursor(std::string_view text, JsonDialect dialect) : text_(text), dialect_(dialect) {}

  /// Passes over space, and returns the first letter of what follows, or 0 at the end.
  char peek();

  // Each of these takes the next value. If that is of another kind, the Fault calls it `what`.

  /// `visit` gets each name, and must take the value that follows it.
  void for_each_member(std::string_view what,
                       const std::function<void(std::string_view name)>& visit);
  [[nodiscard]] std::string_view take_string(std::string_view what);
  [[nodiscard]] Shape take_counts(std::string_view what);

  /// Checks the next value and passes over it. Returns how many levels of brackets it has.
  int64_t skip_value();

  /// Call this after the outermost value. Throws a Fault if anything follows it.
  void require_end();

 private:
  Json take_value();
  bool skip(char wanted);
  void skip_string();
  bool take_plain_counts(Shape& counts);
  [[noreturn]] void throw_syntax_fault() const;

  std::string_view text_;
  JsonDialect dialect_;
  size_t at_ = 0;
  std::deque<std::string> unescaped_;
};

}  // namespace shardkit
