#include "lib/compare/values.hpp"

#include <algorithm>
#include <map>

#include "lib/compare/tile_comparer.hpp"
#include "lib/read/scan.hpp"
#include "lib/read/stored_forms.hpp"
#include "lib/read/walk.hpp"
#include "lib/text/format.hpp"

namespace shardkit {
namespace {

LargestError locate_error(const Entry& entry, const WorstElement& worst) {
  return {worst.error, position_in(whole_box(entry.shape), worst.position)};
}

std::string describe_numbers(const Entry& entry, const NumericDifference& numbers) {
  const auto where = [](const LargestError& error) {
    return fmt::format("{:.3g} at {}", error.size, format_shape(error.at));
  };
  return fmt::format("{} of {} differ; largest error {}, relative {}",
                     format_count(numbers.differing), format_count(volume(entry.shape)),
                     where(numbers.absolute), where(numbers.relative));
}

/// Notes for each file of the entry whether it has a chunk that `changed`. Which input changed a
/// computed chunk is not known, so all of them count as changed.
void note_changed_files(const Checkpoint& checkpoint, const Entry& entry,
                        const std::vector<bool>& changed, std::map<uint32_t, bool>& file_changed) {
  for (const Entry* one : checkpoint.with_inputs({&entry, 1})) {
    for (uint32_t chunk = 0; chunk < one->chunks().size(); ++chunk) {
      const uint32_t record = one->chunks()[chunk].record;
      if (one->boxes()[chunk].empty() || checkpoint.computed(record) != nullptr) continue;
      file_changed[checkpoint.record(record).file] |= one != &entry || changed[chunk];
    }
  }
}

class ValueComparison {
 public:
  ValueComparison(const Checkpoint& a, const Checkpoint& b, const Runtime& runtime,
                  DiffReport& result)
      : runtime_(halved(runtime, std::max(least_memory(a), least_memory(b)))),
        a_(a, runtime_),
        b_(b, runtime_),
        result_(result) {
    const Budget shared = common_budget(a_.budget(), b_.budget());
    a_.set_budget(shared);
    b_.set_budget(shared);
  }

  void run(std::span<const EntryPair> pairs, std::optional<Tolerance> tolerance) {
    naming_checkpoint(a_.checkpoint(), [&] { learn_forms(a_); });
    naming_checkpoint(b_.checkpoint(), [&] { learn_forms(b_); });
    RecordReader a_reader(a_);
    RecordReader b_reader(b_);
    std::vector<EntryPair> walked;
    std::vector<WalkItem> items;
    for (const EntryPair& pair : pairs) {
      if (!pair.a->is_tensor || a_.form_of(*pair.a).is_foreign() ||
          b_.form_of(*pair.b).is_foreign()) {
        if (!same_records(pair, a_reader, b_reader)) report_difference(pair, "the values differ");
      } else if (scales_of(*pair.a, a_reader) != scales_of(*pair.b, b_reader)) {
        report_difference(pair, "the scales or zero points differ");
      } else {
        walked.push_back(pair);
        items.push_back({.entry = pair.a,
                         .targets = &pair.b->boxes(),
                         .widest_element_bytes = element_bytes(pair.b->dtype),
                         .in_order = b_.checkpoint().is_compressed(*pair.b),
                         .wants_large_tiles = b_.checkpoint().is_computed(*pair.b)});
      }
    }
    naming_checkpoint(a_.checkpoint(), [&] {
      compare_tensors(walked, items, tolerance);
      verify_rest(a_);
    });
    naming_checkpoint(b_.checkpoint(), [&] { verify_rest(b_); });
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
  static Budget common_budget(const Budget& a, const Budget& b) {
    const int workers = std::min(a.workers, b.workers);
    const int64_t band_bytes = std::min(a.band_bytes, b.band_bytes);
    return {
        .workers = workers,
        .band_bytes = band_bytes,
        .tile_bytes = std::min(std::max(a.tile_bytes, b.tile_bytes), band_bytes),
        .request_bytes = std::min(std::max(a.request_bytes, b.request_bytes), band_bytes),
        .stream_bytes = std::max(a.stream_bytes * a.workers, b.stream_bytes * b.workers) / workers};
  }

  void report_difference(const EntryPair& pair, std::string message,
                         std::optional<NumericDifference> numbers = {}) {
    result_.differences.push_back(
        {{pair.a->key, DifferenceKind::values, std::move(message)}, std::move(numbers)});
  }

  /// The scale of each chunk of a quantized tensor, without repeats.
  static std::vector<Quantization> scales_of(const Entry& entry, RecordReader& reader) {
    std::vector<Quantization> scales;
    if (!reader.source().form_of(entry).quantization) return scales;
    for (uint32_t i = 0; i < entry.chunks().size(); ++i) {
      const ChunkRef chunk{&entry, i};
      if (chunk.box().empty()) continue;
      const TensorHeader header =
          blaming(reader.source().checkpoint(), chunk, [&] { return reader.peek_header(chunk); });
      if (scales.empty() || scales.back() != header.quantization) {
        scales.push_back(header.quantization.value_or(Quantization()));
      }
    }
    return scales;
  }

  /// Compares two objects or foreign tensors, which can be done only chunk by chunk.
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
      naming_checkpoint(a_.checkpoint(), [&] {
        a_bytes = read_whole_record(a_reader, {pair.a, i});
      });
      naming_checkpoint(b_.checkpoint(), [&] {
        b_bytes = read_whole_record(b_reader, {pair.b, found[0]});
      });
      same = blaming(a_.checkpoint(), {pair.a, i}, [&] {
        return a_reader.parser_of({pair.a, i}).same_value(*a_bytes, *b_bytes);
      });
      a_reader.drop_scratch();
      b_reader.drop_scratch();
    }
    return same;
  }

