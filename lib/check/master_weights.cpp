#include "lib/check/master_weights.hpp"

#include <algorithm>
#include <cmath>
#include <map>

#include "lib/base/gather.hpp"
#include "lib/base/limits.hpp"
#include "lib/check/master_verdicts.hpp"
#include "lib/numeric/cast.hpp"
#include "lib/numeric/element_values.hpp"
#include "lib/read/box_reader.hpp"
#include "lib/read/scan.hpp"
#include "lib/read/tiling.hpp"
#include "lib/state_dict/builder.hpp"

namespace shardkit {
namespace {

/// Whether the elements stand for the same numbers. Devices differ in the bits that they give a
/// NaN.
bool same_numbers(DType dtype, std::string_view a, std::string_view b) {
  if (a == b) return true;
  const size_t block_bytes = kDecodeBlock * element_bytes(dtype);
  const auto same = [](double x, double y) { return x == y || (std::isnan(x) && std::isnan(y)); };
  std::vector<double> of_a;
  std::vector<double> of_b;
  for (size_t at = 0; at < a.size(); at += block_bytes) {
    decode_numbers(dtype, a.substr(at, block_bytes), of_a);
    decode_numbers(dtype, b.substr(at, block_bytes), of_b);
    if (!std::ranges::equal(of_a, of_b, same)) return false;
  }
  return true;
}

}  // namespace

class MasterComparer {
 public:
  explicit MasterComparer(Source& source) : source_(source), reader_(source) {}

  Rounds compare(const MasterTask& task) {
    const Entry& master = *task.master.entry;
    const int64_t tile_bytes = source_.budget().tile_bytes;
    Rounds result = Rounds::trivially;
    for_each_band(task.box, band_elements(master, *task.working), BoxList(), [&](const Box& band) {
      source_.runtime().check_cancelled();
      const std::span<char> elements = master_.get(tile_bytes).first(master.box_bytes(band));
      reader_.read(task.master, band, elements.data());
      result = std::max(result, compare_band(master.dtype, view_of(elements), *task.working, band));
    });
    reader_.finish();
    return result;
  }

  /// For a tile of master weights that another pass has read.
  bool rounds_to(const Entry& working, const Entry& master, const Tile& tile) {
    std::string_view rest = tile.elements;
    bool is_equal = true;
    for_each_band(tile.box, band_elements(master, working), BoxList(), [&](const Box& band) {
      const std::string_view elements = rest.substr(0, master.box_bytes(band));
      rest.remove_prefix(elements.size());
      is_equal =
          is_equal && compare_band(master.dtype, elements, working, band) != Rounds::otherwise;
    });
    return is_equal;
  }

 private:
  /// The working copy and the rounded master share one buffer.
  [[nodiscard]] int64_t band_elements(const Entry& master, const Entry& working) const {
    return source_.budget().tile_bytes /
           std::max(element_bytes(master.dtype), 2 * element_bytes(working.dtype));
  }

  Rounds compare_band(DType from, std::string_view master, const Entry& copy, const Box& band) {
    const DType to = copy.dtype;
    const std::span<char> room = working_.get(source_.budget().tile_bytes);
    const std::span<char> working = room.first(copy.box_bytes(band));
    reader_.read(copy, band, working.data());
    reader_.known_crcs().clear();

    // Only NaNs and zeros can be the same numbers in other bits.
    if (from == to || !casts_to(from, master, to, working.data())) {
      const std::span<char> cast = room.last(working.size());
      if (from != to) cast_elements(from, master, to, cast.data());
      if (!same_numbers(to, from == to ? master : view_of(cast), view_of(working))) {
        return Rounds::otherwise;
      }
    }
    const bool is_one_value =
        view_of(working).starts_with(view_of(working).substr(element_bytes(to)));
    return is_one_value ? Rounds::trivially : Rounds::exactly;
  }

