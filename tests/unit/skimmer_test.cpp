#include "formats/pickle/skimmer.hpp"

#include <doctest/doctest.h>

#include <random>

#include "formats/pickle/value_text.hpp"
#include "lib/io/file.hpp"
#include "tests/fuzz/condensing.hpp"

namespace shardkit::testing {
namespace {

using namespace std::string_literals;

/// Skims `object` as one of the class m.C. Slot 1 holds torch.Size, slot 2 "a", and slot 300 is the
/// last that was filled. Returns what the condenser saw, or "declined".
std::string skimmed(const std::string& object, const std::string& after = "") {
  struct Showing final : pickle::Condenser {
    int64_t condense(pickle::Value value) override {
      shown = pickle::to_repr(value, 200);
      return 0;
    }
    std::string shown = "declined";
  } condenser;
  const std::string rest = after + std::string(fuzz::kSkimmerPadding, '\0');
  const std::string bytes = object + rest;
  pickle::Document document;
  const auto global = [&](const char* module, const char* name) {
    return document.make(pickle::Kind::global, {document.text(module), document.text(name)});
  };
  pickle::Memo memo(std::string(100, '\0') + bytes, 1);
  *memo.find(1) = global("torch", "Size");
  *memo.find(2) = document.text("a");
  memo.note_filled(300);
  ByteReader input(bytes, "it");
  const int64_t token =
      pickle::Skimmer(memo, condenser, /*spent=*/nullptr).condense_next(global("m", "C"), input);
  CHECK(input.rest().size() == (token == 0 ? rest : bytes).size());
  return condenser.shown;
}

TEST_CASE("the skimmer takes objects as Python and as we write them") {
  CHECK(skimmed(")\x81\x94}\x94(h\2h\1K\7M\0\1\x86\x94\x85\x94R\x94\x8c\1b\x94Nub"s) ==
        "m.C(){'a': torch.Size((7, 256)), 'b': None}");
  CHECK(skimmed("(h\2h\1(J\xff\xff\xff\xfft\x85R\x8a\5\0\0\0\0\1tR"s) ==
        "m.C('a', torch.Size((-1,)), 4294967296)");
}

TEST_CASE("the skimmer leaves all else to the decoder") {
  CHECK(skimmed("K\1\x86R") == "declined");         // reaches beneath the class
  CHECK(skimmed(")\x81}(h\2ub") == "declined");     // a key with no value
  CHECK(skimmed(")\x81}(h\2h\3ub") == "declined");  // a reference to nothing
  CHECK(skimmed(")\x81}(h\2]ub") == "declined");    // a list
  const std::string fills_301_and_302 = ")\x81\x94}\x94(h\2Nub";
  CHECK(skimmed(fills_301_and_302, "j\x2e\1\0\0"s) == "declined");
  CHECK(skimmed(fills_301_and_302, "j\x2f\1\0\0"s) == "m.C(){'a': None}");
}

TEST_CASE("condensing changes no value of an index, whatever byte is changed") {
  const std::string index = read_text_file(SHARDKIT_TESTS_DIR "/fixtures/demo/step-1000/.metadata");
  REQUIRE(fuzz::condensing_changes_nothing(index) == true);
  std::mt19937 random(1);
  int compared = 0;
  for (int round = 0; round < 200; ++round) {
    std::string changed = index;
    changed[random() % index.size()] = index[random() % index.size()];
    const std::optional<bool> same = fuzz::condensing_changes_nothing(changed);
    CHECK(same != false);
    compared += same ? 1 : 0;
  }
  CHECK(compared > 40);
}

}  // namespace
}  // namespace shardkit::testing
