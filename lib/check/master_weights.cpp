#include "lib/check/master_weights.hpp"

#include <algorithm>
#include <cmath>
#include <map>

#include "lib/base/gather.hpp"
#include "lib/base/keys.hpp"
#include "lib/base/limits.hpp"
#include "lib/base/text.hpp"
#include "lib/numeric/cast.hpp"
#include "lib/numeric/element_values.hpp"
#include "lib/read/box_reader.hpp"
#include "lib/read/scan.hpp"
#include "lib/read/tiling.hpp"
#include "lib/state_dict/builder.hpp"

namespace shardkit {
namespace {

/// A box within one chunk of a master weight.
struct MasterTask {
  ChunkRef master;
  const Entry* working = nullptr;
  Box box;
};

enum class Rounds : std::uint8_t {
  /// The working copy is equal, but all one value. Zeros and ones are alike in any two saves.
  trivially,
  exactly,
  otherwise,
};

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

class MasterComparer {
 public:
  explicit MasterComparer(Source& source) : source_(source), reader_(source) {}

  Rounds compare(const MasterTask& task) {
    const int64_t tile_bytes = source_.budget().tile_bytes;
    // The working copy and the rounded master share the second buffer.
    const int64_t widest =
        std::max(element_bytes(task.master.entry->dtype), 2 * element_bytes(task.working->dtype));
    Rounds result = Rounds::trivially;
    for_each_band(task.box, tile_bytes / widest, BoxList(), [&](const Box& band) {
      source_.runtime().check_cancelled();
      result = std::max(result, compare_band(task, band));
    });
    reader_.finish();
    return result;
  }

 private:
  Rounds compare_band(const MasterTask& task, const Box& band) {
    const DType from = task.master.entry->dtype;
    const DType to = task.working->dtype;
    const int64_t tile_bytes = source_.budget().tile_bytes;
    const std::span<char> master =
        master_.get(tile_bytes).first(task.master.entry->box_bytes(band));
    const std::span<char> room = working_.get(tile_bytes);
    const std::span<char> working = room.first(task.working->box_bytes(band));
    reader_.read(task.master, band, master.data());
    reader_.read(*task.working, band, working.data());
    reader_.known_crcs().clear();

    const std::span<char> rounded = from == to ? master : room.last(working.size());
    if (from != to) cast_elements(from, view_of(master), to, rounded.data());
    if (!same_numbers(to, view_of(rounded), view_of(working))) return Rounds::otherwise;
    const bool is_one_value =
        view_of(working).starts_with(view_of(working).substr(element_bytes(to)));
    return is_one_value ? Rounds::trivially : Rounds::exactly;
  }

  Source& source_;
  BoxReader reader_;
  Buffer master_;
  Buffer working_;
};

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

/// The keys of the master weights of these tasks, each once.
std::string summarize_masters(std::span<const MasterTask* const> tasks) {
  std::vector<std::string> keys;
  for (const MasterTask* task : tasks) {
    if (keys.empty() || keys.back() != task->master.entry->key) {
      keys.push_back(task->master.entry->key);
    }
  }
  return summarize_keys(keys);
}

Findings judge_masters(const StateDict& pairs, std::span<const MasterTask> tasks,
                       std::span<const Rounds> results) {
  struct Rank {
    Rounds rounds = Rounds::trivially;
    std::vector<const MasterTask*> differing;
    size_t exact_tasks = 0;
  };
  std::map<int, Rank> ranks;
  std::vector<const MasterTask*> differing;
  for (size_t i = 0; i < tasks.size(); ++i) {
    if (results[i] == Rounds::otherwise) differing.push_back(&tasks[i]);
    // A job may clamp a lone number, such as a temperature, in its working copy after each step.
    if (volume(tasks[i].working->shape) == 1) continue;
    Rank& rank = ranks[tasks[i].master.chunk().rank];
    rank.rounds = std::max(rank.rounds, results[i]);
    if (results[i] == Rounds::exactly) ++rank.exact_tasks;
    if (results[i] == Rounds::otherwise) rank.differing.push_back(&tasks[i]);
  }
  Findings findings;
  if (differing.empty()) return findings;

  const std::string& working_file = pairs.file_of(differing[0]->working->chunks()[0]).name;
  const int64_t exact_ranks = std::ranges::count_if(
      ranks, [](const auto& rank) { return rank.second.rounds == Rounds::exactly; });
  std::vector<const MasterTask*> among_exact;
  for (const auto& [number, rank] : ranks) {
    if (exact_ranks == 0 || rank.differing.empty()) continue;
    findings.add(make_finding(
        Code::mixed_saves,
        {.file = pairs.file_of(rank.differing[0]->master.chunk()).name,
         .message = fmt::format("its master weights do not round to the weights in {}, as those of "
                                "{} do, so one of the two files is not of this save: {}",
                                printable(working_file), count_of(exact_ranks, "other rank"),
                                summarize_masters(rank.differing))}));
    if (rank.exact_tasks > 0) std::ranges::copy(rank.differing, std::back_inserter(among_exact));
  }
  // A rank's file of another save would differ throughout, so here the other file is as suspect.
  if (!among_exact.empty()) {
    findings.add(make_finding(
        Code::mixed_saves,
        {.file = working_file,
         .message = fmt::format("only some of its weights differ from the master weights in {}, so "
                                "either file may have changed: {}",
                                printable(pairs.file_of(among_exact[0]->master.chunk()).name),
                                summarize_masters(among_exact))}));
  }
  if (findings.has_errors()) return findings;
  findings.add(make_finding(Code::unlike_master,
                            {.file = working_file,
                             .message = "its weights are not the master weights, rounded: " +
                                        summarize_masters(differing)}));
  return findings;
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
    result.findings = judge_masters(pairs, tasks, *results);
  }
  for (uint32_t record = 0; record < pairs.record_count(); ++record) {
    if (source.state(record) == RecordState::sound) result.sound_records.push_back(record);
  }
  return result;
}

StateDict working_copies_of(const StateDict& stored) {
  StateDictBuilder builder = StateDictBuilder::sharing_storage_of(stored);
  for (const WorkingCopy& copy : stored.working_copies()) builder.add_entry(copy.weights);
  return std::move(builder).finish();
}

}  // namespace shardkit
