#include "formats/pickle/from_json.hpp"

#include <algorithm>

#include "formats/pickle/access.hpp"
#include "formats/pickle/numpy.hpp"
#include "lib/base/json.hpp"
#include "lib/base/text.hpp"
#include "lib/numeric/encode.hpp"

namespace shardkit::pickle {
namespace {

Kind usual_kind_for(const Json& value) {
  if (value.is_boolean()) return Kind::boolean;
  if (value.is_number_integer()) return Kind::integer;
  if (value.is_number()) return Kind::real;
  if (value.is_string()) return Kind::text;
  if (value.is_array()) return Kind::list;
  return value.is_object() ? Kind::dict : Kind::none;
}

class JsonConverter {
 public:
  explicit JsonConverter(Document& document) : document_(document) {}

  Value convert(const Json& value, Value old) {
    switch (const Kind kind = old.is(Kind::none) ? usual_kind_for(value) : old.kind()) {
      case Kind::none: return {};
      case Kind::boolean:
        if (!value.is_boolean()) throw_invalid("true or false");
        return {Kind::boolean, int64_t{value.get<bool>()}};
      case Kind::integer:
      case Kind::big_integer:
        if (const std::optional<int64_t> number = as_whole_number(value)) return integer(*number);
        throw_invalid("a whole number of at most 64 bits, since it is an int");
      case Kind::real:
        if (!value.is_number()) throw_invalid("a number");
        return Value(value.get<double>());
      case Kind::text:
        if (!value.is_string()) throw_invalid("text in double quotes");
        return document_.text(value.get<std::string>());
      case Kind::tuple:
      case Kind::list: return convert_sequence(value, kind, items_of(old));
      case Kind::dict: return convert_dict(value, items_of(old));
      default: return convert_numpy_scalar(value, old);
    }
  }

 private:
  static std::span<const Value> items_of(Value old) {
    return old.has_node() ? old.items() : std::span<const Value>();
  }

  /// Items past the end of the old ones get the type of the last.
  Value convert_sequence(const Json& value, Kind kind, std::span<const Value> old_items) {
    if (!value.is_array()) throw_invalid("a list in square brackets");
    std::vector<Value> items;
    for (const Json& item : value) {
      const size_t position = std::min(items.size(), old_items.size() - 1);
      items.push_back(convert(item, old_items.empty() ? Value() : old_items[position]));
    }
    return document_.make(kind, std::move(items));
  }

  /// JSON has only text keys, so they become integers where the old ones were.
  Value convert_dict(const Json& value, std::span<const Value> old_items) {
    if (!value.is_object()) throw_invalid("a dict in curly brackets");
    const bool has_integer_keys = !old_items.empty() && old_items[0].is(Kind::integer);
    std::vector<Value> items;
    for (const auto& [name, item] : json_object(value, "a dict")) {
      const std::optional<int64_t> number = has_integer_keys ? parse_integer(name) : std::nullopt;
      Value old;
      for (size_t i = 0; i < old_items.size(); i += 2) {
        const Value key = old_items[i];
        const bool is_match = number ? key.is(Kind::integer) && key.integer() == *number
                                     : key.is(Kind::text) && key.text() == name;
        if (is_match) old = old_items[i + 1];
      }
      items.push_back(number ? integer(*number) : document_.text(name));
      items.push_back(convert(item, old));
    }
    return document_.make(Kind::dict, std::move(items));
  }

  /// A schedule that calls NumPy leaves such learning rates behind.
  Value convert_numpy_scalar(const Json& value, Value old) {
    const std::optional<NumpyValue> scalar = as_numpy(old);
    if (!scalar || !scalar->is_scalar || scalar->is_big_endian) {
      throw_invalid("no value, since JSON cannot spell {}", describe_kind(old));
    }
    const Value data(Kind::bytes, document_.keep(encode_element(scalar->dtype, value)));
    const Value made = document_.copy(old);
    made.set_part(ObjectPart::arguments, document_.make(Kind::tuple, {old.arguments()[0], data}));
    return made;
  }

  Document& document_;
};

}  // namespace

Value value_like(Value old, std::string_view json, Document& document) {
  return JsonConverter(document).convert(parse_json(json), old);
}

}  // namespace shardkit::pickle
