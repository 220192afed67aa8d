#pragma once

#include <deque>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "lib/base/json.hpp"

namespace shardkit {

/// Walks through a large JSON document in place, without making a tree of it, so that a header with
/// a million keys costs little. It reads only objects, plain strings and lists of counts by itself,
/// and gives every other value to parse_json(). So it accepts what parse_json() accepts, and throws
/// the same Faults.
class JsonCursor {
 public:
  /// `text` must outlive the cursor. The strings that the cursor returns last as long as the
  /// cursor.
  explicit JsonCursor(std::string_view text);

  // Each of these takes the next value. If that is of another kind, the Fault calls it `what`.

  /// `visit` gets each name, and must take the value that follows it.
  void for_each_member(std::string_view what,
                       const std::function<void(std::string_view name)>& visit);
  [[nodiscard]] std::string_view take_string(std::string_view what);
  [[nodiscard]] Shape take_counts(std::string_view what);
  Json take_value();

  /// Call this after the outermost value. Throws a Fault if anything follows it.
  void require_end();

 private:
  /// Passes over space and comments. Returns 0 at the end.
  char peek();
  [[nodiscard]] size_t last_of_comment() const;
  bool skip(char wanted);
  void skip_string();
  bool take_plain_counts(Shape& counts);
  void require_distinct_names(size_t first) const;
  [[noreturn]] void throw_syntax_fault() const;

  std::string_view text_;
  size_t at_ = 0;
  std::vector<std::string_view> names_;  ///< The member names of the objects that are open.
  std::deque<std::string> unescaped_;
};

}  // namespace shardkit
