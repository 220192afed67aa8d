/// Records that several chunks lie in: how much of them is read, and that their CRCs are checked.
#include <doctest/doctest.h>

#include <numeric>
#include <random>

#include "lib/base/limits.hpp"
#include "lib/compare/comparison.hpp"
#include "lib/compare/summary.hpp"
#include "lib/geometry/strided.hpp"
#include "lib/read/compressed_records.hpp"
#include "lib/read/scan.hpp"
#include "lib/read/storage_layouts.hpp"
#include "lib/read/walk.hpp"
#include "lib/transform/flat_space.hpp"
#include "shardkit/reader.hpp"
#include "shardkit/validate.hpp"
#include "tests/support/faulty_posix.hpp"
#include "tests/support/helpers.hpp"
#include "tests/support/memory_store.hpp"
#include "tests/support/thread_team.hpp"

namespace shardkit::testing {
namespace {

/// A file of int32 elements that each hold their own position. It logs its reads.
class LoggedFile final : public Readable {
 public:
  explicit LoggedFile(int64_t element_count) : bytes(4 * element_count, '\0') {
    for (int64_t i = 0; i < element_count; ++i) store(&bytes[4 * i], static_cast<std::int32_t>(i));
  }

  [[nodiscard]] int64_t size() const override { return std::ssize(bytes); }

  std::string bytes;
  mutable std::vector<ByteRange> reads;

 private:
  void read_within(int64_t offset, std::span<char> into) const override {
    bytes.copy(into.data(), into.size(), offset);
    const std::lock_guard lock(mutex_);
    reads.push_back({offset, std::ssize(into)});
  }

  mutable std::mutex mutex_;
};

struct ReadTotals {
  int64_t bytes = 0;
  int64_t requests = 0;
};

/// Builds a checkpoint of views of bare records, each a LoggedFile.
struct Views {
  uint32_t add_record(int64_t element_count) {
    const auto file = files.emplace_back(std::make_shared<LoggedFile>(element_count));
    stored_bytes += file->size();
    return builder.add_record({.stored = {0, file->size()},
                               .file = builder.add_file({.name = "file", .content = file}),
                               .crc = crc_of(file->bytes),
                               .bare = true});
  }

  size_t declare(const Shape& shape) {
    const std::string key = "t" + std::to_string(builder.so_far().entries().size());
    return builder.declare(Entry({.key = key, .dtype = dtype, .shape = shape}), "");
  }

  void add_chunk(size_t entry, const Box& box, uint32_t record, const View& view) {
    builder.add_chunk(entry, box, {.record = record, .view = builder.add_view(view)});
  }

  void add_tensor(const Shape& shape, uint32_t record, const View& view) {
    add_chunk(declare(shape), whole_box(shape), record, view);
  }

  /// Each rank has one record, with an equal piece of each tensor, padded where need be.
  void add_partitions(const std::vector<Shape>& shapes, int ranks) {
    int64_t length = 0;
    for (const Shape& shape : shapes) length += ceil_div(volume(shape), ranks);
    std::vector<FlatSpace> spaces(ranks);
    for (int rank = 0; rank < ranks; ++rank) {
      spaces[rank].append(length, {rank, add_record(length), builder.add_view({.strides = {1}})});
    }
    int64_t at = 0;
    for (const Shape& shape : shapes) {
      const size_t entry = declare(shape);
      const int64_t step = ceil_div(volume(shape), ranks);
      for (int rank = 0; rank < ranks; ++rank) {
        const int64_t count = std::clamp<int64_t>(volume(shape) - rank * step, 0, step);
        spaces[rank].carve(builder, entry,
                           {.flat_begin = at, .tensor_begin = rank * step, .length = count});
      }
      at += step;
    }
  }

  [[nodiscard]] StateDict get() const { return StateDictBuilder(builder).finish(); }

  /// What has been read since the last call.
  [[nodiscard]] ReadTotals take_reads() const {
    ReadTotals totals;
    for (const std::shared_ptr<LoggedFile>& file : files) {
      for (const ByteRange read : std::exchange(file->reads, {})) {
        totals.bytes += read.length;
        ++totals.requests;
      }
    }
    return totals;
  }

