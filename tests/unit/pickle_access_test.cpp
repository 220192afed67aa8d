#include <doctest/doctest.h>

#include <optional>
#include <string>

#include "formats/pickle/access.hpp"
#include "formats/rank_files/retarget.hpp"

namespace shardkit::testing {
namespace {

/// {"key0": 0, "key1": 1, ...}
pickle::Value numbered_dict(pickle::Document& document, int item_count) {
  const pickle::Value dict = document.make(pickle::Kind::dict);
  for (int i = 0; i < item_count; ++i) {
    dict.items().push_back(document.text("key" + std::to_string(i)));
    dict.items().push_back(pickle::integer(i));
  }
  return dict;
}

/// Searches `dict` for `key` that many `times`. Returns the code of the Fault that stops it, if
/// any.
std::optional<Code> search_repeatedly(pickle::Value dict, std::string_view key, int times) {
  try {
    for (int i = 0; i < times; ++i) static_cast<void>(pickle::find_item(dict, key));
  } catch (const Fault& fault) {
    REQUIRE(fault.code().has_value());
    return fault.code();
  }
  return std::nullopt;
}

TEST_CASE("a key is found wherever it lies in a large dict") {
  pickle::Document document;
  const pickle::Value dict = numbered_dict(document, 3000);
  for (const int position : {0, 1023, 1024, 2999}) {
    CHECK(pickle::get_item(dict, "key" + std::to_string(position)).integer() == position);
  }
  CHECK(pickle::find_item(dict, "key3000") == nullptr);
}

TEST_CASE("a large dict that is searched to its end too often is past a limit") {
  pickle::Document document;
  const pickle::Value dict = numbered_dict(document, 1025);
  CHECK_FALSE(search_repeatedly(dict, "absent", 1024).has_value());
  CHECK((search_repeatedly(dict, "absent", 1) == Code::limit));
  // A caller that catches the Fault gains no further searches.
  CHECK((search_repeatedly(dict, "key1024", 1) == Code::limit));
}

TEST_CASE("objects that share a large dict share its limit on searches") {
  pickle::Document document;
  const pickle::Value state = numbered_dict(document, 1025);
  const auto attribute_of_new_object = [&] {
    const pickle::Value object = document.make(pickle::Kind::instance);
    object.set_part(pickle::ObjectPart::state, state);
    return pickle::get_attribute(object, "key1024").integer();
  };
  for (int i = 0; i < 1024; ++i) REQUIRE(attribute_of_new_object() == 1024);
  CHECK_THROWS_WITH_AS(attribute_of_new_object(),
                       "a dict of 1025 items is searched past the limit of 1024 times", Fault);
}

TEST_CASE("searches that end within the first 1,024 items of a dict have no limit") {
  pickle::Document document;
  CHECK_FALSE(search_repeatedly(numbered_dict(document, 1024), "absent", 1100).has_value());
  CHECK_FALSE(search_repeatedly(numbered_dict(document, 3000), "key1023", 1100).has_value());
}

TEST_CASE("a node that is used again starts with no searches counted") {
  pickle::Document document;
  const pickle::Value first = numbered_dict(document, 1025);
  const pickle::Node* node = &first.node();
  REQUIRE((search_repeatedly(first, "absent", 1025) == Code::limit));
  document.rewind(0);
  const pickle::Value second = numbered_dict(document, 1025);
  REQUIRE(&second.node() == node);
  CHECK_FALSE(search_repeatedly(second, "absent", 1024).has_value());
}

TEST_CASE("an attribute is dropped from either dict of a (dict, slots) state, in a copy") {
  pickle::Document document;
  const pickle::Value slots =
      document.make(pickle::Kind::dict, {document.text("slot"), pickle::integer(7)});
  const pickle::Value object = document.make(pickle::Kind::instance);
  object.set_part(pickle::ObjectPart::state,
                  document.make(pickle::Kind::tuple, {numbered_dict(document, 2), slots}));
  for (const std::string_view dropped : {"key0", "key1", "slot"}) {
    rank_files::ObjectEditor editor(document, object);
    editor.drop(dropped);
    for (const std::string_view name : {"key0", "key1", "slot"}) {
      CHECK((editor.find(name) == nullptr) == (name == dropped));
      CHECK(pickle::find_attribute(object, name) != nullptr);
    }
  }
}

}  // namespace
}  // namespace shardkit::testing
