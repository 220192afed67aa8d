/// Computed records: their values, what is read to make them, and damage in their inputs.
#include "lib/transform/computed.hpp"

#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <fstream>
#include <numeric>
#include <random>

#include "lib/base/limits.hpp"
#include "lib/base/text.hpp"
#include "lib/compare/comparison.hpp"
#include "lib/compare/summary.hpp"
#include "lib/geometry/strided.hpp"
#include "lib/numeric/cast.hpp"
#include "lib/numeric/element_values.hpp"
#include "lib/read/scan.hpp"
#include "lib/read/storage_layouts.hpp"
#include "lib/read/walk.hpp"
#include "shardkit/inspect.hpp"
#include "shardkit/reader.hpp"
#include "shardkit/validate.hpp"
#include "tests/support/helpers.hpp"
#include "tests/support/memory_store.hpp"
#include "tests/support/thread_team.hpp"
#include "tests/support/workshop.hpp"

namespace shardkit::testing {
namespace {

std::string elements_of(const StateDict& state_dict, const std::string& key,
                        const std::optional<Box>& part = {}, const Resources& resources = {}) {
  const Entry& entry = state_dict.entry(key);
  const Box box = part.value_or(whole_box(entry.shape));
  std::string elements(entry.box_bytes(box), '\0');
  read_box(checkpoint_of(state_dict), key, box, std::as_writable_bytes(std::span(elements)),
           resources);
  return elements;
}

DiffReport compare_by_value(const StateDict& a, const StateDict& b) {
  return compare(checkpoint_of(a), checkpoint_of(b), {.values = true});
}

std::vector<Finding> damage_of(const std::function<void()>& work) {
  try {
    work();
  } catch (const DamagedError& damage) {
    return damage.findings();
  }
  return {};
}

struct WalkOutcome {
  std::vector<Finding> damage;
  int64_t right_bytes = 0;
  bool warns_of_no_checksum = false;
};

WalkOutcome walk_against(const std::vector<Modelled>& tensors, const StateDict& state_dict,
                         const Budget& budget, int team_size) {
  WalkOutcome outcome;
  std::mutex mutex;
  const auto take = [&](int /*worker*/, const Tile& tile) {
    const bool is_right = tile.elements == tensors[tile.item].elements_in(tile.box);
    const std::lock_guard lock(mutex);
    if (is_right) outcome.right_bytes += std::ssize(tile.elements);
  };
  ThreadTeam::run(team_size, [&](Team& team) {
    const Runtime runtime{{}, &team};
    Source source(state_dict, runtime);
    source.set_budget(budget);
    read_storage_layouts(source);
    std::vector<WalkItem> items;
    for (const Entry& entry : state_dict.entries()) items.push_back({.entry = &entry});
    ProgressMeter progress(runtime, 0);
    const auto met = damage_of([&] { walk_tensors(source, items, {.take = take}, progress); });
    const auto left = damage_of([&] { verify_rest(source); });
    const std::lock_guard lock(mutex);
    outcome.damage.insert(outcome.damage.end(), met.begin(), met.end());
    outcome.damage.insert(outcome.damage.end(), left.begin(), left.end());
    if (source.no_checksum_warning("")) outcome.warns_of_no_checksum = true;
  });
  return outcome;
}

/// Every job that reads all values must find `code`, and say that it is in `file`.
void check_that_jobs_find(const StateDict& state_dict, const std::string& code,
                          const std::optional<std::string>& file) {
  const TempFolder work;
  const auto errors_at = [&](ValidationLevel level) {
    return validate(checkpoint_of(state_dict), {.level = level}).findings;
  };
  const std::vector<std::vector<Finding>> by_job{
      errors_at(ValidationLevel::deep),
      errors_at(ValidationLevel::finite),
      damage_of(
          [&] { write_state_dict(state_dict, work / "out", {.layout = {.world_size = 2}}, {}); }),
      damage_of([&] { static_cast<void>(inspect(checkpoint_of(state_dict), {.digests = true})); }),
      damage_of([&] { static_cast<void>(compare_by_value(state_dict, state_dict)); }),
      damage_of([&] { elements_of(state_dict, state_dict.entries()[0].key); })};
  for (size_t job = 0; job < by_job.size(); ++job) {
    INFO("job ", job, ", ", code);
    REQUIRE(by_job[job].size() == 1);
    CHECK(by_job[job][0].code == code);
    CHECK(by_job[job][0].file == file);
  }
  CHECK(snapshot(work.path()).size() == snapshot(TempFolder().path()).size());
}

TEST_SUITE("engine") {
  TEST_CASE("any view of any computed tensor equals the model, and a flipped bit is found") {
    for (int seed = 0; seed < 300; ++seed) {
      INFO("seed ", seed);
      Workshop shop(seed);
      const std::vector<Modelled> tensors = shop.add_random_tensors();
      const StateDict state_dict = shop.with();
      const Budget budget{.workers = 1 + seed % 3,
                          .band_bytes = 16 * kKiB,
                          .tile_bytes = int64_t{64} << shop.below(9),
                          .request_bytes = int64_t{8} << shop.below(11)};
      const int team_size = 1 + seed % 4;
      int64_t bytes = 0;
      for (const Modelled& tensor : tensors) {
        bytes += std::ssize(tensor.elements);
        CHECK((elements_of(state_dict, tensor.entry.key) == tensor.elements));
      }
      const WalkOutcome sound = walk_against(tensors, state_dict, budget, team_size);
      CHECK(sound.damage.empty());
      CHECK(sound.right_bytes == bytes);
      CHECK_FALSE(sound.warns_of_no_checksum);

      const int64_t file = shop.below(std::ssize(shop.files));
      char& byte = shop.files[file]->bytes[shop.below(shop.files[file]->size())];
      byte = static_cast<char>(byte ^ (1 << shop.below(8)));
      const WalkOutcome damaged = walk_against(tensors, state_dict, budget, team_size);
      REQUIRE_FALSE(damaged.damage.empty());
      for (const Finding& finding : damaged.damage) {
        CHECK(finding.code == "checksum");
        CHECK(finding.file == std::to_string(file));
      }
    }
  }

  TEST_CASE("every writer writes computed tensors, and a team writes the same bytes") {
    const std::vector<WriteOptions> targets{
        {.layout = {.world_size = 3, .shard_largest_dim = true}},
        {.layout = {.world_size = 2}, .zstd_level = 1},
        {.format = "safetensors"},
        {.format = "torch"}};
    for (int seed = 0; seed < 12; ++seed) {
      INFO("seed ", seed);
      Workshop shop(seed);
      const std::vector<Modelled> tensors = shop.add_random_tensors();
      const StateDict state_dict = shop.with();
      const WriteOptions& options = targets[seed % targets.size()];
      const TempFolder alone;
      const TempFolder together;
      const WriteReport report = write_state_dict(state_dict, alone / "out", options, {});
      CHECK(std::ranges::count(report.warnings, "no-checksum", &Finding::code) == 0);
      const StateDict written = read_weights(alone / "out");
      for (const Modelled& tensor : tensors) {
        CHECK((elements_of(written, tensor.entry.key) == tensor.elements));
      }
      CHECK(compare_by_value(written, state_dict).differences.empty());
      if (options.zstd_level) continue;
      ThreadTeam::run(2, [&](Team& team) {
        write_state_dict(state_dict, together / "out", options, {{.threads = 2}, &team});
      });
      CHECK((snapshot(alone.path()) == snapshot(together.path())));
    }
  }

  TEST_CASE("every job reads the inputs of the usual rearrangements about once") {
    Workshop shop;
    std::vector<Entry> entries;
    SUBCASE("two matrices that are transposed and interleaved") {
      constexpr int64_t kD = 720;
      constexpr int64_t kM = 400;
      const Entry fused = shop.stored("w", DType::bfloat16, {2, 2 * kM, kD});
      const Entry input =
          shop.viewed(fused, "w", {2, kD, kM, 2}, {.strides = {2 * kM * kD, 1, kD, kM * kD}});
      entries = {reshaped(shop.builder, input, {2, kD, 2 * kM})};
    }
    SUBCASE("the rows of each head in another order") {
      const Entry rows = shop.stored("w", DType::bfloat16, {15 * 64, 960});
      const Entry input = shop.viewed(rows, "w", {15, 32, 2, 960},
                                      {.strides = {int64_t{64} * 960, 960, int64_t{32} * 960, 1}});
      entries = {reshaped(shop.builder, input, rows.shape)};
    }
    SUBCASE("blocks of float8") {
      entries = {dequantized_blocks(
          shop.builder, shop.stored("w", DType::float8_e4m3fn, {700, 900}),
          shop.stored("s", DType::float32, {6, 8}), {128, 128}, DType::bfloat16)};
    }
    SUBCASE("MXFP4") {
      constexpr int64_t kRows = 160;
      constexpr int64_t kLength = 2880;
      const Entry whole = dequantized_mxfp4(
          shop.builder, shop.stored("w", DType::uint8, {2, kRows, 90, 16}),
          shop.stored("s", DType::uint8, {2, kRows, 90}, std::string(2 * kRows * 90, '\x7f')),
          DType::bfloat16);
      SUBCASE("transposed") {
        entries = {shop.viewed(whole, "w", {2, kLength, kRows},
                               {.strides = {kRows * kLength, 1, kLength}})};
      }
      SUBCASE("as its even and its odd rows") {
        for (const int64_t turn : {0, 1}) {
          entries.push_back(shop.viewed(
              whole, std::to_string(turn), {2, kRows / 2, kLength},
              {.offset = turn * kLength, .strides = {kRows * kLength, 2 * kLength, 1}}));
        }
      }
    }
    const StateDict state_dict = shop.with(entries);
    const Runtime runtime{{.threads = 2}};
    const auto check_passes = [&](const std::string& job, double passes) {
      INFO(job);
      const double read = shop.take_passes();
      CHECK(read >= passes);
      CHECK(read <= passes * 1.1);
      CHECK(shop.requests <= 400 * passes);
    };
    const TempFolder work;
    write_state_dict(state_dict, work / "alone", {.layout = {.world_size = 2}}, runtime);
    check_passes("copy", 1);
    ThreadTeam::run(2, [&](Team& team) {
      write_state_dict(state_dict, work / "team", {.layout = {.world_size = 2}}, {{}, &team});
    });
    check_passes("copy by a team", 1);
    CHECK(inspect(checkpoint_of(state_dict), {.digests = true, .statistics = true}, runtime)
              .warnings.empty());
    check_passes("digests and statistics", 1);
    for (const ValidationLevel level : {ValidationLevel::deep, ValidationLevel::finite}) {
      CHECK(validate(checkpoint_of(state_dict), {.level = level}, runtime).findings.empty());
      check_passes("validation", 1);
    }
    const StateDict written = read_weights(work / "team", runtime);
    CHECK(run_comparison(written, state_dict, {.values = true}, runtime).differences.empty());
    check_passes("comparison", 1);
  }

  TEST_CASE("a transposed input that takes several tiles is still read once") {
    constexpr int64_t kRows = 1100;
    constexpr int64_t kLength = 720;
    Workshop shop;
    const Entry rows = shop.stored("w", DType::uint8, {2 * kRows, kLength});
    const Entry input =
        shop.viewed(rows, "w", {kLength, kRows, 2}, {.strides = {1, kLength, kRows * kLength}});
    const StateDict state_dict = shop.with({reshaped(shop.builder, input, {kLength, 2 * kRows})});
    const TempFolder work;
    write_state_dict(state_dict, work / "out", {.format = "safetensors"},
                     {{.threads = 1, .memory_bytes = 4 * kMiB}});
    CHECK(shop.take_passes() == 1);
    CHECK(shop.requests < 40);
  }

  TEST_CASE("dequantised values are those of transformers and PyTorch") {
    // The CRCs are of what convert_moe_packed_tensors() gives before it transposes, and of
    // (weights.float() * scales).to(dtype) in PyTorch 2.16, for each of kWideFloats.
    constexpr std::array<uint32_t, 4> kOfMxfp4{0x3db87f91, 0x0fe3d910, 0x698df97c, 0x3c0d5e2a};
    constexpr std::array<std::array<uint32_t, 4>, 4> kOfFloat8{
        {{0x82189728, 0x40e89144, 0x25445a94, 0x0b6de954},
         {0x86884f4e, 0xdff5fd2d, 0x068020ff, 0x0ce54117},
         {0x36ec72ad, 0xa983dd27, 0x21e614a7, 0xcd89a583},
         {0xafa4af01, 0x50469d99, 0xc873b6e2, 0x23a2bf58}}};
    Workshop shop;
    const auto crc_of_values = [&](const Entry& entry) {
      return crc_of(elements_of(shop.with({entry}), entry.key));
    };
    const auto rows_of = [](const std::string& row, int count) {
      std::string rows;
      for (int i = 0; i < count; ++i) rows += row;
      return rows;
    };
    std::string every_byte;
    std::string exponents;
    for (int bits = 0; bits < 256; ++bits) {
      every_byte += static_cast<char>(bits);
      exponents.append(16, static_cast<char>(bits));
    }
    std::string factors;
    for (uint32_t i = 0; i < 86 * 2; ++i) append(factors, i * 12345679 + 1);

    for (size_t to = 0; to < kWideFloats.size(); ++to) {
      INFO(dtype_name(kWideFloats[to]));
      CHECK(
          crc_of_values(dequantized_mxfp4(
              shop.builder, shop.stored("w", DType::uint8, {256, 16, 16}, rows_of(every_byte, 256)),
              shop.stored("s", DType::uint8, {256, 16}, exponents), kWideFloats[to])) ==
          kOfMxfp4[to]);
      for (size_t from = 0; from < kSignedFloat8s.size(); ++from) {
        // Which bits a NaN has differs between PyTorch's own kernels, so zeros take their place.
        std::vector<double> numbers;
        decode_numbers(kSignedFloat8s[from], every_byte, numbers);
        std::string row = every_byte;
        for (size_t i = 0; i < row.size(); ++i) row[i] = std::isnan(numbers[i]) ? '\0' : row[i];
        CHECK(
            crc_of_values(dequantized_blocks(
                shop.builder, shop.stored("w", kSignedFloat8s[from], {257, 256}, rows_of(row, 257)),
                shop.stored("s", DType::float32, {86, 2}, factors), {3, 130}, kWideFloats[to])) ==
            kOfFloat8[from][to]);
      }
    }
  }

  TEST_CASE("damage in an input on disk is found by every job, in the file that has it") {
    const Shape shape{8, 600};
    const StateDict counting = CountingStateDict().add("w", shape, {whole_box(shape)}).get();
    const TempFolder work;
    const auto computed = [&] {
      const StateDict stored = read_weights(work / "in");
      StateDictBuilder builder = StateDictBuilder::sharing_storage_of(stored);
      const Entry flat = reshaped(builder, stored.entry("w"), {volume(shape)});
      builder.add_entry(reshaped(builder, flat, {600, 8}));
      return std::move(builder).finish();
    };
    const std::string name = "__1_0.distcp";
    const std::string path = work / ("in/" + name);
    for (const std::optional<int> level : {std::optional<int>(1), std::optional<int>()}) {
      write_state_dict(
          counting, work / "in",
          {.layout = {.world_size = 2, .shard_dim = 1}, .zstd_level = level, .force = true}, {});
      write_state_dict(computed(), work / "out", {.layout = {.world_size = 3}, .force = true}, {});
      CHECK(counts_up(work / "out"));
      CHECK(
          validate(checkpoint_of(computed()), {.level = ValidationLevel::finite}).findings.empty());
    }
    std::fstream(path, std::ios::in | std::ios::out).seekp(5000).put('\x55');
    check_that_jobs_find(computed(), "checksum", name);
    std::filesystem::resize_file(path, 5000);
    check_that_jobs_find(computed(), "truncated-file", name);
    std::filesystem::remove(path);
    check_that_jobs_find(computed(), "missing-file", name);
  }

  TEST_CASE("a gap in an input is found by every job") {
    Workshop shop;
    Entry input({.key = "w", .dtype = DType::float32, .shape = {6}});
    input.add_chunk(Box{{0}, {4}}, shop.chunk_of(shop.noise(DType::float32, 4), {.strides = {1}}));
    check_that_jobs_find(shop.with({reshaped(shop.builder, input, {2, 3})}), "gap", std::nullopt);
  }

  TEST_CASE("the replicas of an input are compared") {
    Workshop shop;
    Entry input = shop.stored("w", DType::float32, {6});
    input.add_replica(0, shop.stored("w", DType::float32, {6}).chunks()[0]);
    const StateDict state_dict = shop.with({reshaped(shop.builder, input, {2, 3})});
    const ValidationReport report =
        validate(checkpoint_of(state_dict), {.level = ValidationLevel::deep});
    REQUIRE(report.findings.size() == 1);
    CHECK(report.findings[0].code == "replica-mismatch");
  }

  TEST_CASE(
      "a read of a small part of a computed tensor reads little, and says what is unchecked") {
    Workshop shop;
    Entry input({.key = "w", .dtype = DType::uint8, .shape = {3, 5 * kMiB}});
    for (const int64_t row : {0, 1, 2}) {
      input.add_chunk(Box{{row, 0}, {1, 5 * kMiB}},
                      shop.chunk_of(std::string(5 * kMiB, 'x'), {.strides = {0, 1}}));
    }
    const Entry whole = reshaped(shop.builder, input, {15 * kMiB});
    const StateDict state_dict =
        shop.with({shop.viewed(whole, "few", {9}, {.strides = {1}}),
                   shop.viewed(whole, "row", {5 * kMiB}, {.strides = {1}})});
    const Checkpoint checkpoint = checkpoint_of(state_dict);
    std::string row(5 * kMiB, '\0');
    CHECK(read_box(checkpoint, "row", {{0}, {5 * kMiB}}, std::as_writable_bytes(std::span(row)))
              .warnings.empty());
    CHECK(shop.take_passes() == doctest::Approx(1.0 / 3));
    std::string few(9, '\0');
    const std::vector<Finding> warnings =
        read_box(checkpoint, "few", {{0}, {9}}, std::as_writable_bytes(std::span(few))).warnings;
    CHECK(few == "xxxxxxxxx");
    CHECK(shop.take_passes() < 0.01);
    REQUIRE(warnings.size() == 1);
    CHECK(mentions(warnings[0].message, "the CRC of 1 record,"));
  }

  TEST_CASE("a reader checks a small record once, however many boxes it reads from it") {
    Workshop shop;
    Entry entry({.key = "w", .dtype = DType::uint8, .shape = {kMiB}});
    entry.add_chunk(Box{{0}, {kMiB}}, shop.chunk_of(std::string(kMiB, 'x'), {.strides = {1}}));
    const StateDict state_dict = shop.with({entry});
    const Checkpoint checkpoint = checkpoint_of(state_dict);
    const Reader reader({std::shared_ptr<void>(), &checkpoint});
    std::array<std::byte, 8> few{};
    CHECK(reader.read_box("w", {{0}, {8}}, few).warnings.empty());
    CHECK(shop.take_passes() == doctest::Approx(1).epsilon(0.01));
    for (const int64_t offset : {8, 5000, 900000}) {
      CHECK(reader.read_box("w", {{offset}, {8}}, few).warnings.empty());
    }
    CHECK(shop.take_passes() < 0.05);
  }

  TEST_CASE("zeros, scalars, empty tensors and negated views are inspected and written") {
    Workshop shop;
    std::string half;
    append(half, 0.5F);
    const Entry scalar = reshaped(shop.builder, shop.stored("half", DType::float32, {1}, half), {});
    const StateDict state_dict = shop.with(
        {scalar, shop.viewed(scalar, "minus", {}, {.negate = true}),
         zeros(shop.builder, {.key = "zeros", .dtype = DType::int64, .shape = {3, 5}}),
         zeros(shop.builder, {.key = "empty", .dtype = DType::float16, .shape = {3, 0}})});
    const Inspection inspection = inspect(checkpoint_of(state_dict), {.chunks = true,
                                                                      .files = true,
                                                                      .sharding = true,
                                                                      .maps = true,
                                                                      .preview_bytes = 9,
                                                                      .subclasses = true});
    CHECK(inspection.entries[0].preview == "0.5");
    CHECK(inspection.entries[1].preview == "-0.5");
    CHECK_FALSE(inspection.entries[0].chunks.at(0).file);
    REQUIRE(inspection.files.size() == 1);
    CHECK(inspection.files[0].chunks == 1);
    const TempFolder work;
    write_state_dict(state_dict, work / "out", {.layout = {.world_size = 2}}, {});
    const StateDict written = read_weights(work / "out");
    CHECK(elements_of(written, "zeros") == std::string(120, '\0'));
    CHECK(elements_of(state_dict, "zeros", Box{{1, 1}, {2, 2}}) == std::string(32, '\0'));
    CHECK(written.entry("empty").shape == Shape{3, 0});
  }

  TEST_CASE("computed values that overflow or differ are reported") {
    Workshop shop;
    const Entry blocks = shop.stored("w", DType::uint8, {1, 16}, std::string(16, '\x77'));
    const auto scaled_by = [&](const std::string& scale) {
      return shop.with({dequantized_mxfp4(
          shop.builder, blocks, shop.stored("s", DType::uint8, {1}, scale), DType::bfloat16)});
    };
    const StateDict infinite = scaled_by("\xfe");
    CHECK(validate(checkpoint_of(infinite), {.level = ValidationLevel::finite})
              .totals["non-finite"] == 1);
    const DiffReport report = compare_by_value(scaled_by("\x7f"), infinite);
    REQUIRE(report.differences.size() == 1);
    CHECK(report.differences[0].numbers.value_or(NumericDifference()).differing == 32);
    CHECK(report.stale_files.empty());
  }

  TEST_CASE("the buffers of nested computations come out of the memory that is allowed") {
    Workshop shop;
    const Entry flat = reshaped(shop.builder, shop.stored("w", DType::uint8, {2, 3}), {6});
    const StateDict nested = shop.with({reshaped(shop.builder, flat, {3, 2})});
    for (const int64_t memory_bytes : {kMiB, 5 * kMiB, 64 * kMiB}) {
      const Budget budget = make_budget(nested, {{.threads = 2, .memory_bytes = memory_bytes}});
      CHECK(budget.workers * (5 + 2 * 2) * budget.band_bytes <= memory_bytes);
      CHECK(budget.tile_bytes <= budget.band_bytes);
    }
  }

  TEST_CASE("inputs that do not fit are refused with their key and the reason") {
    Workshop shop;
    StateDictBuilder& builder = shop.builder;
    const Entry weights = shop.stored("w", DType::float8_e4m3fn, {5, 16});
    const Entry scales = shop.stored("s", DType::float32, {2, 4});
    const Entry blocks = shop.stored("w", DType::uint8, {5, 16});
    const DType to = DType::bfloat16;
    const auto refuses = [](std::string_view reason, const std::function<Entry()>& make) {
      const std::string message = error_of([&] { make(); });
      INFO(message);
      return message.starts_with(quote("w")) && mentions(message, reason);
    };
    CHECK(refuses("from [5, 16] to [81]", [&] { return reshaped(builder, weights, {81}); }));
    CHECK(refuses("to [-5, -16]", [&] { return reshaped(builder, weights, {-5, -16}); }));
    CHECK(refuses("it is an object",
                  [&] { return reshaped(builder, Entry({.key = "w", .is_tensor = false}), {}); }));
    CHECK(refuses("it needs [3, 4] scales", [&] {
      return dequantized_blocks(builder, weights, scales, {2, 4}, to);
    }));
    CHECK(refuses("two positive sizes", [&] {
      return dequantized_blocks(builder, weights, scales, {4, 0}, to);
    }));
    CHECK(refuses("not a float8 matrix", [&] {
      return dequantized_blocks(builder, blocks, scales, {4, 4}, to);
    }));
    CHECK(refuses("to int8", [&] {
      return dequantized_blocks(builder, weights, scales, {4, 4}, DType::int8);
    }));
    CHECK(refuses("groups of 16", [&] { return dequantized_mxfp4(builder, weights, scales, to); }));
    CHECK(refuses("it needs [5] scales of uint8",
                  [&] { return dequantized_mxfp4(builder, blocks, scales, to); }));
    CHECK(refuses("negative", [&] { return zeros(builder, {.key = "w", .shape = {-1}}); }));
  }
}

}  // namespace
}  // namespace shardkit::testing
