/// Seeded property tests against models that count cells.
#include <doctest/doctest.h>
#include <rapidcheck.h>

#include <map>

#include "lib/base/limits.hpp"
#include "lib/geometry/coverage.hpp"
#include "lib/layout/load_plan.hpp"
#include "lib/read/tiling.hpp"
#include "tests/support/helpers.hpp"

namespace shardkit::testing {
namespace {

int64_t pick(int64_t least, int64_t most) {
  return *rc::gen::resize(100, rc::gen::inRange(least, most + 1));
}

Shape pick_shape(int64_t longest) {
  Shape shape(pick(0, 4));
  for (int64_t& size : shape) size = pick(1, longest);
  return shape;
}

std::vector<Box> pick_tiling(const Shape& shape) {
  std::vector<Box> boxes{whole_box(shape)};
  for (int64_t cuts = shape.empty() ? 0 : pick(0, 12); cuts > 0; --cuts) {
    Box& low = boxes[pick(0, std::ssize(boxes) - 1)];
    const int64_t dim = pick(0, std::ssize(shape) - 1);
    if (low.sizes[dim] == 1) continue;
    Box high = low;
    low.sizes[dim] = pick(1, low.sizes[dim] - 1);
    high.offsets[dim] += low.sizes[dim];
    high.sizes[dim] -= low.sizes[dim];
    boxes.insert(boxes.begin() + pick(0, std::ssize(boxes)), high);
  }
  return boxes;
}

std::map<Shape, int> count_cells(const std::vector<Box>& boxes) {
  std::map<Shape, int> counts;
  for (const Box& box : boxes) for_each_cell(box, [&](const Shape& cell) { ++counts[cell]; });
  return counts;
}

TEST_CASE("overlap, gap and bounds verdicts equal cell counting") {
  CHECK(rc::check([] {
    const Shape shape = pick_shape(6);
    std::vector<Box> boxes = pick_tiling(shape);
    for (int64_t accidents = shape.empty() ? 0 : pick(0, 2); accidents > 0; --accidents) {
      Box& victim = boxes[pick(0, std::ssize(boxes) - 1)];
      int64_t& number =
          (pick(0, 1) == 0 ? victim.offsets : victim.sizes)[pick(0, std::ssize(shape) - 1)];
      number = std::max<int64_t>(0, number + pick(-2, 2));
    }
    const std::map<Shape, int> held = count_cells(boxes);
    std::map<Shape, int> missing = count_cells({whole_box(shape)});
    bool outside = false;
    bool twice = false;
    for (const auto& [cell, count] : held) {
      outside = missing.erase(cell) == 0 || outside;
      twice = twice || count > 1;
    }
    const Coverage coverage = find_coverage(shape, box_list(shape.size(), boxes));
    RC_ASSERT(coverage.out_of_bounds.empty() != outside);
    RC_ASSERT(coverage.overlaps.empty() != twice);
    RC_ASSERT(count_cells(coverage.gaps) == missing);
    for (const auto& [a, b] : coverage.overlaps) {
      RC_ASSERT(crosses(boxes[a], boxes[b]));
    }
  }));
}

TEST_CASE("read items tile each target exactly once") {
  CHECK(rc::check([] {
    const Shape shape = pick_shape(6);
    const std::vector<Box> stored = pick_tiling(shape);
    const std::vector<Box> wanted = pick_tiling(shape);
    std::vector<std::vector<Box>> regions(wanted.size());
    for (const ReadItem& read :
         plan_reads(box_list(shape.size(), stored), box_list(shape.size(), wanted))) {
      RC_ASSERT(contains(stored[read.stored], read.region));
      regions[read.wanted].push_back(read.region);
    }
    for (size_t i = 0; i < wanted.size(); ++i) {
      RC_ASSERT(count_cells(regions[i]) == count_cells({wanted[i]}));
    }
  }));
}

TEST_CASE("bands and flat ranges go through their elements in row-major order") {
  CHECK(rc::check([] {
    const Shape shape = pick_shape(6);
    const Box whole = whole_box(shape);
    int64_t next = 0;
    const auto follow = [&](const Box& box) {
      for_each_cell(box, [&](const Shape& cell) { RC_ASSERT(cell == position_in(whole, next++)); });
    };
    const int64_t most = pick(1, 50);
    for_each_band(whole, most, box_list(shape.size(), pick_tiling(shape)), [&](const Box& band) {
      RC_ASSERT(volume(band.sizes) <= most);
      follow(band);
    });
    RC_ASSERT(next == volume(shape));

    next = pick(0, volume(shape));
    const int64_t end = pick(next, volume(shape));
    for (const Box& box : boxes_of_flat_range(shape, next, end)) follow(box);
    RC_ASSERT(next == end);
  }));
}

TEST_CASE("resharding through any chain of layouts keeps every value" *
          doctest::test_suite("engine")) {
  CHECK(rc::check([] {
    // Now and then larger than a band, at the least memory.
    const Shape shape =
        pick(0, 15) == 0 ? Shape{pick(1, 3), pick(150, 300), pick(200, 400)} : pick_shape(7);
    const TempFolder work;
    StateDict current =
        CountingStateDict().add("w", shape, pick_tiling(shape), pick(0, 1) == 1).get();
    for (int step = 0; step < 3; ++step) {
      const std::string model = work / fmt::format("model{}", step);
      write_state_dict(CountingStateDict().add("w", shape, pick_tiling(shape)).get(), model, {},
                       Runtime());
      WriteOptions options{.layout = {.like = model}};
      if (pick(0, 2) == 0)
        options.layout = {.world_size = static_cast<int>(pick(1, 9)), .shard_dim = pick(-1, 3)};
      if (pick(0, 2) == 0) options.zstd_level = 1;
      const bool needs_zstd = options.zstd_level || current.has_zstd();
      const Runtime runtime{{.threads = static_cast<int>(pick(1, 3)),
                             .memory_bytes = (needs_zstd ? 8 : 1) * pick(1, 3) * kMiB}};
      const std::string out = work / std::to_string(step);
      write_state_dict(current, out, options, runtime);
      RC_ASSERT(counts_up(out, runtime));
      current = read_weights(out);
    }
  }));
}

}  // namespace
}  // namespace shardkit::testing