  static bool is_bare(const Source& source, ChunkRef chunk) {
    return source.checkpoint().record(chunk.chunk().record).bare;
  }

  void compare_tensors(std::span<const EntryPair> pairs, std::span<const WalkItem> items,
                       std::optional<Tolerance> tolerance) {
    std::vector<ValueErrors> errors(pairs.size());
    std::vector<std::vector<bool>> changed(pairs.size());
    PerWorker<TileComparer> comparers(a_.budget().workers);
    std::mutex mutex;
    const auto take = [&](int worker, const Tile& tile) {
      std::vector<uint32_t> chunks;
      const ValueErrors found =
          comparers.get(worker, b_, tolerance).compare(pairs[tile.item], tile, chunks);
      const std::lock_guard lock(mutex);
      errors[tile.item].differing += found.differing;
      errors[tile.item].absolute.consider(found.absolute);
      errors[tile.item].relative.consider(found.relative);
      changed[tile.item].resize(pairs[tile.item].b->chunks().size());
      for (const uint32_t chunk : chunks) changed[tile.item][chunk] = true;
    };
    ProgressMeter progress(runtime_, walk_bytes(a_, items));
    walk_tensors(
        a_, items,
        {.take = take,
         .finish_task = [&](int worker) { comparers.get(worker, b_, tolerance).finish_task(); }},
        progress);

    std::map<uint32_t, bool> file_changed;
    for (size_t i = 0; i < pairs.size(); ++i) {
      if (errors[i].differing == 0) continue;
      const Entry& entry = *pairs[i].b;
      NumericDifference numbers{.differing = errors[i].differing,
                                .absolute = locate_error(entry, errors[i].absolute),
                                .relative = locate_error(entry, errors[i].relative),
                                .chunk_count = std::ssize(entry.chunks())};
      for (uint32_t chunk = 0; chunk < entry.chunks().size(); ++chunk) {
        if (entry.boxes()[chunk].empty()) continue;
        if (!changed[i][chunk]) {
          numbers.unchanged_chunks.push_back(
              {entry.boxes()[chunk].copy(), entry.chunks()[chunk].rank});
        }
      }
      note_changed_files(b_.checkpoint(), entry, changed[i], file_changed);
      report_difference(pairs[i], describe_numbers(entry, numbers), numbers);
    }
    // Report unchanged files as stale only if they are the minority. Otherwise most of the model is
    // simply frozen.
    for (const auto& [file, has_changed] : file_changed) {
      if (!has_changed) result_.stale_files.push_back(b_.checkpoint().file(file).name);
    }
    if (2 * result_.stale_files.size() > file_changed.size()) result_.stale_files.clear();
  }

  Runtime runtime_;
  Source a_;
  Source b_;
  DiffReport& result_;
};

}  // namespace

void compare_values(const Checkpoint& a, const Checkpoint& b, std::span<const EntryPair> pairs,
                    std::optional<Tolerance> tolerance, const Runtime& runtime,
                    DiffReport& result) {
  ValueComparison(a, b, runtime, result).run(pairs, tolerance);
}

}  // namespace shardkit
