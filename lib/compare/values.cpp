#include "lib/compare/comparison.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "lib/base/limits.hpp"
#include "lib/base/text.hpp"
#include "lib/compare/further_digests.hpp"
#include "lib/compare/tile_comparer.hpp"
#include "lib/read/scan.hpp"
#include "lib/read/storage_layouts.hpp"
#include "lib/read/walk.hpp"

namespace shardkit {
namespace {

LargestError locate_error(const Entry& entry, const WorstElement& worst) {
  return {worst.error, position_in(whole_box(entry.shape), worst.position)};
}

std::string describe_numbers(const Entry& entry, const NumericDifference& numbers) {
  const std::string share = fmt::format("{} of {} differ", format_count(numbers.differing),
                                        format_count(volume(entry.shape)));
  if (numbers.change.non_finite > 0) {
    const auto describe = [](const NonFiniteCount& count) {
      return fmt::format("{} NaN and {} Inf", format_count(count.nans),
                         format_count(count.infinities));
    };
    return fmt::format("{}; {} -> {}, the first change at {}", share,
                       describe(numbers.non_finite_in_a), describe(numbers.non_finite_in_b),
                       format_shape(numbers.absolute.at));
  }
  const std::optional<double> cosine = numbers.change.cosine();
  return fmt::format("{}; relative L2 {:.3g}{}; largest error {:.3g} at {}", share,
                     numbers.change.relative_l2(),
                     cosine ? fmt::format(", cosine {:.4f}", *cosine) : "", numbers.absolute.size,
                     format_shape(numbers.absolute.at));
}

/// Notes for each file of the entry whether it has a chunk that `changed`. Which input changed a
/// computed chunk is not known, so all of them count as changed.
void note_changed_files(const StateDict& state_dict, const Entry& entry,
                        const std::vector<bool>& changed, std::map<uint32_t, bool>& file_changed) {
  for (const Entry* one : state_dict.with_inputs({&entry, 1})) {
    for (uint32_t chunk = 0; chunk < one->chunks().size(); ++chunk) {
      const uint32_t record = one->chunks()[chunk].record;
      if (one->boxes()[chunk].empty() || state_dict.computed(record) != nullptr) continue;
      file_changed[state_dict.record(record).file] |= one != &entry || changed[chunk];
    }
  }
}

void add_small_records(const StateDict& state_dict, const Entry& entry,
                       std::vector<uint32_t>& records) {
  for (const Chunk& chunk : entry.chunks()) {
    const int64_t bytes = state_dict.stored_bytes(chunk);
    const bool is_stored =
        state_dict.can_read(chunk.record) && !state_dict.record(chunk.record).bare;
    if (is_stored && bytes <= kHeadBytes) records.push_back(chunk.record);
  }
}

class ValueComparison {
 public:
  ValueComparison(const StateDict& a, const StateDict& b, const Runtime& runtime,
                  DiffReport& result)
      : runtime_(halved(runtime, std::max(least_memory(a), least_memory(b)))),
        a_(a, runtime_),
        b_(b, runtime_),
        result_(result) {
    share_budgets(make_steady_budget(a, runtime_), make_steady_budget(b, runtime_));
  }

  void run(std::span<const EntryPair> pairs, std::optional<Tolerance> tolerance) {
    with_path_context(a_.state_dict(), [&] { read_storage_layouts(a_); });
    with_path_context(b_.state_dict(), [&] { read_storage_layouts(b_); });
    RecordReader a_reader(a_);
    RecordReader b_reader(b_);
    std::vector<EntryPair> walked;
    std::vector<WalkItem> items;
    const std::vector<char> have_same_records = compare_records(pairs);
    for (size_t i = 0; i < pairs.size(); ++i) {
      const EntryPair& pair = pairs[i];
      if (is_compared_by_records(pair)) {
        if (have_same_records[i] == 0) report_difference(pair, "the values differ");
      } else if (scales_of(*pair.a, a_reader) != scales_of(*pair.b, b_reader)) {
        report_difference(pair, "the scales or zero points differ");
      } else {
        walked.push_back(pair);
        items.push_back({.entry = pair.a,
                         .targets = &pair.b->boxes(),
                         .widest_element_bytes = element_bytes(pair.b->dtype),
                         .in_order = b_.state_dict().is_compressed(*pair.b),
                         .other_strides = b_.transposed_strides(*pair.b)});
      }
    }
    make_room_for_bands(a_, items);
    share_budgets(a_.budget(), with_larger_bands(b_.budget(), a_.budget().band_bytes,
                                                 b_.state_dict(), runtime_));
    std::vector<std::optional<std::string>> replicas_of_a;
    std::vector<std::optional<std::string>> replicas_of_b;
    with_path_context(a_.state_dict(), [&] {
      compare_tensors(walked, items, tolerance);
      replicas_of_a = digest_unequal_replicas(a_);
      verify_rest(a_);
    });
    with_path_context(b_.state_dict(), [&] {
      replicas_of_b = digest_unequal_replicas(b_);
      verify_rest(b_);
    });
    report_replicas(pairs, replicas_of_a, replicas_of_b);
  }

