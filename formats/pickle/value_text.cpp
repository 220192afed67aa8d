#include "formats/pickle/value_text.hpp"

#include <algorithm>
#include <cmath>

#include "formats/pickle/access.hpp"
#include "formats/pickle/numpy.hpp"
#include "lib/base/json.hpp"
#include "lib/base/text.hpp"
#include "lib/format/secrets.hpp"
#include "lib/numeric/element_values.hpp"
#include "lib/read/previews.hpp"

namespace shardkit::pickle {
namespace {

/// The node that holds the elements of a set or a torch.Size, however it was spelled.
std::optional<Value> as_collection(Value value) {
  if (value.is(Kind::set) || value.is(Kind::frozenset)) return value;
  if (!value.is(Kind::call) || value.arguments().size() != 1 ||
      !value.arguments()[0].is_sequence()) {
    return std::nullopt;
  }
  const bool known = value.name() == "set" || value.name() == "frozenset" || value.name() == "Size";
  return known ? std::optional(value.arguments()[0]) : std::nullopt;
}

std::string big_integer_text(std::string_view bytes) {
  constexpr size_t kMostBytes = 128;
  if (bytes.size() > kMostBytes) return fmt::format("<an int of {} bytes>", bytes.size());
  const bool negative = (bytes.back() & 0x80) != 0;
  std::vector<int> digits{0};  // Decimal, the lowest first.
  const auto scale_and_add = [&](int factor, int carry) {
    for (size_t i = 0; i < digits.size() || carry > 0; ++i) {
      if (i == digits.size()) digits.push_back(0);
      carry += digits[i] * factor;
      digits[i] = carry % 10;
      carry /= 10;
    }
  };
  for (size_t i = bytes.size(); i-- > 0;) {
    scale_and_add(256, static_cast<unsigned char>(negative ? ~bytes[i] : bytes[i]));
  }
  // In two's complement, a negative number's magnitude is its inverted bits plus one.
  if (negative) scale_and_add(1, 1);
  std::string text = negative ? "-" : "";
  for (size_t i = digits.size(); i-- > 0;) text += static_cast<char>('0' + digits[i]);
  return text;
}

std::string real_text(double number) {
  return format_element(DType::float64, reinterpret_cast<const char*>(&number));
}

/// The distance from one element to the next along `dim`; 0 in an empty array.
int64_t step_bytes(const NumpyValue& numpy, size_t dim) {
  return numpy.data_bytes() == 0 ? 0 : numpy.strides[dim] * element_bytes(numpy.dtype);
}

/// The text that names an item: its key in a dict, the flag before it in a command line, or the
/// first of a pair. Empty if there is none.
std::string_view name_of_item(std::span<const Value> items, size_t position, bool pairs) {
  if (position == 0 || !items[position - 1].is(Kind::text)) return "";
  const std::string_view before = items[position - 1].text();
  if (pairs) return position % 2 == 1 ? before : "";
  const bool is_bare_flag = before.starts_with('-') && before.find('=') == before.npos;
  return is_bare_flag || items.size() == 2 ? before : "";
}

class ReprWriter {
 public:
  /// Secrets are masked if there is a `key`.
  ReprWriter(size_t most_bytes, const Abbreviate& abbreviate, std::optional<std::string_view> key)
      : most_bytes_(most_bytes),
        abbreviate_(abbreviate),
        masks_(key.has_value()),
        key_(key.value_or("")) {}

  std::string run(Value value) {
    write(value, 0);
    return shorten(out_, most_bytes_);
  }

 private:
  /// A password in a URL is known only by what follows it.
  static constexpr size_t kLookAhead = 4 * kKiB;

  void write(Value value, int depth) {
    if (out_.size() > most_bytes_ || depth > limits::kNesting) return;
    const std::optional<std::string> brief = abbreviate_ ? abbreviate_(value) : std::nullopt;
    if (brief) {
      out_ += *brief;
    } else if (const std::optional<NumpyValue> numpy = as_numpy(value)) {
      write_numpy(*numpy);
    } else if (const auto bytes = as_bytes(value, most_bytes_ + kLookAhead)) {
      write_string("b", *bytes);
    } else if (const auto collection = as_collection(value); collection && value.name() != "Size") {
      write_items("{", collection->items(), "}", depth);
    } else if (const Values* items = mapping_items(value)) {
      write_items("{", *items, "}", depth, /*pairs=*/true);
    } else {
      write_plain(value, depth);
    }
  }

