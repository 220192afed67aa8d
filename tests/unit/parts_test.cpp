/// Files that take only whole parts get the bytes of local ones, however small the parts are.
#include <doctest/doctest.h>

#include <random>

#include "lib/base/gather.hpp"
#include "lib/base/limits.hpp"
#include "lib/base/text.hpp"
#include "lib/copy/engine.hpp"
#include "lib/copy/upload_rounds.hpp"
#include "lib/write/casts.hpp"
#include "lib/write/losses.hpp"
#include "lib/write/target.hpp"
#include "lib/write/write_plan.hpp"
#include "tests/support/faulty_posix.hpp"
#include "tests/support/helpers.hpp"
#include "tests/support/memory_store.hpp"
#include "tests/support/thread_team.hpp"

namespace shardkit::testing {
namespace {

/// What the members of a team have sent.
struct Bucket {
  UploadLimits limits;
  std::mutex mutex;
  std::map<std::string, std::multimap<int64_t, std::string>> parts;

  /// Holds the parts to a store's rules as it joins them.
  [[nodiscard]] Snapshot joined() const {
    Snapshot files;
    for (const auto& [name, of_file] : parts) {
      REQUIRE(std::ssize(of_file) <= limits.most_parts);
      std::string& bytes = files[name];
      for (int64_t expected = 0; const auto& [number, part] : of_file) {
        const int64_t usual = std::ssize(of_file.begin()->second);
        REQUIRE(number == expected++);
        REQUIRE(std::ssize(bytes) == number * usual);
        REQUIRE((number == 0 || usual >= limits.usual_bytes));
        bytes += part;
      }
    }
    return files;
  }
};

class BucketFiles final : public UploadFiles {
 public:
  BucketFiles(Bucket& bucket, std::span<const OutputFile> files)
      : bucket_(bucket), files_(files.begin(), files.end()) {
    const std::lock_guard lock(bucket_.mutex);
    for (const OutputFile& file : files) bucket_.parts[file.name];
  }

  [[nodiscard]] UploadLimits limits() const override { return bucket_.limits; }
  void put(uint32_t file, int64_t number, const Readable& bytes) override {
    const std::lock_guard lock(bucket_.mutex);
    bucket_.parts[files_[file].name].emplace(number, bytes.read({0, bytes.size()}));
  }
  int64_t finish() override { return 0; }

 private:
  Bucket& bucket_;
  std::vector<OutputFile> files_;
};

class BucketSink final : public Sink {
 public:
  explicit BucketSink(Bucket& bucket) : bucket_(bucket) {}
  SinkFiles create(const std::string& /*folder*/, std::span<const OutputFile> files,
                   int64_t /*expected_bytes*/) override {
    return std::make_unique<BucketFiles>(bucket_, files);
  }

 private:
  Bucket& bucket_;
};

struct Written {
  Snapshot files;
  std::vector<std::string> warnings;