 private:
  /// Each side gets half of the memory.
  static Runtime halved(Runtime runtime, int64_t least_each) {
    runtime.memory_bytes /= 2;
    if (runtime.memory_bytes < least_each) {
      throw_cannot_run("--memory is too small: comparing these needs at least {}",
                       format_bytes(2 * least_each));
    }
    return runtime;
  }

  /// Tiles must fit the buffers of both sides.
  void share_budgets(const Budget& a, const Budget& b) {
    const int workers = std::min(a.workers, b.workers);
    const int64_t band_bytes = std::min(a.band_bytes, b.band_bytes);
    const Budget shared{
        .workers = workers,
        .planned_workers = std::min(a.planned_workers, b.planned_workers),
        .band_bytes = band_bytes,
        .tile_bytes = std::min(std::max(a.tile_bytes, b.tile_bytes), band_bytes),
        .request_bytes = std::min(std::max(a.request_bytes, b.request_bytes), band_bytes),
        .stream_bytes = std::max(a.stream_bytes * a.workers, b.stream_bytes * b.workers) / workers};
    a_.set_budget(shared);
    b_.set_budget(shared);
  }

  void report_difference(const EntryPair& pair, std::string message,
                         std::optional<NumericDifference> numbers = {}) {
    result_.differences.push_back(
        {pair.a->key, DifferenceKind::values, std::move(message), std::move(numbers)});
  }

  /// Reports the entries whose replicas differ, unless their values already do.
  void report_replicas(std::span<const EntryPair> pairs,
                       std::span<const std::optional<std::string>> of_a,
                       std::span<const std::optional<std::string>> of_b) {
    std::set<std::string> reported;
    for (const Difference& difference : result_.differences) reported.insert(difference.key);
    for (const EntryPair& pair : pairs) {
      const std::optional<std::string>& in_a = of_a[a_.state_dict().position_of(*pair.a)];
      const std::optional<std::string>& in_b = of_b[b_.state_dict().position_of(*pair.b)];
      if (in_a == in_b || reported.contains(pair.a->key)) continue;
      result_.differences.push_back(
          {pair.a->key, DifferenceKind::replicas,
           describe_unequal_replicas(in_a.has_value(), in_b.has_value())});
    }
  }

  /// Objects and foreign tensors can be compared only chunk by chunk.
  [[nodiscard]] bool is_compared_by_records(const EntryPair& pair) const {
    return !pair.a->is_tensor || a_.storage_layout_of(*pair.a).is_foreign() ||
           b_.storage_layout_of(*pair.b).is_foreign();
  }

  /// Tells for each pair that is compared by its records whether they are the same. The pairs go in
  /// batches, whose small records share requests.
  std::vector<char> compare_records(std::span<const EntryPair> pairs) {
    const Budget& budget = a_.budget();
    const auto batch_size =
        static_cast<size_t>(std::max<int64_t>(1, budget.tile_bytes / kHeadBytes));
    std::vector<size_t> chosen;
    for (size_t i = 0; i < pairs.size(); ++i) {
      if (is_compared_by_records(pairs[i])) chosen.push_back(i);
    }
    std::vector<char> are_same(pairs.size());
    PerWorker<RecordReader> a_readers(budget.workers);
    PerWorker<RecordReader> b_readers(budget.workers);
    const auto tasks = ceil_div(std::ssize(chosen), static_cast<int64_t>(batch_size));
    parallel_for(tasks, budget.workers, [&](int worker, size_t task) {
      runtime_.check_cancelled();
      const auto rest = std::span(chosen).subspan(task * batch_size);
      const auto batch = rest.first(std::min(batch_size, rest.size()));
      std::vector<uint32_t> of_a;
      std::vector<uint32_t> of_b;
      for (const size_t i : batch) {
        add_small_records(a_.state_dict(), *pairs[i].a, of_a);
        add_small_records(b_.state_dict(), *pairs[i].b, of_b);
      }
      RecordReader& a_reader = a_readers.get(worker, a_);
      RecordReader& b_reader = b_readers.get(worker, b_);
      a_reader.read_ahead(of_a);
      b_reader.read_ahead(of_b);
      for (const size_t i : batch) are_same[i] = char{same_records(pairs[i], a_reader, b_reader)};
    });
    return are_same;
  }

