#include <doctest/doctest.h>

#include <stdexcept>

#include "lib/layout/flat_params.hpp"
#include "lib/transform/rename.hpp"
#include "lib/transform/select.hpp"
#include "lib/transform/unflatten.hpp"
#include "shardkit/reshard.hpp"
#include "shardkit/validate.hpp"
#include "tests/support/helpers.hpp"
#include "tests/support/memory_store.hpp"

namespace shardkit::testing {
namespace {

using Texts = std::vector<std::string>;

Texts keys_of(const StateDict& state_dict) {
  return keys_where(state_dict, [](const Entry&) { return true; });
}

std::vector<std::int32_t> read_vector(const StateDict& state_dict, const std::string& key) {
  const Shape& shape = state_dict.entry(key).shape;
  std::vector<std::int32_t> values(volume(shape));
  read_box(checkpoint_of(state_dict), key, whole_box(shape),
           std::as_writable_bytes(std::span(values)));
  return values;
}

/// The entries of several paths as one state dict, in the way that a transform joins its sources.
StateDict read_together(const Texts& paths) {
  StateDictBuilder builder;
  for (const std::string& path : paths) {
    const StateDict one = read_weights(path);
    const AdoptedStorage storage = builder.adopt_storage_of(one);
    for (const Entry& entry : one.entries()) builder.add_entry(storage.renumbered(entry));
  }
  return std::move(builder).finish();
}

TEST_CASE("the builder refuses what would break a state dict") {
  StateDictBuilder builder(origin_in_memory());
  builder.add_entry(Entry({.key = "w", .shape = {2}}));
  CHECK(error_of([&] { builder.add_entry(Entry({.key = "w"})); }) == "two values have the key 'w'");
  CHECK_THROWS_WITH_AS(builder.add_record({.file = 0}), "a record is in no file", std::logic_error);
  CHECK_THROWS_WITH_AS(builder.add_chunk(0, whole_box(Shape{2}), {.record = 0}),
                       "a chunk names a record, view or rank that does not exist",
                       std::logic_error);
  CHECK_THROWS_WITH_AS(builder.add_chunk(0, whole_box(Shape{2, 1}), {}),
                       "a chunk has the wrong number of dims", std::logic_error);
}

TEST_CASE("an entry that is past the limits is reported once, whatever else is wrong with it") {
  StateDictBuilder builder(origin_in_memory());
  builder.add_entry(Entry({.key = "w", .shape = {2}}));
  Entry huge({.key = "w", .shape = {int64_t{1} << 62}});
  huge.mark_unusable();
  builder.replace_entry(huge);
  const StateDict state_dict = std::move(builder).finish();
  Unmatched unmatched;
  CHECK(select_entries(state_dict, Texts{"w"}, {}, unmatched).findings().size() == 1);
  REQUIRE(state_dict.findings().size() == 1);
  CHECK(state_dict.findings()[0].finding.code == "limit");
}

TEST_CASE("each transform leaves its source as it was, and shares its records") {
  const StateDict source = CountingStateDict()
                               .add("_flat_param", {5}, {Box{{0}, {3}}, Box{{3}, {2}}})
                               .add("x", {1}, {Box{{0}, {1}}})
                               .get();
  const std::vector<FlatUnit> units =
      parse_flat_params("f", R"({"use_orig_params": true, "flat_params": {"_flat_param":
      {"params": [{"name": "a", "shape": [2], "offset": 0}, {"name": "b", "shape": [3], "offset": 2}]}}})");

  Unmatched unmatched;
  const StateDict selected = select_entries(source, Texts{"x"}, {}, unmatched);
  const StateDict renamed = rename_entries(source, Texts{"^x$=y"}, unmatched);
  const StateDict unflattened = unflatten(source, units);
  const StateDict repadded = repad(source, units, 4);

  CHECK(keys_of(selected) == Texts{"x"});
  CHECK(renamed.find("x") == nullptr);
  CHECK(renamed.entry("y").stored_key() == "x");
  CHECK(read_vector(unflattened, "b") == std::vector<std::int32_t>{2, 3, 4});
  CHECK(read_vector(repadded, "_flat_param") == std::vector<std::int32_t>{0, 1, 2, 3, 4, 0, 0, 0});

  CHECK(keys_of(source) == Texts{"_flat_param", "x"});
  CHECK(source.record_count() == 3);
  for (const StateDict* made : {&selected, &renamed, &unflattened, &repadded}) {
    CHECK(&made->record(2) == &source.record(2));
  }
}

TEST_CASE("a finding about a prefix goes with its entries, and holds for all if it has none") {
  const auto errors_after_selecting_model = [](const std::vector<Entry>& entries) {
    StateDictBuilder builder(origin_in_memory());
    for (const Entry& entry : entries) builder.add_entry(entry);
    builder.report(make_finding(Code::missing_file, {}), {.prefix = "optim"});
    Unmatched unmatched;
    return select_entries(std::move(builder).finish(), Texts{"model.*"}, {}, unmatched)
        .findings()
        .size();
  };
  const Entry weight({.key = "model.w"});
  CHECK(errors_after_selecting_model({weight, Entry({.key = "optim.w"})}) == 0);
  CHECK(errors_after_selecting_model({weight}) == 1);
}

TEST_CASE("a state dict of two origins in two formats is read, validated and written as one") {
  const TempFolder work;
  write_state_dict(CountingStateDict().add("a", {4}, {Box{{0}, {4}}}).get(), work / "a",
                   {.format = "safetensors"});
  write_state_dict(CountingStateDict().add("b", {6}, {Box{{0}, {6}}}).get(), work / "b",
                   {.layout = {.world_size = 3}});
  const StateDict both = read_together({work / "b", work / "a"});

  CHECK(keys_of(both) == Texts{"b", "a"});
  CHECK(both.origin_of(both.entry("a")).format == "safetensors");
  CHECK(both.origin_of(both.entry("b")).format == "dcp");
  // The first origin is the state dict's own, and the others are its inputs.
  CHECK(both.world_size() == 3);
  CHECK(read_vector(both, "b") == std::vector<std::int32_t>{0, 1, 2, 3, 4, 5});
  CHECK(validate(checkpoint_of(both), {.level = ValidationLevel::deep}).ok);

  write_state_dict(both, work / "out", {.format = "torch"});
  CHECK(keys_of(read_weights(work / "out")) == Texts{"b", "a"});
  CHECK(counts_up(work / "out"));
  CHECK(mentions(error_of([&] { write_state_dict(both, work / "b/inside", {}); }),
                 "overlaps the source"));
}

TEST_CASE("two origins may not have one key") {
  const TempFolder work;
  write_state_dict(CountingStateDict().add("a", {4}, {Box{{0}, {4}}}).get(), work / "a",
                   {.format = "safetensors"});
  CHECK(error_of([&] {
          static_cast<void>(read_together({work / "a", work / "a"}));
        }) == "two values have the key 'a'");
}

}  // namespace

}  // namespace shardkit::testing