  bool operator==(const Written&) const = default;
};

struct Copied {
  std::vector<OutputFile> files;
  std::vector<std::string> warnings;  ///< They are complete only on the leader.
};

/// Does what a write of one part does between staging and committing.
Copied copy_into(Sink& sink, const StateDict& source, const WriteOptions& options,
                 const Runtime& runtime) {
  const Checkpoint checkpoint = checkpoint_of(source);
  const Recipe recipe = weights_recipe(checkpoint, options, *registry().find(options.format));
  WritePlan plan = plan_layouts(recipe, runtime);
  PartPlan& part = plan.parts.at(0);
  plan_bytes(plan, part);
  const CopyOutcome outcome = run_copy_plan(part.source.value(), part.copy, sink, /*folder=*/"");
  warn_of_cast_losses(part, outcome.losses);

  Copied copied{.files = part.copy.files};
  const std::vector<Finding> warnings = take_accepted_warnings(plan);
  for (const Finding& warning : warnings) copied.warnings.push_back(warning.message);
  return copied;
}

Written write_locally(const StateDict& source, const WriteOptions& options) {
  const TempFolder work;
  const std::unique_ptr<Target> target =
      make_local_target(work / "out", /*force=*/false, Runtime());
  Findings unused;
  target->stage(unused);
  const Copied copied = copy_into(*target, source, options, target->runtime());
  target->commit(copied.files);
  Written written{.warnings = copied.warnings};
  const Snapshot all = snapshot(work.path());
  for (const OutputFile& file : copied.files) {
    written.files[file.name] = all.at(file.name.empty() ? "out" : "out/" + file.name);
  }
  return written;
}

Written write_in_parts(const StateDict& source, const WriteOptions& options, UploadLimits limits,
                       int members, const Resources& resources) {
  Bucket bucket{.limits = limits};
  Written written;
  ThreadTeam::run(members, [&](Team& team) {
    BucketSink sink(bucket);
    const Copied copied = copy_into(sink, source, options, make_runtime(resources, &team));
    if (team.leads()) written.warnings = copied.warnings;
  });
  written.files = bucket.joined();
  return written;
}

class Chooser {
 public:
  int64_t between(int64_t least, int64_t most) {
    return std::uniform_int_distribution<int64_t>(least, most)(random_);
  }

  StateDict state_dict() {
    CountingStateDict made;
    for (int64_t number = between(1, 4); number > 0; --number) {
      Shape shape(between(0, 3));
      for (int64_t& size : shape) size = between(number == 3 ? 0 : 1, 14);
      std::vector<Box> boxes{whole_box(shape)};
      if (!shape.empty()) {
        const int64_t dim = between(0, std::ssize(shape) - 1);
        boxes.push_back(boxes[0]);
        boxes[0].sizes[dim] = boxes[1].offsets[dim] = between(0, shape[dim]);
        boxes[1].sizes[dim] -= boxes[0].sizes[dim];
      }
      made.add(fmt::format("w{}", number), shape, boxes, between(0, 1) == 1);
    }
    return made.get();
  }

  void check_same_as_local(const StateDict& source, const WriteOptions& options) {
    const Written local = write_locally(source, options);
    int64_t bytes = 0;
    for (const auto& [name, file] : local.files) bytes += std::ssize(file);
    // An index has no planned size, and so no say in the size of the parts.
    const UploadLimits limits{.usual_bytes = 1 + bytes / between(2, 400),
                              .most_parts = options.format == "dcp" ? 1000 : between(5, 1000)};
    const auto members = static_cast<int>(between(1, 3));
    const Resources resources{.threads = static_cast<int>(between(1, 3)),
                              .memory_bytes = between(0, 1) == 1 ? 64 * kMiB : 16 * kMiB};
    INFO(options.format, " in parts of ", limits.usual_bytes, " by ", members);
    CHECK((write_in_parts(source, options, limits, members, resources) == local));
  }

