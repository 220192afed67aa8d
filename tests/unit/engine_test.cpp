#include <doctest/doctest.h>

#include <set>
#include <thread>

#include "lib/base/limits.hpp"
#include "lib/geometry/coverage.hpp"
#include "lib/io/output_files.hpp"
#include "lib/layout/mesh.hpp"
#include "lib/read/schedule.hpp"
#include "lib/read/storage_layouts.hpp"
#include "lib/write/write_plan.hpp"
#include "tests/support/faulty_posix.hpp"
#include "tests/support/helpers.hpp"
#include "tests/support/memory_store.hpp"
#include "tests/support/thread_team.hpp"

namespace shardkit::testing {
namespace {

std::vector<Box> cut(const Shape& shape, size_t dim, int count) {
  std::vector<Box> boxes(count, whole_box(shape));
  for (int i = 0; i < count; ++i) {
    boxes[i].offsets[dim] = torch_chunk(shape[dim], count, i).begin;
    boxes[i].sizes[dim] = torch_chunk(shape[dim], count, i).size;
  }
  return boxes;
}

/// About 7 MiB, in shapes that each need another way of tiling.
const StateDict& awkward_tensors() {
  static const StateDict made = CountingStateDict()
                                    .add("rows", {700, 600}, cut({700, 600}, 0, 3))
                                    .add("one_row", {1, 400'000}, cut({1, 400'000}, 1, 3))
                                    .add("experts", {2, 500, 400}, cut({2, 500, 400}, 2, 3))
                                    .add("transposed", {900, 500}, cut({900, 500}, 0, 1), true)
                                    .add("tiny", {5, 3}, cut({5, 3}, 0, 3))
                                    .add("scalar", {}, {Box{}})
                                    .add("empty", {0, 4}, {whole_box(Shape{0, 4})})
                                    .get();
  return made;
}

/// How a walk would cut a tensor that is copied to `targets`.
Schedule schedule_for(const Entry& entry, const BoxList* targets, const Runtime& runtime) {
  const StateDict state_dict = state_dict_of({entry});
  Source source(state_dict, runtime);
  read_storage_layouts(source);
  return make_schedule(
      source, std::vector<WalkItem>{{.entry = state_dict.entries().data(), .targets = targets}},
      *runtime.team);
}

TEST_SUITE("engine") {
  TEST_CASE("neither threads nor memory change a byte") {
    for (const std::optional<int> level : {std::optional<int>(), std::optional<int>(1)}) {
      const TempFolder work;
      const WriteOptions options{.layout = {.world_size = 4, .shard_dim = 1}, .zstd_level = level};
      for (const int threads : {1, 2, 7}) {
        write_state_dict(awkward_tensors(), work / std::to_string(threads), options,
                         {{.threads = threads, .memory_bytes = threads * threads * 4 * kMiB}});
      }
      CHECK(counts_up(work / "1"));
      CHECK((snapshot(work / "1") == snapshot(work / "2")));
      CHECK((snapshot(work / "1") == snapshot(work / "7")));
    }
  }

  TEST_CASE("each source byte is read once, also across a change of axis and from zstd") {
    for (const std::optional<int> level : {std::optional<int>(), std::optional<int>(1)}) {
      const TempFolder work;
      write_state_dict(awkward_tensors(), work / "in",
                       {.layout = {.world_size = 2, .shard_dim = 0}, .zstd_level = level},
                       Runtime());
      int64_t stored = 0;
      for (const auto& [name, bytes] : snapshot(work / "in")) stored += std::ssize(bytes);
      FaultyPosix posix;
      Runtime runtime;
      runtime.posix = &posix;
      write_state_dict(read_weights(work / "in", runtime), work / "out",
                       {.layout = {.world_size = 5, .shard_dim = -1}}, runtime);
      CHECK(posix.read_bytes >= stored);
      // Headers are read again, and with them the first block of a compressed tensor.
      CHECK(posix.read_bytes < stored + 64 * kKiB + (level ? 4 * (128 * kKiB) : 0));
      CHECK(counts_up(work / "out"));
    }
  }

  TEST_CASE("compression takes scratch space only for what the memory cannot hold") {
    const Shape shape{3000, 1000};
    const StateDict source = CountingStateDict().add("w", shape, {whole_box(shape)}).get();
    const TempFolder work;
    const auto scratch_bytes = [&](int dim, int64_t memory_bytes) {
      FaultyPosix posix;
      Runtime runtime{{.threads = 2, .memory_bytes = memory_bytes}};
      runtime.posix = &posix;
      const WriteReport report = write_state_dict(
          source, work / fmt::format("{}-{}", dim, memory_bytes / kMiB),
          {.layout = {.world_size = 4, .shard_dim = dim}, .zstd_level = 1}, runtime);
      return posix.written_bytes - report.written_bytes;
    };
    // The tensor has 11.4 MiB. Only its chunks of whole rows can be filled one by one.
    CHECK(scratch_bytes(0, 64 * kMiB) < kKiB);
    CHECK(scratch_bytes(1, 64 * kMiB) < kKiB);
    CHECK(scratch_bytes(0, 16 * kMiB) < kKiB);
    CHECK(scratch_bytes(1, 16 * kMiB) / kMiB == 4);
    CHECK((snapshot(work / "0-16") == snapshot(work / "0-64")));
    CHECK((snapshot(work / "1-16") == snapshot(work / "1-64")));
    CHECK(counts_up(work / "1-16"));
  }

  TEST_CASE("more zstd streams than fit the memory are unpacked to scratch space") {
    const TempFolder work;
    const Shape shape{400, 2000};
    write_state_dict(CountingStateDict().add("w", shape, cut(shape, 1, 10)).get(), work / "in",
                     {.zstd_level = 1}, Runtime());
    FaultyPosix posix;
    Runtime runtime{{.memory_bytes = 8 * kMiB}};
    runtime.posix = &posix;
    const WriteReport report =
        write_state_dict(read_weights(work / "in", runtime), work / "out",
                         {.layout = {.world_size = 2, .shard_dim = 0}}, runtime);
    CHECK(posix.written_bytes > report.written_bytes);
    CHECK(counts_up(work / "out"));
  }

  TEST_CASE("neighbouring tasks fill different targets, and all of them fill the tensor") {
    const Entry entry({.key = "w", .shape = {1000, 1'000'000}});
    const BoxList targets = box_list(2, cut(entry.shape, 0, 2));
    const Schedule schedule = schedule_for(entry, &targets, Runtime());
    REQUIRE(schedule.task_ends.size() > 10);
    REQUIRE(schedule.task_ends.size() == schedule.regions.size());
    BoxList bands(2);
    for (const Region& region : schedule.regions) {
      CHECK(contains(targets[bands.size() % 2], region.box));
      bands.push_back(region.box);
    }
    const Coverage coverage = find_coverage(entry.shape, bands);
    CHECK(coverage.gaps.empty());
    CHECK(coverage.overlaps.empty());
  }

  TEST_CASE("thin targets do not shorten the reads from many column shards") {
    Entry entry({.key = "w", .shape = {2048, 16384}});
    for (const Box& box : cut(entry.shape, 1, 256)) entry.add_chunk(box, {});
    const Runtime runtime{{.threads = 1}};
    const auto regions = [&](const BoxList* targets) {
      return schedule_for(entry, targets, runtime).regions.size();
    };
    const BoxList rows = box_list(2, cut(entry.shape, 0, 32));
    CHECK(regions(&rows) == regions(nullptr));
  }

  TEST_CASE("a team writes the bytes that one process writes") {
    const TempFolder work;
    write_state_dict(awkward_tensors(), work / "in", {}, Runtime());
    const StateDict source = read_weights(work / "in");
    for (const WriteOptions& options : {WriteOptions{.layout = {.world_size = 2, .shard_dim = 1}},
                                        WriteOptions{.format = "torch"}}) {
      const TempFolder outputs;
      write_state_dict(source, outputs / "alone", options, Runtime());
      ThreadTeam::run(3, [&](Team& team) {
        write_state_dict(source, outputs / "team", options, {{.threads = 2}, &team});
      });
      CHECK((snapshot(outputs / "alone") == snapshot(outputs / "team")));
    }
  }

  TEST_CASE("a team shares a file that is only copied, and checks it from the same reads") {
    const TempFolder work;
    const Shape shape{6, 1 << 20};
    write_state_dict(CountingStateDict().add("w", shape, {whole_box(shape)}).get(), work / "in.pt",
                     {.format = "torch"});
    std::array<FaultyPosix, 3> posixes;
    ThreadTeam::run(3, [&](Team& team) {
      const Runtime runtime{{.threads = 2}, &team, &posixes.at(team.member())};
      const auto checkpoint = open_checkpoint(work / "in.pt", {}, runtime);
      const WriteOptions options{.keep_format = true};
      run_write(reshard_recipe(*checkpoint, options), work / "out.pt", runtime);
    });
    for (const FaultyPosix& posix : posixes) {
      CHECK(posix.written_bytes > 7 * kMiB);
      CHECK(posix.read_bytes < 9 * kMiB);
    }
    CHECK(counts_up(work / "out.pt"));
  }

  TEST_CASE("a buffer that differs is refused behind more drifted keys than findings list") {
    StateDictBuilder builder(CountingStateDict().get().origin());
    const auto stored_as = [&](std::string bytes) {
      const uint32_t file = builder.add_file(
          {.name = "ranks", .content = std::make_shared<MemoryBytes>(std::move(bytes))});
      return Chunk{.record = builder.add_record({.stored = {0, 4}, .file = file, .bare = true}),
                   .view = builder.add_view({.strides = {1}})};
    };
    const auto add_unequal = [&](const std::string& key, Agreement agreement) {
      Entry entry({.key = key, .dtype = DType::int32, .shape = {1}});
      entry.add_chunk(whole_box(entry.shape), stored_as("ours"));
      entry.add_replica(0, stored_as("else"));
      entry.agreement = agreement;
      builder.add_entry(std::move(entry));
    };
    for (int64_t i = 0; i < kListedPerCode; ++i) {
      add_unequal(fmt::format("norm.{}.weight", i), Agreement::drifting);
    }
    add_unequal("running_mean", Agreement::none);
    const StateDict source = std::move(builder).finish();
    const TempFolder work;
    const std::string error = error_of([&] {
      write_state_dict(source, work / "out",
                       {.format = "safetensors", .allow = {"drifted-copies"}});
    });
    CHECK(mentions(error, "have different values of running_mean"));
    CHECK(snapshot(work.path()).empty());
  }

  TEST_CASE("no two members of a team write within one page") {
    constexpr int64_t kPage = 16;
    struct Recorder final : Writable {
      std::string bytes = std::string(100, '.');
      std::set<int64_t> pages;
      void write(uint32_t /*file*/, int64_t offset,
                 std::span<const std::string_view> parts) override {
        for (const std::string_view part : parts) {
          for (const char letter : part) {
            pages.insert(offset / kPage);
            bytes.at(offset++) = letter;
          }
        }
      }
    };
    std::array<Recorder, 2> files;
    ThreadTeam::run(2, [&](Team& team) {
      WholePages guard(files.at(team.member()), kPage);
      guard.write_bytes(0, team.leads() ? 0 : 40, std::string(10, team.leads() ? 'a' : 'c'));
      guard.write_bytes(0, team.leads() ? 10 : 50,
                        std::string(team.leads() ? 30 : 50, team.leads() ? 'b' : 'd'));
      guard.hand_over(team);
    });
    CHECK(files[1].pages == std::set<int64_t>{3, 4, 5});
    CHECK(files[0].bytes ==
          std::string(10, 'a') + std::string(30, 'b') + "cccccccc" + std::string(48, '.') + "dddd");
  }
}

}  // namespace
}  // namespace shardkit::testing