  StateDictBuilder builder{origin_in_memory()};
  DType dtype = DType::int32;
  std::vector<std::shared_ptr<LoggedFile>> files = {};
  int64_t stored_bytes = 0;
};

/// Whether each element of the tile holds the position in its record that its chunk's view gives.
bool follows_views(const StateDict& state_dict, const Entry& entry, const Tile& tile) {
  const Shape strides = row_major_strides(tile.box.sizes());
  bool all = true;
  for (size_t i = 0; i < entry.chunks().size(); ++i) {
    const View& view = state_dict.own_view(entry.chunks()[i]);
    for_each_cell(intersection(entry.boxes()[i], tile.box), [&](const Shape& cell) {
      const auto found = load<std::int32_t>(&tile.elements[4 * offset_in(tile.box, strides, cell)]);
      all = all && found == view.offset + offset_in(entry.boxes()[i], view.strides, cell);
    });
  }
  return all;
}

void walk_all(Source& source, const std::function<void(const Entry&, const Tile&)>& take = {}) {
  read_storage_layouts(source);
  std::vector<WalkItem> items;
  for (const Entry& entry : source.state_dict().entries()) items.push_back({.entry = &entry});
  ProgressMeter progress(source.runtime(), 0);
  const auto pass_on = [&](int /*worker*/, const Tile& tile) {
    if (take) take(*items[tile.item].entry, tile);
  };
  walk_tensors(source, items, {.take = pass_on}, progress);
}

void walk_and_verify(const StateDict& state_dict, const Runtime& runtime) {
  Source source(state_dict, runtime);
  walk_all(source);
  verify_rest(source);
}

/// A few tensors whose chunks lie anywhere in two records, with any strides.
Views random_views(std::mt19937& random) {
  const auto below = [&](int64_t limit) { return static_cast<int64_t>(random() % limit); };
  Views views;
  const int64_t length = 700 + below(300);
  const std::array records{views.add_record(length), views.add_record(length)};
  for (int64_t count = 1 + below(6); count > 0; --count) {
    const Shape shape{1 + below(12), 1 + below(16)};
    const size_t entry = views.declare(shape);
    const std::optional<size_t> twin =
        below(4) == 0 ? std::optional(views.declare(shape)) : std::nullopt;
    for (int64_t row = 0; row < shape[0];) {
      const Box box{{row, 0}, {1 + below(shape[0] - row), shape[1]}};
      const std::array<Shape, 4> choices{Shape{shape[1], 1}, Shape{shape[1] + below(30), 1},
                                         Shape{1, box.sizes[0] + below(3)},
                                         Shape{below(40), below(4)}};
      View view{.strides = choices.at(below(4))};
      const int64_t slack = length - strided_span(box.sizes, view.strides).value_or(0);
      view.offset = std::array{int64_t{0}, slack, below(slack), below(slack)}.at(below(4));
      const uint32_t record = records.at(below(2));
      views.add_chunk(entry, box, record, view);
      if (twin) views.add_chunk(*twin, box, record, view);
      row += box.sizes[0];
    }
  }
  return views;
}

struct Verdict {
  std::vector<std::string> codes;  ///< Of the damage that any member met.
  bool values_are_right = true;
};

Verdict judge(const StateDict& state_dict, const Budget& budget, int team_size) {
  Verdict verdict;
  std::mutex mutex;
  const auto catching = [&](const std::function<void()>& work) {
    try {
      work();
    } catch (const DamagedError& damage) {
      const std::lock_guard lock(mutex);
      verdict.codes.push_back(damage.findings().at(0).code);
    }
  };
  ThreadTeam::run(team_size, [&](Team& team) {
    const Runtime runtime{{}, &team};
    Source source(state_dict, runtime);
    source.set_budget(budget);
    catching([&] {
      walk_all(source, [&](const Entry& entry, const Tile& tile) {
        const std::lock_guard lock(mutex);
        if (!follows_views(state_dict, entry, tile)) verdict.values_are_right = false;
      });
    });
    catching([&] { verify_rest(source); });
  });
  return verdict;
}

/// Two views of `fused` that take turns in it, `run` elements at a time, with padding at its end.
StateDict interleaved_views_of(const StateDict& fused, int64_t run, int64_t rows) {
  StateDictBuilder builder = StateDictBuilder::sharing_storage_of(fused);
  for (const int64_t turn : {0, 1}) {
    Entry entry({.key = std::to_string(turn), .dtype = DType::int32, .shape = {rows, run}});
    entry.add_chunk(whole_box(entry.shape),
                    {.record = fused.entries()[0].chunks()[0].record,
                     .view = builder.add_view({.offset = turn * run, .strides = {2 * run, 1}})});
    builder.add_entry(std::move(entry));
  }
  return std::move(builder).finish();
}

/// The warnings of one read.
std::vector<Finding> read_with_warnings(const StateDict& state_dict, const std::string& key,
                                        const Box& box) {
  std::vector<std::byte> out(4 * volume(box.sizes));
  return read_box(checkpoint_of(state_dict), key, box, out).warnings;
}

TEST_SUITE("engine") {
  TEST_CASE("any views of sound records pass, and a flipped bit anywhere in them is found") {
    for (int seed = 0; seed < 200; ++seed) {
      INFO("seed ", seed);
      std::mt19937 random(seed);
      const Views views = random_views(random);
      const StateDict state_dict = views.get();
      const Budget budget{.workers = 1 + seed % 3,
                          .band_bytes = 16 * kKiB,
                          .tile_bytes = int64_t{64} << (random() % 9),
                          .request_bytes = int64_t{8} << (random() % 11)};
      const int team_size = 1 + seed % 4;
      const Verdict sound = judge(state_dict, budget, team_size);
      CHECK(sound.codes.empty());
      CHECK(sound.values_are_right);

      std::string& bytes = views.files.at(state_dict.entries()[0].chunks()[0].record)->bytes;
      char& byte = bytes[random() % bytes.size()];
      byte = static_cast<char>(byte ^ (1 << (random() % 8)));
      const Verdict damaged = judge(state_dict, budget, team_size);
      REQUIRE_FALSE(damaged.codes.empty());
      CHECK(std::ranges::count(damaged.codes, "checksum") == std::ssize(damaged.codes));
    }
  }

  TEST_CASE("after a walk, exactly the bytes that it did not touch are read") {
    for (int seed = 0; seed < 60; ++seed) {
      INFO("seed ", seed);
      std::mt19937 random(seed);
      const Views views = random_views(random);
      const StateDict state_dict = views.get();
      const Runtime runtime;
      Source source(state_dict, runtime);
      source.set_budget(
          {.workers = 1 + seed % 3, .band_bytes = 4 * kKiB, .tile_bytes = 256, .request_bytes = 8});
      walk_all(source);
      int64_t untouched = 0;
      for (const std::shared_ptr<LoggedFile>& file : views.files) {
        std::string touched(file->size(), 'n');
        for (const ByteRange read : file->reads) {
          touched.replace(read.offset, read.length, read.length, 'y');
        }
        if (!file->reads.empty()) untouched += std::ranges::count(touched, 'n');
      }
      static_cast<void>(views.take_reads());
      verify_rest(source);
      CHECK(views.take_reads().bytes == untouched);
    }
  }

  TEST_CASE("every job reads flat partitions once") {
    Views views{.dtype = DType::float32};
    views.add_partitions({{301, 401}, {7}, {5, 33, 101}, {1}, {100, 1001}}, 3);
    const StateDict state_dict = views.get();
    const Runtime runtime{{.threads = 3}};
    const auto check_reads = [&](const char* job, int64_t passes) {
      INFO(job);
      const int64_t bytes = views.take_reads().bytes;
      CHECK(bytes >= passes * views.stored_bytes);
      CHECK(bytes <= passes * views.stored_bytes + 2 * kKiB);
    };

    const TempFolder work;
    const WriteOptions options{.layout = {.world_size = 2}};
    write_state_dict(state_dict, work / "alone", options, runtime);
    check_reads("copy", 1);
    ThreadTeam::run(3, [&](Team& team) {
      write_state_dict(state_dict, work / "team", options, {{.threads = 2}, &team});
    });
    check_reads("copy by a team", 1);
    CHECK((snapshot(work / "alone") == snapshot(work / "team")));

    Findings warnings;
    CHECK(summarize_entries(state_dict, {.digests = true}, runtime, warnings).size() == 5);
    check_reads("digests", 1);
    CHECK(summarize_entries(state_dict, {.statistics = true}, runtime, warnings).size() == 5);
    check_reads("statistics", 1);
    for (const ValidationLevel level : {ValidationLevel::deep, ValidationLevel::finite}) {
      CHECK(validate(checkpoint_of(state_dict), {.level = level}, runtime).ok);
      check_reads("validation", 1);
    }
    CHECK(run_comparison(state_dict, state_dict, {.values = true}, runtime).differences.empty());
    check_reads("comparison with itself", 2);
  }

  TEST_CASE("a check of values reports each damaged record, and the NaN of the sound ones") {
    Views views{.dtype = DType::float32};
    for (int i = 0; i < 2; ++i) views.add_partitions({{100}, {100}}, 1);
    const uint32_t file = views.builder.add_file(
        {.name = "nan", .content = std::make_shared<MemoryBytes>(std::string(4, '\xff'))});
    views.add_tensor({1}, views.builder.add_record({.stored = {0, 4}, .file = file, .bare = true}),
                     {.strides = {1}});
    for (const std::shared_ptr<LoggedFile>& damaged : views.files) damaged->bytes[500] ^= 1;
    const StateDict state_dict = views.get();
    for (const int team_size : {1, 3}) {
      ThreadTeam::run(team_size, [&](Team& team) {
        ValidationReport report =
            validate(checkpoint_of(state_dict), {.level = ValidationLevel::finite, .team = &team});
        if (!team.leads()) return;
        CHECK(report.totals["checksum"] == 2);
        CHECK(report.totals["non-finite"] == 1);
      });
    }
  }

  TEST_CASE("the small pieces of many tensors in one record are read together") {
    Views views;
    views.add_partitions(std::vector<Shape>(40, Shape{3, 7, 11}), 20);
    walk_and_verify(views.get(), {{.threads = 1}});
    const ReadTotals totals = views.take_reads();
    CHECK(totals.bytes == views.stored_bytes);
    // There is one for each record, and another where a record ends with padding.
    CHECK(totals.requests <= 20 + 1);
  }

  TEST_CASE("the boxes that a flat range is cut into are read with one request") {
    Views views;
    const Shape shape{5, 7, 3001};
    views.add_partitions({shape}, 3);
    const StateDict state_dict = views.get();
    REQUIRE(state_dict.entries()[0].chunks().size() > 9);
    const Runtime runtime;
    Source source(state_dict, runtime);
    source.set_budget({.band_bytes = kMiB, .tile_bytes = kMiB, .request_bytes = 8});
    walk_all(source, [&](const Entry& entry, const Tile& tile) {
      CHECK(follows_views(state_dict, entry, tile));
    });
    CHECK(views.take_reads().requests == 3);
  }

  TEST_CASE("tied tensors that fall to different members of a team are not read a third time") {
    Views views;
    const uint32_t record = views.add_record(1 << 20);
    for (int name = 0; name < 2; ++name) {
      views.add_tensor({1000, 1024}, record, {.strides = {1024, 1}});
    }
    const StateDict state_dict = views.get();
    for (const int team_size : {1, 2, 3, 5}) {
      ThreadTeam::run(team_size, [&](Team& team) {
        walk_and_verify(state_dict, {{.threads = 2}, &team});
      });
      CHECK(views.take_reads().bytes == views.stored_bytes + 1000 * 1024 * 4);
    }
  }

  TEST_CASE("a view of more runs than the memory can list is still checked") {
    Views views;
    const uint32_t record = views.add_record(1500 * 200);
    for (const int64_t column : {0, 2}) {
      views.add_tensor({1500}, record, {.offset = column, .strides = {200}});
    }
    const StateDict state_dict = views.get();
    const Runtime runtime{{.memory_bytes = kMiB}};
    CHECK(error_of([&] { walk_and_verify(state_dict, runtime); }) == "no error");
    views.files[0]->bytes[4 * 1499 * 200] ^= 1;
    CHECK(mentions(error_of([&] { walk_and_verify(state_dict, runtime); }), "checksum"));
  }

  TEST_CASE("interleaved views of a record with headers read it once, compressed or not") {
    constexpr int64_t kRun = 512;
    constexpr int64_t kRows = 400;
    const Shape shape{2 * kRows + 3, kRun};
    const StateDict counting = CountingStateDict().add("w", shape, {whole_box(shape)}).get();
    for (const std::optional<int> level : {std::optional<int>(), std::optional<int>(1)}) {
      const TempFolder work;
      write_state_dict(counting, work / "in", {.zstd_level = level}, Runtime());
      FaultyPosix posix;
      Runtime runtime{{.threads = 3}};
      runtime.posix = &posix;
      const StateDict fused = read_weights(work / "in", runtime);
      const int64_t stored = fused.record(0).stored.length;
      const StateDict views = interleaved_views_of(fused, kRun, kRows);
      posix.read_bytes = 0;
      walk_and_verify(views, runtime);
      CHECK(posix.read_bytes >= stored - 4 * kKiB);
      // Each thread may read the header, and with it the first block of a compressed record.
      CHECK(posix.read_bytes < stored + runtime.threads * (level ? 128 * kKiB : 8 * kKiB));

      // With little memory, some of a compressed record goes to scratch space, and does so once.
      runtime.memory_bytes = 8 * kMiB;
      Source source(views, runtime);
      walk_all(source, [&](const Entry& entry, const Tile& tile) {
        const int64_t last_row = tile.box.end(0) - 1;
        CHECK(load<std::int32_t>(&tile.elements[tile.elements.size() - 4]) ==
              (2 * last_row + std::stoi(entry.key) + 1) * kRun - 1);
      });
      CHECK((posix.written_bytes > 0) == level.has_value());
      CHECK(posix.written_bytes < 4 * volume(shape));
    }
  }

  TEST_CASE("an unpacked record is let go once its chunks have been delivered") {
    const Runtime runtime;
    UnpackedRecords records(runtime, {.stream_bytes = kMiB});
    records.expect(7, 10);
    records.expect(7, 20);
    const std::weak_ptr<const Readable> plain =
        records.get(7, [](UnpackedRecord& record) { record.append("bytes"); });
    records.note_delivered(7, 29);
    CHECK_FALSE(plain.expired());
    records.note_delivered(7, 1);
    CHECK(plain.expired());
  }

  TEST_CASE("a read of one tensor checks the rest of its records only where that is cheap") {
    Views views;
    views.add_partitions({{10, 101}, {2200, 1000}}, 2);
    views.add_partitions({{10, 101}, {1000}}, 2);
    const StateDict state_dict = views.get();
    const auto read_whole = [&](const std::string& key) {
      return read_with_warnings(state_dict, key, whole_box(state_dict.entry(key).shape));
    };

    const std::vector<Finding> warnings = read_whole("t0");
    REQUIRE(warnings.size() == 1);
    CHECK(mentions(to_string(warnings[0]), "warning[unchecked] t0"));
    CHECK(mentions(warnings[0].message, "2 records"));
    CHECK(views.take_reads().bytes == 4 * 10 * 101);

    // The one is most of its records, and the records of the other are small.
    CHECK(read_whole("t1").empty());
    CHECK(read_whole("t2").empty());
    CHECK(views.take_reads().bytes == views.stored_bytes);
    views.files[0]->bytes.front() ^= 1;
    views.files[3]->bytes.back() ^= 1;
    CHECK(mentions(error_of([&] { read_whole("t1"); }), "checksum"));
    CHECK(mentions(error_of([&] { read_whole("t2"); }), "checksum"));
  }

  TEST_CASE("a read of a box warns of the large records that it has only a part of") {
    const int64_t columns = 600000;
    const Box top{{0, 0}, {2, columns}};
    const StateDict state_dict =
        CountingStateDict().add("w", {4, columns}, {top, {{2, 0}, {2, columns}}}).get();
    CHECK(read_with_warnings(state_dict, "w", top).empty());
    CHECK(read_with_warnings(state_dict, "w", {{1, 1}, {0, 1}}).empty());
    const std::vector<Finding> warnings =
        read_with_warnings(state_dict, "w", {{0, 0}, {3, columns}});
    REQUIRE(warnings.size() == 1);
    CHECK(mentions(warnings[0].message, "1 record,"));
  }
}

}  // namespace
}  // namespace shardkit::testing