  Source& source_;
  BoxReader reader_;
  Buffer master_;
  Buffer working_;
};

namespace {

bool can_be_rounded(const StateDict& stored, const Entry& entry) {
  bool can_read = !entry.unusable() && is_castable(entry.dtype);
  for_each_copy(entry, [&](ChunkRef copy) {
    can_read = can_read && (copy.box().empty() || stored.can_read(copy.chunk().record));
  });
  return can_read;
}

/// A state dict in which each master weight is followed by its working copy.
StateDict pair_up(const StateDict& stored) {
  StateDictBuilder builder = StateDictBuilder::sharing_storage_of(stored);
  for (const WorkingCopy& copy : stored.working_copies()) {
    const Entry* master = stored.find(copy.master_key);
    if (master != nullptr && master->shape == copy.weights.shape &&
        can_be_rounded(stored, *master) && can_be_rounded(stored, copy.weights)) {
      builder.add_entry(*master);
      builder.add_entry(copy.weights);
    }
  }
  return std::move(builder).finish();
}

/// The first elements of a box, as a box of at most `most_elements`.
Box start_of(BoxView box, int64_t most_elements) {
  Box start = box.copy();
  for (size_t dim = box.ndim(); dim-- > 0;) {
    start.sizes[dim] = std::min(start.sizes[dim], most_elements);
    most_elements /= start.sizes[dim];
  }
  return start;
}

std::vector<MasterTask> make_master_tasks(const StateDict& pairs, Comparing comparing) {
  constexpr int64_t kSampleElements = 4096;
  constexpr int64_t kTaskElements = 8 * kMiB;
  std::vector<MasterTask> tasks;
  for (size_t first = 0; first < pairs.entries().size(); first += 2) {
    const Entry* working = &pairs.entries()[first + 1];
    for_each_copy(pairs.entries()[first], [&](ChunkRef master) {
      if (master.box().empty()) return;
      const auto add = [&](Box box) { tasks.push_back({master, working, std::move(box)}); };
      if (comparing == Comparing::samples_first) {
        add(start_of(master.box(), kSampleElements));
      } else {
        for_each_band(master.box(), kTaskElements, BoxList(), add);
      }
    });
  }
  return tasks;
}

/// Collective. Every member gets the result of each task, or nothing if some data is damaged.
std::optional<std::vector<Rounds>> compare_masters(Source& source,
                                                   std::span<const MasterTask> tasks) {
  std::vector<int64_t> task_bytes;
  for (const MasterTask& task : tasks) {
    task_bytes.push_back(task.master.entry->box_bytes(task.box) +
                         task.working->box_bytes(task.box));
  }
  Team& team = *source.runtime().team;
  const TaskRange mine = share_of(task_bytes, team);
  ProgressMeter progress(source.runtime(), mine.bytes);
  PerWorker<MasterComparer> comparers(source.budget().workers);
  std::vector<Rounds> results(mine.end - mine.begin);
  try {
    parallel_for(results.size(), source.budget().workers, [&](int worker, size_t index) {
      results[index] = comparers.get(worker, source).compare(tasks[mine.begin + index]);
      progress.advance(task_bytes[mine.begin + index]);
    });
  } catch (const DamagedError&) {
    // The results that are then missing tell the other members.
    results.clear();
  }
  std::vector<Rounds> all;
  gather(team, std::move(results),
         [&](const std::vector<Rounds>& some) { all.insert(all.end(), some.begin(), some.end()); });
  all = broadcast(team, std::move(all));
  return all.size() == tasks.size() ? std::optional(std::move(all)) : std::nullopt;
}

bool samples_differ(const StateDict& pairs, const Runtime& runtime) {
  const Runtime quiet = without_progress(runtime);
  Source source(pairs, quiet);
  const auto results = compare_masters(source, make_master_tasks(pairs, Comparing::samples_first));
  return results && std::ranges::count(*results, Rounds::otherwise) > 0;
}

}  // namespace

SaveCheck check_master_weights(const StateDict& stored, Comparing comparing,
                               const Runtime& runtime) {
  if (stored.working_copies().empty()) return {};
  const StateDict pairs = pair_up(stored);
  if (comparing == Comparing::samples_first && !samples_differ(pairs, runtime)) return {};

  Source source(pairs, runtime);
  const std::vector<MasterTask> tasks = make_master_tasks(pairs, Comparing::everything);
  const std::optional<std::vector<Rounds>> results = compare_masters(source, tasks);
  if (!results) return {};
  SaveCheck result;
  // Only once the padding is read too do the CRCs tell another save from a flipped bit.
  if (!scan_records(source, ScanDepth::every_byte).has_errors()) {
    result.has_compared_all = pairs.entries().size() == 2 * stored.working_copies().size();
    const WorkingCopy& first = stored.working_copies()[0];
    result.findings = first.proves_placement
                          ? judge_placed_masters(pairs, tasks, *results, first.may_lag)
                          : judge_masters_by_rank(pairs, tasks, *results);
  }
  for (uint32_t record = 0; record < pairs.record_count(); ++record) {
    if (source.state(record) == RecordState::sound) result.sound_records.push_back(record);
  }
  return result;
}

StateDict working_copies_of(const StateDict& stored) {
  StateDictBuilder builder = StateDictBuilder::sharing_storage_of(stored);
  for (const WorkingCopy& copy : stored.working_copies()) {
    if (!copy.proves_placement) builder.add_entry(copy.weights);
  }
  return std::move(builder).finish();
}

bool has_placed_masters(const StateDict& stored) {
  return std::ranges::any_of(stored.working_copies(), &WorkingCopy::proves_placement);
}

struct MasterWatch::Weights {
  Weights(const StateDict& stored, const Source& copied)
      : pairs(pair_up(stored)),
        source(pairs, copied.runtime()),
        comparers(copied.budget().workers) {
    source.set_budget(copied.budget());
    // A copy to an object store may come by one tile twice.
    for (const Entry& entry : pairs.entries()) source.expect_overlapping_reads(entry);
    // A flipped bit shows as a difference, and the check that follows one reads the CRCs.
    for (uint32_t record = 0; record < pairs.record_count(); ++record) {
      source.set_state(record, RecordState::waived);
    }
  }

  StateDict pairs;
  Source source;
  PerWorker<MasterComparer> comparers;
  std::atomic<bool> differ = false;
};

MasterWatch::MasterWatch(const StateDict& stored, const Source& copied)
    : weights_(std::make_unique<Weights>(stored, copied)) {
  // pair_up() leaves out the weights that cannot be read.
  weights_->differ = weights_->pairs.entries().size() != 2 * stored.working_copies().size();
}

MasterWatch::~MasterWatch() = default;

void MasterWatch::take(int worker, const Entry& entry, const Tile& tile, std::string_view weights) {
  const StateDict& pairs = weights_->pairs;
  const Entry* master = pairs.find(entry.stored_key());
  if (master == nullptr || pairs.position_of(*master) % 2 != 0 || weights_->differ) return;
  const Entry& working = pairs.entries()[pairs.position_of(*master) + 1];
  if (!weights.empty() && casts_to(master->dtype, tile.elements, working.dtype, weights.data())) {
    return;
  }
  if (!weights_->comparers.get(worker, weights_->source).rounds_to(working, *master, tile)) {
    weights_->differ = true;
  }
}

bool MasterWatch::all_were_equal() const {
  Team& team = *weights_->source.runtime().team;
  bool differ = weights_->differ;
  gather(team, differ, [&](bool of_member) { differ = differ || of_member; });
  return !broadcast(team, differ);
}

}  // namespace shardkit