  bool same_records(const EntryPair& pair, RecordReader& a_reader, RecordReader& b_reader) {
    const BoxIndex index(pair.b->boxes());
    bool same = true;
    for (uint32_t i = 0; same && i < pair.a->chunks().size(); ++i) {
      if (pair.a->boxes()[i].empty()) continue;
      std::vector<uint32_t> found = index.find(pair.a->boxes()[i]);
      std::erase_if(found, [&](uint32_t chunk) { return pair.b->boxes()[chunk].empty(); });
      if (found.size() != 1 || !same_box(pair.a->boxes()[i], pair.b->boxes()[found[0]]) ||
          is_bare(a_, {pair.a, i}) || is_bare(b_, {pair.b, found[0]})) {
        throw_cannot_run(
            "{} is a tensor subclass that is stored differently in the two, and cannot be "
            "compared; leave it out with --exclude",
            quote(pair.a->key));
      }
      std::unique_ptr<Readable> a_bytes;
      std::unique_ptr<Readable> b_bytes;
      with_path_context(a_.state_dict(), [&] {
        a_bytes = read_whole_record(a_reader, {pair.a, i});
      });
      with_path_context(b_.state_dict(), [&] {
        b_bytes = read_whole_record(b_reader, {pair.b, found[0]});
      });
      same = with_file_context(a_.state_dict(), {pair.a, i}, [&] {
        return a_reader.parser_of({pair.a, i}).same_value(*a_bytes, *b_bytes);
      });
      a_reader.drop_scratch();
      b_reader.drop_scratch();
    }
    return same;
  }

  static bool is_bare(const Source& source, ChunkRef chunk) {
    return source.state_dict().record(chunk.chunk().record).bare;
  }

  void compare_tensors(std::span<const EntryPair> pairs, std::span<const WalkItem> items,
                       std::optional<Tolerance> tolerance) {
    // The errors are merged in the order of the tasks, so that rounding does not depend on which
    // thread was quicker.
    std::map<std::pair<size_t, size_t>, ValueErrors> by_item_and_task;
    std::vector<std::vector<bool>> changed(pairs.size());
    PerWorker<TileComparer> comparers(a_.budget().workers);
    std::mutex mutex;
    const auto take = [&](int worker, const Tile& tile) {
      std::vector<uint32_t> chunks;
      const ValueErrors found =
          comparers.get(worker, b_, tolerance).compare(pairs[tile.item], tile, chunks);
      const std::lock_guard lock(mutex);
      by_item_and_task[{tile.item, tile.task}].merge(found);
      changed[tile.item].resize(pairs[tile.item].b->chunks().size());
      for (const uint32_t chunk : chunks) changed[tile.item][chunk] = true;
    };
    ProgressMeter progress(runtime_, walk_bytes(a_, items));
    walk_tensors(
        a_, items,
        {.take = take,
         .announce =
             [&](int worker, std::span<const Region> tiles) {
               comparers.get(worker, b_, tolerance).read_ahead(pairs, tiles);
             },
         .finish_task = [&](int worker) { comparers.get(worker, b_, tolerance).finish_task(); }},
        progress);

    std::vector<ValueErrors> errors(pairs.size());
    for (const auto& [item_and_task, part] : by_item_and_task) {
      errors[item_and_task.first].merge(part);
    }
    report_tensors(pairs, errors, changed);
  }

  /// `changed` tells for each chunk of each tensor of B whether it differs.
  void report_tensors(std::span<const EntryPair> pairs, std::span<const ValueErrors> errors,
                      std::span<const std::vector<bool>> changed) {
    std::map<uint32_t, bool> file_changed;
    for (size_t i = 0; i < pairs.size(); ++i) {
      const Entry& entry = *pairs[i].b;
      // Scalars and integers stay out of the total, since a count of steps would outweigh the
      // weights.
      if (is_floating(entry.dtype) && !entry.shape.empty()) result_.change += errors[i].change;
      if (errors[i].differing == 0) continue;
      NumericDifference numbers{.differing = errors[i].differing,
                                .absolute = locate_error(entry, errors[i].absolute),
                                .relative = locate_error(entry, errors[i].relative),
                                .chunk_count = std::ssize(entry.chunks()),
                                .change = errors[i].change,
                                .non_finite_in_a = errors[i].in_a,
                                .non_finite_in_b = errors[i].in_b};
      for (uint32_t chunk = 0; chunk < entry.chunks().size(); ++chunk) {
        if (entry.boxes()[chunk].empty()) continue;
        if (!changed[i][chunk]) {
          numbers.unchanged_chunks.push_back(
              {entry.boxes()[chunk].copy(), entry.chunks()[chunk].rank});
        }
      }
      note_changed_files(b_.state_dict(), entry, changed[i], file_changed);
      report_difference(pairs[i], describe_numbers(entry, numbers), numbers);
    }
    // Report unchanged files as stale only if they are the minority. Otherwise most of the model is
    // simply frozen.
    for (const auto& [file, has_changed] : file_changed) {
      if (!has_changed) result_.stale_files.push_back(b_.state_dict().file(file).name);
    }
    if (2 * result_.stale_files.size() > file_changed.size()) result_.stale_files.clear();
  }

  Runtime runtime_;
  Source a_;
  Source b_;
  DiffReport& result_;
};

}  // namespace

void compare_values(const StateDict& a, const StateDict& b, std::span<const EntryPair> pairs,
                    std::optional<Tolerance> tolerance, const Runtime& runtime,
                    DiffReport& result) {
  ValueComparison(a, b, runtime, result).run(pairs, tolerance);
}

}  // namespace shardkit
