#include "lib/base/json.hpp"

#include <algorithm>
#include <limits>

#include "lib/base/keys.hpp"
#include "lib/base/limits.hpp"
#include "lib/base/text.hpp"

namespace shardkit {
namespace {

/// nlohmann's own builder searches an ordered object for each new name, which is quadratic in the
/// number of members, and lets a repeated name replace the first in silence.
class JsonBuilder final : public nlohmann::json_sax<Json> {
 public:
  explicit JsonBuilder(Json& root) : root_(root) {}

  bool null() override { return add(nullptr); }
  bool boolean(bool value) override { return add(value); }
  bool number_integer(number_integer_t value) override { return add(value); }
  bool number_unsigned(number_unsigned_t value) override { return add(value); }
  bool number_float(number_float_t value, const string_t& /*text*/) override { return add(value); }
  bool string(string_t& value) override { return add(std::move(value)); }
  bool binary(binary_t& /*value*/) override { return false; }
  bool start_object(size_t /*count*/) override { return open(); }
  bool start_array(size_t /*count*/) override { return open(); }

  bool key(string_t& name) override {
    open_.back().names.push_back(std::move(name));
    return true;
  }

  bool end_array() override { return add(std::move(close().values)); }

  bool end_object() override {
    Level level = close();
    std::vector<std::string_view> sorted(level.names.begin(), level.names.end());
    std::sort(sorted.begin(), sorted.end());
    if (const auto twice = std::adjacent_find(sorted.begin(), sorted.end());
        twice != sorted.end()) {
      throw_damage("{} is given twice", quote(*twice));
    }
    Json object = Json::object();
    object.get_ref<Json::object_t&>().reserve(level.names.size());
    for (size_t i = 0; i < level.names.size(); ++i) {
      append_member(object, std::move(level.names[i]), std::move(level.values[i]));
    }
    return add(std::move(object));
  }

  bool parse_error(size_t /*position*/, const std::string& /*token*/,
                   const Json::exception& error) override {
    const std::string_view text = error.what();
    constexpr size_t kMostShown = 240;
    // nlohmann starts its messages with an id in brackets, which means nothing to a user.
    const size_t after_id = text.find("] ") + 2;
    throw_damage("not valid JSON: {}", printable(text.substr(after_id, kMostShown)));
  }

 private:
  struct Level {
    std::vector<std::string> names;
    Json::array_t values;
  };

  bool open() {
    open_.emplace_back();
    require_nesting(static_cast<int>(open_.size()));
    return true;
  }

  Level close() {
    Level level = std::move(open_.back());
    open_.pop_back();
    return level;
  }

  bool add(Json value) {
    if (open_.empty()) {
      root_ = std::move(value);
    } else {
      open_.back().values.push_back(std::move(value));
    }
    return true;
  }

  std::vector<Level> open_;
  Json& root_;
};

[[noreturn]] void throw_wrong_json_kind(const Json& value, std::string_view what,
                                        const char* wanted) {
  throw_damage("{} must be {}, not {}", what, wanted, shorten(dump_json(value), 40));
}

}  // namespace

Json parse_json(std::string_view text) {
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff")) {
    throw_damage("the text is UTF-16; save it as UTF-8");
  }
  Json root;
  JsonBuilder builder(root);
  Json::sax_parse(text, &builder, Json::input_format_t::json, /*strict=*/true,
                  /*ignore_comments=*/true);
  return root;
}

std::string dump_json(const Json& value, int indent) {
  return printable_json(
      value.dump(indent, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace));
}

void append_member(Json& object, std::string name, Json value) {
  object.get_ref<Json::object_t&>().emplace_back(std::move(name), std::move(value));
}

const Json& json_member(const Json& object, const char* name) {
  if (!object.is_object()) {
    throw_wrong_json_kind(object, fmt::format("what holds \"{}\"", name), "an object");
  }
  const auto found = object.find(name);
  if (found == object.end()) throw_damage("\"{}\" is missing", name);
  return *found;
}

const Json::object_t& json_object(const Json& value, std::string_view what) {
  if (!value.is_object()) throw_wrong_json_kind(value, what, "an object");
  return value.get_ref<const Json::object_t&>();
}

const Json::array_t& json_array(const Json& value, std::string_view what) {
  if (!value.is_array()) throw_wrong_json_kind(value, what, "a list");
  return value.get_ref<const Json::array_t&>();
}

const std::string& json_string(const Json& value, std::string_view what) {
  if (!value.is_string()) throw_wrong_json_kind(value, what, "a string");
  return value.get_ref<const std::string&>();
}

bool json_boolean(const Json& value, std::string_view what) {
  if (!value.is_boolean()) throw_wrong_json_kind(value, what, "true or false");
  return value.get<bool>();
}

int64_t json_count(const Json& value, std::string_view what) {
  if (!value.is_number_unsigned() ||
      value.get<std::uint64_t>() > std::uint64_t{std::numeric_limits<int64_t>::max()}) {
    throw_wrong_json_kind(value, what, "a whole number from 0 up");
  }
  return value.get<int64_t>();
}

Shape json_counts(const Json& value, std::string_view what) {
  require_ndim(json_array(value, what).size());
  Shape counts;
  for (const Json& item : value) counts.push_back(json_count(item, what));
  return counts;
}

void require_known_members(const Json& object, std::initializer_list<std::string_view> known) {
  for (const auto& [name, value] : json_object(object, "it")) {
    if (std::find(known.begin(), known.end(), name) != known.end()) continue;
    const std::string hint = did_you_mean(name, known);
    throw_damage("unknown field {}{}", quote(name),
                 hint.empty() ? "; the fields are " + join(known, ", ") : hint);
  }
}

}  // namespace shardkit
