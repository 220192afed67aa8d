#include <doctest/doctest.h>

#include <algorithm>

#include "formats/pickle/access.hpp"
#include "formats/pickle/decode.hpp"
#include "formats/pickle/encode.hpp"
#include "formats/pickle/value_text.hpp"
#include "formats/torch_save/nesting.hpp"
#include "formats/torch_save/records.hpp"
#include "lib/format/frameworks.hpp"
#include "lib/io/file.hpp"
#include "lib/layout/mesh.hpp"
#include "tests/fuzz/targets.hpp"
#include "tests/support/helpers.hpp"

namespace shardkit::testing {
namespace {

using namespace std::string_literals;

std::string repeat(const std::string& part, int times) {
  std::string out;
  for (int i = 0; i < times; ++i) out += part;
  return out;
}

std::string fingerprint_of(const std::string& pickled) {
  pickle::Document document;
  return pickle::fingerprint(pickle::decode(pickled, document).root,
                             [](pickle::Value) { return ""; });
}

TEST_CASE("a tuple doubled 200 times is read, shown, compared and written in linear time") {
  const std::string pickled = "\x80\x02N" + repeat("q\0h\0\x86"s, 200) + ".";
  pickle::Document document;
  const pickle::Value root = pickle::decode(pickled, document).root;
  WorkBudget budget(std::ssize(pickled), "it");
  const std::string written = pickle::encode(root, budget);
  CHECK(written.size() < 2 * pickled.size());
  CHECK(fingerprint_of(written) == fingerprint_of(pickled));
  CHECK(pickle::to_repr(root, 20) == "(((((((((((((((((...");
  CHECK(
      mentions(error_of([&] { static_cast<void>(pickle::to_json_text(root, budget)); }), "limit"));
}

TEST_CASE("a dict that holds itself is written back, and refused as a state dict") {
  const std::string pickled = "\x80\x02}q\0X\x01\0\0\0ah\0s."s;
  pickle::Document document;
  const pickle::Value root = pickle::decode(pickled, document).root;
  WorkBudget budget(100, "it");
  const pickle::Value again =
      pickle::decode(document.keep(pickle::encode(root, budget)), document).root;
  CHECK(&again.items()[1].node() == &again.node());
  CHECK(mentions(error_of([&] { static_cast<void>(torch_save::flatten(root, {}, budget)); }),
                 "limit of 500 levels"));
}

TEST_CASE("dicts are equal in any order, and lists are not") {
  CHECK(fingerprint_of("\x80\x02}(K\1K\2K\3K\4u.") == fingerprint_of("\x80\x02}(K\3K\4K\1K\2u."));
  CHECK(fingerprint_of("\x80\x02}(K\1K\2K\3K\4u.") != fingerprint_of("\x80\x02}(K\1K\4K\3K\2u."));
  CHECK(fingerprint_of("\x80\x02](K\1K\2e.") != fingerprint_of("\x80\x02](K\2K\1e."));
}

TEST_CASE("no length in a pickle allocates more than the pickle holds") {
  for (const std::string& pickled :
       {"\x80\x04\x8d\0\0\0\0\0\0\4\0x."s, "\x80\x02j\xff\xff\xff\xff."s,
        "\x80\x02\x8b\xff\xff\xff\x7f."s}) {
    pickle::Document document;
    CHECK_THROWS_AS(pickle::decode(pickled, document), Fault);
  }
}

TEST_CASE("bytes that look like an early fetch of a slot do not hide the real one") {
  const std::string fetch_999 = "j\xe7\3\0\0"s;
  const std::string pickled =
      "\x80\x04"
      "C\5" +
      fetch_999 + repeat("K\7\x94", 1000) + fetch_999 + ".";
  pickle::Document document;
  CHECK(pickle::decode(pickled, document).root.integer() == 7);
}

TEST_CASE("a record past 4 GiB gets zip64 fields that read back") {
  /// Zeros that take no memory.
  struct Hole final : Readable {
    [[nodiscard]] int64_t size() const override { return 5 * kGiB; }
    void read_within(int64_t /*offset*/, std::span<char> into) const override {
      std::fill(into.begin(), into.end(), 0);
    }
  };
  const Frame frame = torch_save::frame_tensor(DType::uint8, Shape{5, kGiB}, std::nullopt, 7);
  Splice record;
  record.append(frame.head);
  record.append(std::make_shared<Hole>(), {0, 5 * kGiB});
  record.append(frame.tail);
  const TensorHeader header = torch_save::make_record_parser()->read_tensor(record);
  CHECK(header.shape == Shape{5, kGiB});
  CHECK(header.data.bytes.offset == std::ssize(frame.head));
  CHECK(header.data.bytes.length == 5 * kGiB);
  CHECK(header.data.crc == 7);
}

TEST_CASE("placements are read as people and PyTorch spell them") {
  for (const char* text : {"Shard(1)", " shard ( 1 ) ", "SHARD(dim=1)", "S(1)"}) {
    CHECK(to_string(parse_placement(text)) == "Shard(1)");
  }
  for (const char* text : {"Replicate", "replicate()", "R"}) {
    CHECK(to_string(parse_placement(text)) == "Replicate");
  }
  CHECK(to_string(parse_placement("_StridedShard(dim=-1, sf=2)")) == "StridedShard(-1,2)");
  for (const char* text : {"", "Shard", "Shard(0,1)", "Shard(x)", "Partial()", "StridedShard(0,0)",
                           "Shard(0", "StridedShard(0)2)"}) {
    CHECK_THROWS_AS(static_cast<void>(parse_placement(text)), Fault);
  }
}

TEST_CASE("the fuzz targets take their seeds, and survive all that they ever found") {
  for (const auto& [name, target] : fuzz::targets()) {
    for (const auto& [file, bytes] : snapshot(SHARDKIT_TESTS_DIR "/fuzz/seeds/" + name)) {
      const std::string label = fmt::format("{}/{}", name, file);
      INFO(label);
      CHECK((target(bytes) || file.starts_with("found-")));
    }
    CHECK_FALSE(target("\x80\x02("));
  }
  for (const BuiltInFile& profile : built_in_profiles()) {
    CHECK(fuzz::targets().at("texts")(profile.text));
  }
  CHECK(fuzz::targets().at("index")(read_text_file(fixture("good/version_2_14") + "/.metadata")));
  CHECK(fuzz::targets().at("record")(read_text_file(fixture("good/torch_nested") + "/model.pt")));
  CHECK(fuzz::targets().at("safetensors")(
      read_text_file(fixture("good/safetensors_dtypes") + "/model.safetensors")));
}

}  // namespace
}  // namespace shardkit::testing