  void write_plain(Value value, int depth) {
    switch (value.kind()) {
      case Kind::none: out_ += "None"; return;
      case Kind::boolean: out_ += value.integer() != 0 ? "True" : "False"; return;
      case Kind::integer: out_ += std::to_string(value.integer()); return;
      case Kind::big_integer: out_ += big_integer_text(value.bytes()); return;
      case Kind::real: out_ += real_text(value.real()); return;
      case Kind::text: write_string("", value.text()); return;
      case Kind::list: write_items("[", value.items(), "]", depth); return;
      case Kind::tuple:
        write_items("(", value.items(), value.items().size() == 1 ? ",)" : ")", depth);
        return;
      case Kind::global: out_ += printable(full_name(value)); return;
      case Kind::call:
      case Kind::instance: write_object(value, depth); return;
      default: out_ += "<" + describe_kind(value) + ">";
    }
  }

  void write_string(std::string_view prefix, std::string_view text) {
    if (masks_ && !text.empty() && names_a_secret(key_)) {
      out_ += kSecretMask;
      return;
    }
    text = text.substr(0, most_bytes_ + kLookAhead);
    const std::string shown = masks_ ? mask_secrets_in(text) : std::string(text);
    out_.append(prefix).append(quote(shown.substr(0, most_bytes_)));
  }

  /// An array that could never fit is shown by its dtype and shape.
  void write_numpy(const NumpyValue& numpy) {
    const std::string_view dtype = dtype_name(numpy.dtype);
    const bool may_fit =
        static_cast<size_t>(numpy.data_bytes() / element_bytes(numpy.dtype)) <= most_bytes_;
    const std::optional<std::string> elements = may_fit ? numpy.elements() : std::nullopt;
    if (!elements) {
      out_ += fmt::format("array({} {})", dtype, format_shape(numpy.shape));
    } else if (numpy.is_scalar) {
      out_ += fmt::format("np.{}({})", dtype, format_element(numpy.dtype, elements->data()));
    } else {
      out_ += "array(";
      write_elements(numpy, elements->data(), /*dim=*/0);
      out_ += fmt::format(", dtype={})", dtype);
    }
  }

  void write_elements(const NumpyValue& numpy, const char* first, size_t dim) {
    if (dim == numpy.shape.size()) {
      out_ += format_element(numpy.dtype, first);
      return;
    }
    out_ += "[";
    for (int64_t i = 0; i < numpy.shape[dim] && out_.size() <= most_bytes_; ++i) {
      if (i > 0) out_ += ", ";
      write_elements(numpy, first + i * step_bytes(numpy, dim), dim + 1);
    }
    out_ += "]";
  }

  void write_object(Value object, int depth) {
    out_ += printable(full_name(object));
    write_items("(", object.arguments(), ")", depth);
    for (const ObjectPart part : {ObjectPart::list_items, ObjectPart::state}) {
      if (!object.part(part).is(Kind::none)) write(object.part(part), depth + 1);
    }
  }

  void write_items(const char* open, std::span<const Value> items, const char* close, int depth,
                   bool pairs = false) {
    out_ += open;
    for (size_t i = 0; i < items.size() && out_.size() <= most_bytes_; ++i) {
      if (i > 0) out_ += pairs && i % 2 == 1 ? ": " : ", ";
      const size_t outer_size = key_.size();
      const std::string_view name = name_of_item(items, i, pairs);
      if (masks_ && !name.empty()) key_.append(".").append(name.substr(0, most_bytes_));
      write(items[i], depth + 1);
      key_.resize(outer_size);
    }
    out_ += close;
  }

  size_t most_bytes_;
  const Abbreviate& abbreviate_;
  bool masks_;
  std::string key_;  ///< The names that lead to the value that is being written, with dots between.
  std::string out_;
};

class JsonMaker {
 public:
  JsonMaker(WorkBudget& budget, const Abbreviate& abbreviate)
      : budget_(budget), abbreviate_(abbreviate) {}