 private:
  std::mt19937 random_{1};
};

TEST_SUITE("engine") {
  TEST_CASE("random tensors in random parts") {
    Chooser choose;
    for (int round = 0; round < 60; ++round) {
      INFO("round ", round);
      const StateDict source = choose.state_dict();
      const auto ranks = static_cast<int>(round % 20 == 0 ? 100 : choose.between(1, 6));
      const LayoutOptions layout{.world_size = ranks, .shard_dim = -(round % 2)};
      choose.check_same_as_local(source, {.format = "dcp", .layout = layout});
      choose.check_same_as_local(source, {.format = "dcp", .layout = layout, .zstd_level = 1});
      choose.check_same_as_local(source, {.format = round % 2 == 0 ? "torch" : "safetensors"});
    }
  }

  TEST_CASE("objects, casts, compressed sources and the files of ranks in random parts") {
    Chooser choose;
    for (int round = 0; round < 3; ++round) {
      for (const char* name : {"good/objects", "good/zstd", "good/dtypes_classic_2_14"}) {
        INFO(std::string(name));
        const StateDict source = read_weights(fixture(name));
        choose.check_same_as_local(
            source, {.format = "torch", .dtype = DType::float16, .allow = {"overflow"}});
        choose.check_same_as_local(source, {.format = "dcp",
                                            .layout = {.world_size = 3},
                                            .dtype = DType::float16,
                                            .allow = {"overflow"}});
      }
      for (const char* name : {"good/verl_small", "zero/stage2-sgd", "zero/stage3-sub-groups"}) {
        INFO(std::string(name));
        const StateDict source = read_weights(fixture(name));
        choose.check_same_as_local(source,
                                   {.format = source.origin().format, .layout = {.world_size = 3}});
      }
    }
  }

  TEST_CASE("a tensor that is larger than the scratch space is compressed in slices") {
    const Shape shape{1500, 1000};
    const StateDict source = CountingStateDict().add("w", shape, {whole_box(shape)}).get();
    const WriteOptions options{
        .format = "dcp", .layout = {.world_size = 2, .shard_dim = 1}, .zstd_level = 1};
    CHECK((write_in_parts(source, options, {20'000, 10'000}, 1, {}) ==
           write_locally(source, options)));
  }

  TEST_CASE("parts cost few more reads of the source, also across a change of axis") {
    const TempFolder work;
    CountingStateDict counting;
    const Shape shape{300, 400};
    for (int i = 0; i < 20; ++i) counting.add(fmt::format("w{}", i), shape, {whole_box(shape)});
    write_state_dict(counting.get(), work / "in", {.layout = {.world_size = 2}});
    for (const int dim : {0, 1}) {
      const FaultyPosix posix;
      Runtime runtime;
      runtime.posix = &posix;
      Bucket bucket{.limits = {50'000, 10'000}};
      BucketSink sink(bucket);
      copy_into(sink, read_weights(work / "in", runtime),
                {.format = "dcp", .layout = {.world_size = 6, .shard_dim = dim}}, runtime);
      CHECK(posix.read_bytes.load() < 20 * volume(shape) * 4 * 115 / 100);
    }
  }
}

TEST_CASE("the parts that are held at once fit 2 GiB, for any size and any number of files") {
  for (const auto& [count, size] : {std::pair<int, int64_t>{1, kGiB * 1024 * 5},
                                    {8, 300 * kGiB},
                                    {5000, 100 * kMiB},
                                    {5000, kKiB}}) {
    CopyPlan plan;
    for (int i = 0; i < count; ++i) plan.append_slot(plan.add_file(std::to_string(i)), size);
    const UploadBudget budget =
        make_upload_budget(plan, {8 * kMiB, 10'000}, /*wants_long_rounds=*/true);
    CHECK(budget.part_bytes >= 5 * kMiB);
    CHECK(ceil_div(size, budget.part_bytes) <= 10'000);
    int64_t bytes = 0;
    int64_t most_parts = 0;
    for (const Round& round : plan_rounds(plan, budget)) {
      bytes += round.bytes;
      most_parts = std::max(most_parts, round.parts);
    }
    CHECK(bytes == count * size);
    CHECK((most_parts + budget.most_files + budget.spare_parts) * budget.part_bytes <= 2 * kGiB);
  }
}

TEST_CASE("progress follows the compression, and not the copy before it") {
  const TempFolder work;
  const Shape shape{2000, 1000};
  std::vector<int64_t> steps;
  int64_t total = 0;
  const auto note = [&](int64_t done, int64_t all) {
    if (all < volume(shape)) return;
    steps.push_back(done);
    total = all;
  };
  write_state_dict(CountingStateDict().add("w", shape, {whole_box(shape)}).get(), work / "out",
                   {.zstd_level = 1}, {{.threads = 1, .progress = note}});
  REQUIRE(steps.size() == static_cast<size_t>(ceil_div(total, kMiB)));
  CHECK(steps[0] == kMiB);
  CHECK(steps.back() == total);
}

}  // namespace
}  // namespace shardkit::testing
