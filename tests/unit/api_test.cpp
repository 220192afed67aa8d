/// Each job through the installed headers, as a library user calls it.
#include <doctest/doctest.h>

#include <array>
#include <atomic>
#include <filesystem>
#include <fstream>
#include <ranges>
#include <thread>

#include "shardkit/compare.hpp"
#include "shardkit/latest.hpp"
#include "shardkit/plan.hpp"
#include "shardkit/reader.hpp"
#include "shardkit/reshard.hpp"
#include "shardkit/types.hpp"
#include "tests/support/helpers.hpp"

namespace shardkit::testing {
namespace {

/// Writes DCP of one tensor of [4, 3], which counts from 0 to 11 and is split by rows in two.
std::shared_ptr<const Checkpoint> write_counting(const std::string& path,
                                                 const std::string& key = "w") {
  write_state_dict(CountingStateDict().add(key, {4, 3}, {Box{{0, 0}, {4, 3}}}).get(), path,
                   {.layout = {.world_size = 2}});
  return open_checkpoint(path);
}

std::vector<std::int32_t> read_ints(const Reader& reader, const Box& box) {
  std::vector<std::int32_t> values(volume(box.sizes));
  reader.read_box("w", box, std::as_writable_bytes(std::span(values)));
  return values;
}

std::string code_of_damage(const std::function<void()>& work) {
  try {
    work();
  } catch (const DamagedError& damage) {
    return damage.findings().at(0).code;
  }
  return "no damage";
}

TEST_CASE("inspect gives chunks, files, maps, digests and statistics") {
  const TempFolder work;
  const auto checkpoint = write_counting(work / "in");
  CHECK(describe(*checkpoint).format == "dcp");
  CHECK(describe(*checkpoint).world_size == 2);

  const Inspection inspection = inspect(*checkpoint, {.chunks = true,
                                                      .files = true,
                                                      .sharding = true,
                                                      .maps = true,
                                                      .digests = true,
                                                      .statistics = true});
  const EntryDetails& w = inspection.entries.at(0);
  CHECK(w.sharding == "dim 0 in 2");
  CHECK(w.chunks.at(1).box == Box{{2, 0}, {2, 3}});
  CHECK(w.chunks.at(1).file == "__1_0.distcp");
  CHECK(inspection.files.at(1).bytes == std::filesystem::file_size(work / "in/__1_0.distcp"));
  CHECK(inspection.ranks.at(1).bytes == 24);
  CHECK(w.map.value().edges(0) == Shape{0, 2, 4});
  CHECK(w.map.value().ranks_at({3, 1}) == std::vector{1});
  // This is hashlib's digest of numpy.arange(12, dtype="int32").
  CHECK(w.sha256 == "a4886fc88eadb553f0300776411b64c557a02e7a09f9df7da871fb2f9f4c8278");
  CHECK(w.statistics.value().mean == 5.5);
  CHECK(w.statistics.value().max == 11);
}

TEST_CASE("a reader gives any boxes, again and again and from several threads" *
          doctest::test_suite("engine")) {
  const TempFolder work;
  // It is no atomic, so ThreadSanitizer would see two calls at once.
  int progress_calls = 0;
  const Reader reader(write_counting(work / "in"),
                      {.progress = [&](int64_t, int64_t) { ++progress_calls; }});
  std::atomic<int> right = 0;
  const auto read_often = [&] {
    for (int round = 0; round < 20; ++round) {
      if (read_ints(reader, {{1, 1}, {2, 2}}) == std::vector{4, 5, 7, 8}) ++right;
      if (read_ints(reader, {{2, 0}, {1, 3}}) == std::vector{6, 7, 8}) ++right;
    }
  };
  {
    const std::jthread other(read_often);
    read_often();
  }
  CHECK(right == 80);
  // The first check of a record that is read in part reports its progress too.
  CHECK(progress_calls >= 80);
  CHECK((reader.contains("w") && !reader.contains("v")));
  CHECK(read_ints(reader, {{0, 0}, {0, 3}}).empty());
}

TEST_CASE("a reader says what is wrong with a request") {
  const TempFolder work;
  const Reader reader(write_counting(work / "in"));
  CHECK(mentions(error_of([&] { static_cast<void>(reader.entry("v")); }),
                 "has no key 'v'; did you mean 'w'?"));
  CHECK(mentions(error_of([&] {
                   read_ints(reader, {{3, 0}, {2, 3}});
                 }),
                 "are not within 'w' of shape [4, 3]"));
  CHECK(mentions(error_of([&] {
                   reader.read_box("w", {{0, 0}, {1, 1}}, {});
                 }),
                 "a buffer of 0 bytes does not suit"));
  CHECK(error_of([&] { static_cast<void>(reader.object_json("w")); }) ==
        "'w' is a tensor, not an object");

  std::filesystem::remove(work / "in/__1_0.distcp");
  CHECK(code_of_damage([&] {
          static_cast<void>(Reader(open_checkpoint(work / "in")).entry("w"));
        }) == "missing-file");
}

TEST_CASE("an object's value comes as JSON, and as a preview") {
  const auto checkpoint = open_checkpoint(SHARDKIT_TESTS_DIR "/fixtures/demo/step-1000",
                                          {.include = {"optim.param_groups.0.betas"}});
  CHECK(Reader(checkpoint).object_json("optim.param_groups.0.betas") == "[0.9,0.999]");
  CHECK(inspect(*checkpoint, {.preview_bytes = 40}).entries.at(0).preview == "(0.9, 0.999)");
}

TEST_CASE("a dry run reports the files that a cast then writes") {
  const TempFolder work;
  const auto source =
      open_checkpoint(fixture("good/version_2_14"), {.include = {"table", "step", "typo"}});
  WriteOptions options{.format = "safetensors", .dtype = DType::bfloat16, .dry_run = true};
  CHECK_THROWS_WITH_AS(convert(*source, work / "out", options),
                       "nothing is written; to accept this loss, add --allow unused-flag",
                       LossError);
  options.allow = {"unused-flag"};
  const WriteReport planned = convert(*source, work / "out", options);
  CHECK(snapshot(work.path()).empty());
  CHECK(planned.warnings.at(0).code == "unused-flag");
  CHECK(planned.key_actions.back().keys == std::vector<std::string>{"step"});

  options.dry_run = false;
  CHECK(convert(*source, work / "out", options).written_bytes == planned.files.at(0).planned_bytes);
  CHECK(list_entries(*open_checkpoint(work / "out")).at(0).dtype == DType::bfloat16);
}

TEST_CASE("convert takes just the formats that are listed as targets") {
  const TempFolder work;
  const auto source = write_counting(work / "in");
  int targets = 0;
  for (const FormatInfo& format : list_formats()) {
    INFO(format.name);
    const std::string error =
        error_of([&] { convert(*source, work / format.name, {.format = format.name}); });
    if (format.has_dialects) {
      CHECK(mentions(error, "has no config.json"));
    } else if (format.is_target) {
      ++targets;
      CHECK(counts_up(work / format.name));
    } else {
      CHECK(mentions(error, "the formats are dcp, safetensors, hf, torch"));
    }
  }
  CHECK(targets == 4);
  CHECK(error_of([&] { convert(*source, work / "out", {.format = "hf", .max_shard_bytes = 0}); }) ==
        "--max-shard-size must be above 0");
}

TEST_CASE("diff gives the numbers of a difference") {
  const TempFolder work;
  write_counting(work / "a");
  convert(*open_checkpoint(work / "a"), work / "b", {.format = "safetensors"});
  // The file ends with the last element, 11, which becomes 13.
  std::string bytes = snapshot(work / "b").at("");
  bytes[bytes.size() - 4] = 13;
  std::ofstream(work / "c") << bytes;

  const DiffReport report =
      compare(*open_checkpoint(work / "a"), *open_checkpoint(work / "c"), {.values = true});
  const NumericDifference& numbers = report.differences.at(0).numbers.value();
  CHECK(numbers.differing == 1);
  CHECK(numbers.absolute.size == 2);
  CHECK(numbers.absolute.at == Shape{3, 2});
  CHECK(numbers.relative.size == doctest::Approx(2.0 / 13));
}

TEST_CASE("find_latest passes over a damaged step, and says why") {
  const TempFolder run;
  write_counting(run / "step-9");
  write_counting(run / "step-10");
  std::filesystem::remove(run / "step-10/__0_0.distcp");
  const LatestReport report = find_latest(run.path());
  CHECK(report.path == run / "step-9");
  CHECK(report.passed_over.at(0).reason.code == "missing-file");
}

TEST_CASE("a trainer may move its pointer while a step is being copied") {
  namespace fs = std::filesystem;
  const TempFolder work;
  fs::create_directory(work / "run");
  write_counting(work / "run/step-1");
  reshard(*open_checkpoint(work / "run/step-1"), work / "run/step-2",
          {.layout = {.world_size = 4}});
  const std::string pointer = work / "run/latest";
  std::function<void(const char*)> point_to = [&](const char* step) {
    std::ofstream(pointer) << step << "\n";
  };
  std::string typed = work / "run";
  SUBCASE("a file") {}
  SUBCASE("a link") {
    point_to = [&](const char* step) {
      fs::remove(pointer);
      fs::create_directory_symlink(step, pointer);
    };
    SUBCASE("of the run that is named") {}
    SUBCASE("that is named itself") { typed = pointer; }
  }

  point_to("step-1");
  const auto step = open_checkpoint(typed);
  point_to("step-2/");
  convert(*step, work / "out", {.format = "dcp"});
  CHECK(snapshot(work / "out") == snapshot(work / "run/step-1"));
}

/// Writes a step whose parts "model" and "optimizer" have the tensors "w" and "moment".
std::shared_ptr<const Checkpoint> write_two_parts(const std::string& path) {
  write_counting(path + "/model");
  write_counting(path + "/optimizer", "moment");
  std::ofstream(path + "/notes.txt") << "kept";
  return open_checkpoint(path);
}

std::vector<std::int32_t> read_last_row(const Checkpoint& checkpoint, const std::string& key) {
  std::vector<std::int32_t> row(3);
  read_box(checkpoint, key, {{3, 0}, {1, 3}}, std::as_writable_bytes(std::span(row)));
  return row;
}

using ActionsByFile = std::map<std::string, std::string>;

ActionsByFile kinds_of(const std::vector<FileAction>& actions) {
  ActionsByFile kinds;
  for (const FileAction& action : actions) {
    CHECK_FALSE(action.reason.empty());
    kinds[action.file] = to_string(action.kind);
  }
  return kinds;
}

TEST_CASE("the options of opening reach the listing, the verdict, the plan and the output") {
  const auto source = open_checkpoint(fixture("good/version_2_14"),
                                      {.include = {"table", "nothing"}, .rename = {"table=t"}});
  const EntryInfo entry = list_entries(*source).at(0);
  CHECK(std::tuple(entry.key, entry.is_tensor, entry.dtype, entry.shape.size()) ==
        std::tuple("t", true, DType::float32, 2U));

  const ValidationReport verdict = validate(*source, {.level = ValidationLevel::deep});
  CHECK(verdict.ok);
  CHECK(verdict.findings.size() == verdict.totals.size());
  CHECK(verdict.totals.at("unmatched") == 1);

  const WriteOptions options{.layout = {.world_size = 3}, .allow = {"unused-flag"}};
  const Plan plan = make_plan(*source, PlanOptions{.write = options});
  CHECK(plan.ranks.size() == 3);
  CHECK(plan.warnings.at(0).code == "unused-flag");

  const TempFolder work;
  const WriteReport written = reshard(*source, work / "out", options);
  CHECK(written.written_bytes > 0);
  CHECK(written.warnings.at(0).severity == Severity::warning);
  CHECK(written.warnings.at(0).code == "unused-flag");

  const DiffReport changes = compare(*source, *open_checkpoint(work / "out"));
  REQUIRE(changes.size() == 1);
  CHECK(changes[0].key == "t");
  CHECK(changes[0].kind == DifferenceKind::layout);
}

TEST_CASE("a read of a part of a small record leaves no CRC unchecked") {
  const TempFolder work;
  const auto checkpoint = write_counting(work / "in");
  const Box half_a_chunk{{0, 0}, {1, 3}};
  std::vector<std::byte> out(4 * volume(half_a_chunk.sizes));
  CHECK(read_box(*checkpoint, "w", half_a_chunk, out).warnings.empty());
  CHECK(Reader(checkpoint).stream_box("w", half_a_chunk, [](auto) {}).warnings.empty());
}

TEST_CASE("a key is read from the part that has it, and from the weights first") {
  const TempFolder work;
  const auto step = write_two_parts(work / "step");
  REQUIRE(list_entries(*step).size() == 1);
  CHECK(list_entries(*step)[0].key == "w");
  CHECK(read_last_row(*step, "moment") == std::vector{9, 10, 11});
  CHECK(describe(*step, "moment").path == work / "step/optimizer");
  CHECK(Reader(step).contains("moment"));
  CHECK(mentions(error_of([&] { read_last_row(*step, "v"); }), "has no key 'v'"));

  write_counting(work / "step/scheduler", "w");
  write_counting(work / "step/sampler", "moment");
  const auto larger = open_checkpoint(work / "step");
  CHECK(describe(*larger, "w").path == work / "step/model");
  CHECK(mentions(error_of([&] { read_last_row(*larger, "moment"); }), "name one of"));
}

TEST_CASE("damage in any part makes the step unsound, and is named by its path in the step") {
  const TempFolder work;
  const ValidationReport sound = validate(*write_two_parts(work / "step"));
  CHECK(std::tuple(sound.ok, sound.part_count, sound.key_count) == std::tuple(true, 2, 2));

  std::filesystem::remove(work / "step/optimizer/__1_0.distcp");
  const auto damaged = open_checkpoint(work / "step");
  const ValidationReport report = validate(*damaged);
  CHECK_FALSE(report.ok);
  CHECK(report.findings.at(0).code == "missing-file");
  CHECK(report.findings.at(0).file == "optimizer/__1_0.distcp");
  CHECK(read_last_row(*damaged, "w") == std::vector{9, 10, 11});
  CHECK(code_of_damage([&] { reshard(*damaged, work / "out", {.layout = {.world_size = 3}}); }) ==
        "missing-file");
  CHECK_FALSE(std::filesystem::exists(work / "out"));
}

TEST_CASE("a comparison covers every part, and is the range of its differences") {
  static_assert(std::ranges::random_access_range<DiffReport>);
  const TempFolder work;
  const auto before = write_two_parts(work / "before");
  reshard(*before, work / "after", {.layout = {.world_size = 4}});
  const auto after = open_checkpoint(work / "after");

  const DiffReport of_values = compare(*before, *after, {.values = true});
  CHECK(of_values.empty());
  CHECK(of_values.compared_parts == 2);

  const DiffReport of_layouts = compare(*before, *after);
  std::vector<std::string> changed;
  for (const Difference& difference : of_layouts) {
    CHECK(difference.kind == DifferenceKind::layout);
    changed.push_back(difference.part + ": " + difference.key);
  }
  CHECK(changed == std::vector<std::string>{"model: w", "optimizer: moment"});
  REQUIRE(of_layouts.size() == 2);
  CHECK(of_layouts[1].key == "moment");
}

TEST_CASE("a plan gives each file the action that resharding then takes") {
  const TempFolder work;
  write_two_parts(work / "run/step-1");
  std::ofstream(work / "run/latest") << "step-1";
  const auto run = open_checkpoint(work / "run");
  CHECK(step_path(*run) == work / "run/step-1");

  const Plan plan = make_plan(*run, LayoutOptions{.world_size = 4});
  CHECK(kinds_of(plan.actions) == ActionsByFile{{"latest", "create"},
                                                {"model/.metadata", "rewrite"},
                                                {"model/__0_0.distcp", "rewrite"},
                                                {"model/__1_0.distcp", "rewrite"},
                                                {"notes.txt", "copy"},
                                                {"optimizer/.metadata", "rewrite"},
                                                {"optimizer/__0_0.distcp", "rewrite"},
                                                {"optimizer/__1_0.distcp", "rewrite"}});
  REQUIRE(plan.ranks.at(3).size() == 2);
  CHECK(plan.ranks[3][1].part == "optimizer");
  CHECK(plan.loads.at(3).bytes == 2 * 12);

  const WriteReport written = reshard(*run, work / "out", {.layout = {.world_size = 4}});
  CHECK(kinds_of(written.actions) == kinds_of(plan.actions));
  const Snapshot output = snapshot(work / "out");
  CHECK(output.at("latest") == "step-1");
  CHECK(output.at("step-1/notes.txt") == "kept");
  CHECK(output.contains("step-1/optimizer/__3_0.distcp"));
  CHECK(counts_up(work / "out/step-1/optimizer"));

  const WriteReport exported = convert(*run, work / "export", {.format = "safetensors"});
  CHECK(kinds_of(exported.actions).at("optimizer/.metadata") == "leave_out");
}

TEST_CASE("a step is opened, validated, resharded and listed with all of its parts") {
  const TempFolder work;
  const auto step = write_two_parts(work / "run/step-1");
  CHECK(describe(*step).parts.at(1).name == "optimizer");
  CHECK(describe(*step).path == work / "run/step-1/model");

  reshard(*step, work / "run/step-2", {.layout = {.world_size = 3}});
  const auto validate_copy = [&] {
    return validate(*open_checkpoint(work / "run/step-2"), {.against = step.get()});
  };
  CHECK(validate_copy().part_count == 2);
  std::filesystem::remove_all(work / "run/step-2/optimizer");
  CHECK(validate_copy().findings.at(0).code == "missing-part");
  const RunReport run = list_steps(work / "run");
  CHECK(run.steps.at(0).verdict == Verdict::sound);
  CHECK(run.steps.at(1).verdict == Verdict::unsound);
}

TEST_CASE("a plan is reported, saved, and then followed") {
  const TempFolder work;
  const auto source = write_counting(work / "in");
  const Plan plan = make_plan(*source, {.write = {.layout = {.world_size = 4}}, .rank = 3});
  CHECK(plan.gains == true);
  CHECK(plan.ranks.at(3).at(0).box == Box{{3, 0}, {1, 3}});
  CHECK(plan.reads.at(0).from_rank == 1);

  write_plan_file(plan, claim_plan_file(work / "plan.json"));
  reshard(*source, work / "out", {.layout = {.plan_file = work / "plan.json"}});
  CHECK(compare(*open_checkpoint(work / "plan.json"), *open_checkpoint(work / "out")).empty());
  CHECK(mentions(error_of([&] { static_cast<void>(claim_npy_file(work / "out/.metadata")); }),
                 "is another kind of file"));
  const auto write_array = [&] {
    write_npy(Reader(source), "w", {{0, 0}, {4, 3}}, {12}, claim_plan_file(work / "plan.json"));
  };
  CHECK(mentions(error_of(write_array), "was claimed for another kind of file"));
  CHECK(describe(*open_checkpoint(work / "plan.json")).format == "plan");
}

TEST_CASE("elements become numbers and text") {
  const std::array<std::uint16_t, 2> bits{0x3fc0, 0xff80};
  std::vector<double> numbers;
  decode_elements(DType::bfloat16, std::as_bytes(std::span(bits)), numbers);
  CHECK(numbers == std::vector{1.5, -std::numeric_limits<double>::infinity()});
  CHECK(element_text(DType::bfloat16, std::as_bytes(std::span(bits).first(1))) == "1.5");
  CHECK(error_of([&] {
          static_cast<void>(element_text(DType::int64, std::as_bytes(std::span(bits))));
        }) == "4 bytes are not one int64 element");
}

}  // namespace

}  // namespace shardkit::testing