  Json make(Value value, int depth) {
    require_nesting(depth);
    budget_.spend(kCostPerValue);
    if (const auto brief = abbreviate_ ? abbreviate_(value) : std::nullopt) return text(*brief);
    if (const std::optional<NumpyValue> numpy = as_numpy(value)) {
      if (const std::optional<std::string> elements = numpy->elements()) {
        return nested_elements(*numpy, elements->data(), /*dim=*/0);
      }
    }
    if (const auto bytes = as_bytes(value, std::string::npos)) {
      return {{"bytes", text(hex(*bytes))}};
    }
    if (const auto collection = as_collection(value)) return array(collection->items(), depth);
    if (const Values* items = mapping_items(value)) return mapping(*items, depth);
    switch (value.kind()) {
      case Kind::none: return nullptr;
      case Kind::boolean: return value.integer() != 0;
      case Kind::integer: return value.integer();
      case Kind::real:
        return std::isfinite(value.real()) ? Json(value.real()) : text(real_text(value.real()));
      case Kind::text: return text(value.text());
      case Kind::list:
      case Kind::tuple: return array(value.items(), depth);
      case Kind::call:
      case Kind::instance: return object(value, depth);
      default: return text(to_repr(value, limits::kKeyBytes));
    }
  }

 private:
  static constexpr size_t kCostPerValue = 4;

  /// Nests the elements as NumPy's tolist() does. An element that JSON has no number for is text.
  Json nested_elements(const NumpyValue& numpy, const char* first, size_t dim) {
    budget_.spend(kCostPerValue);
    if (dim == numpy.shape.size()) return element(numpy.dtype, first);
    Json out = Json::array();
    for (int64_t i = 0; i < numpy.shape[dim]; ++i) {
      out.push_back(nested_elements(numpy, first + i * step_bytes(numpy, dim), dim + 1));
    }
    return out;
  }

  Json element(DType dtype, const char* bytes) {
    if (dtype == DType::boolean) return *bytes != 0;
    if (dtype == DType::uint64) return static_cast<std::uint64_t>(decode_integer(dtype, bytes));
    if (!is_floating(dtype)) return decode_integer(dtype, bytes);
    decode_numbers(dtype, {bytes, static_cast<size_t>(element_bytes(dtype))}, numbers_);
    if (numbers_.size() == 1 && std::isfinite(numbers_[0])) return numbers_[0];
    return text(format_element(dtype, bytes));
  }

  static std::string hex(std::string_view bytes) {
    std::string out;
    for (const char byte : bytes) out += fmt::format("{:02x}", static_cast<unsigned char>(byte));
    return out;
  }

  Json text(std::string_view content) {
    budget_.spend(content.size());
    return content;
  }

  Json array(std::span<const Value> items, int depth) {
    Json out = Json::array();
    for (const Value& item : items) out.push_back(make(item, depth + 1));
    return out;
  }

  Json mapping(std::span<const Value> items, int depth) {
    Json out = Json::object();
    // Growing would copy every member with all that is in it.
    out.get_ref<Json::object_t&>().reserve(items.size() / 2);
    for (size_t i = 0; i < items.size(); i += 2) {
      std::string key = items[i].is(Kind::text) ? std::string(items[i].text())
                                                : to_repr(items[i], limits::kKeyBytes);
      budget_.spend(key.size());
      append_member(out, std::move(key), make(items[i + 1], depth + 1));
    }
    return out;
  }

  Json object(Value value, int depth) {
    constexpr size_t kMostMembers = 4;
    Json out = Json::object();
    out.get_ref<Json::object_t&>().reserve(kMostMembers);
    out["class"] = text(full_name(value));
    out["arguments"] = array(value.arguments(), depth);
    for (const auto& [name, part] :
         {std::pair("items", ObjectPart::list_items), std::pair("state", ObjectPart::state)}) {
      if (!value.part(part).is(Kind::none)) out[name] = make(value.part(part), depth + 1);
    }
    return out;
  }

  WorkBudget& budget_;
  const Abbreviate& abbreviate_;
  std::vector<double> numbers_;
};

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
        // A setting that is 0 was often written as an int, and Python takes a float in its place.
        if (value.is_number_float() && value.get<double>() != std::trunc(value.get<double>())) {
          return Value(value.get<double>());
        }
        throw_invalid("a whole number of at most 64 bits, or a fraction");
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
    Values items;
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
    Values items;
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

std::string to_repr(Value value, size_t most_bytes, const Abbreviate& abbreviate) {
  return ReprWriter(most_bytes, abbreviate, std::nullopt).run(value);
}

std::string to_masked_repr(Value value, std::string_view key, size_t most_bytes,
                           const Abbreviate& abbreviate) {
  return ReprWriter(most_bytes, abbreviate, key).run(value);
}

std::string to_json_text(Value value, WorkBudget& budget, const Abbreviate& abbreviate) {
  return dump_json(JsonMaker(budget, abbreviate).make(value, 0));
}

Value value_from_json(Value old, std::string_view json, Document& document) {
  return JsonConverter(document).convert(parse_json(json), old);
}

}  // namespace shardkit::pickle
