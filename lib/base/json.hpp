/// Parsing and printing JSON. This header is slow to compile, so include it only where JSON is read
/// or built.
#pragma once

#include <initializer_list>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>

#include "shardkit/types.hpp"

namespace shardkit {

using Json = nlohmann::ordered_json;

/// Accepts a byte-order mark and comments. Throws Fault on bad syntax, a repeated name or excessive
/// nesting.
[[nodiscard]] Json parse_json(std::string_view text);

/// Prints `value`. Invalid UTF-8 becomes U+FFFD, and what could drive a terminal is escaped. A
/// negative `indent` gives one line.
[[nodiscard]] std::string dump_json(const Json& value, int indent = -1);

/// Adds a member that is known to be new, without the search that operator[] makes.
void append_member(Json& object, std::string name, Json value);

// Each of these throws a Fault that names `what` when the value is of another kind.
[[nodiscard]] const Json& json_member(const Json& object, const char* name);
[[nodiscard]] const Json::object_t& json_object(const Json& value, std::string_view what);
[[nodiscard]] const Json::array_t& json_array(const Json& value, std::string_view what);
[[nodiscard]] const std::string& json_string(const Json& value, std::string_view what);
[[nodiscard]] bool json_boolean(const Json& value, std::string_view what);
[[nodiscard]] std::int64_t json_count(const Json& value, std::string_view what);
[[nodiscard]] Shape json_counts(const Json& value, std::string_view what);

/// Throws a Fault, with a suggestion, if `object` has a member that is not in `known`.
void require_known_members(const Json& object, std::initializer_list<std::string_view> known);

/// Why Python's json module would refuse the text; nothing if it would load it. Python accepts NaN
/// and Infinity, repeated names and lone surrogates, but no comments. A log with one document on
/// each line passes too.
[[nodiscard]] std::optional<std::string> find_json_fault(std::string text);

/// The members of a JSON object that are integers, in text that Python's json module would load.
/// Any other text has none.
[[nodiscard]] std::map<std::string, std::int64_t> find_integer_members(std::string text);

}  // namespace shardkit
