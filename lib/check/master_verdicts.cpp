#include "lib/check/master_verdicts.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "lib/base/keys.hpp"
#include "lib/base/name.hpp"
#include "lib/base/text.hpp"
#include "lib/geometry/box_index.hpp"

namespace shardkit {
namespace {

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

/// A task with its result, and the files of its two sides.
struct Compared {
  const MasterTask* task = nullptr;
  Rounds rounds = Rounds::trivially;
  std::set<std::string_view> files;
};

/// Copies of a master weight may drift apart, and the weight is that of any one of them. So a box
/// differs only if all its copies do.
std::vector<Compared> list_compared(const StateDict& pairs, std::span<const MasterTask> tasks,
                                    std::span<const Rounds> results) {
  std::set<std::pair<const Entry*, Shape>> matched;
  for (size_t i = 0; i < tasks.size(); ++i) {
    if (results[i] != Rounds::otherwise) matched.emplace(tasks[i].working, tasks[i].box.offsets);
  }
  std::map<const Entry*, BoxIndex> indexes;
  std::vector<Compared> all;
  for (size_t i = 0; i < tasks.size(); ++i) {
    const MasterTask& task = tasks[i];
    const Entry& working = *task.working;
    if (results[i] == Rounds::otherwise && matched.contains({&working, task.box.offsets})) continue;
    Compared one{&task, results[i], {pairs.file_of(task.master.chunk()).name}};
    const BoxIndex& index = indexes.try_emplace(&working, working.boxes()).first->second;
    for (const uint32_t chunk : index.find(task.box)) {
      if (working.boxes()[chunk].empty()) continue;
      one.files.insert(pairs.file_of(working.chunks()[chunk]).name);
    }
    all.push_back(std::move(one));
  }
  return all;
}

/// Whether the results show a fault of some files, and not of the placement or of all weights.
bool differ_in_places(std::span<const Compared> compared, bool may_lag) {
  std::map<const Entry*, std::set<Rounds>> by_entry;
  std::map<Rounds, int64_t> elements;
  for (const Compared& one : compared) {
    // Weights that lag are up to date where their own rank has the master weights.
    if (may_lag && one.files.size() == 1 && one.rounds == Rounds::exactly) continue;
    by_entry[one.task->working].insert(one.rounds);
    elements[one.rounds] += volume(one.task->box.sizes);
  }
  std::map<std::string, std::set<Rounds>> by_series;
  for (auto& [entry, seen] : by_entry) by_series[Name(entry->key).series()].merge(seen);
  const auto has_both = [](const auto& series) {
    return series.second.contains(Rounds::exactly) && series.second.contains(Rounds::otherwise);
  };
  // One step leaves many a norm or an idle expert as it was, but not a quarter of a model.
  return std::ranges::any_of(by_series, has_both) &&
         3 * elements[Rounds::exactly] >= elements[Rounds::otherwise];
}

}  // namespace

Findings judge_masters_by_rank(const StateDict& pairs, std::span<const MasterTask> tasks,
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

Findings judge_placed_masters(const StateDict& pairs, std::span<const MasterTask> tasks,
                              std::span<const Rounds> results, bool may_lag) {
  const std::vector<Compared> compared = list_compared(pairs, tasks, results);
  std::vector<const MasterTask*> differing;
  std::map<std::string_view, std::vector<const Compared*>> by_file;
  for (const Compared& one : compared) {
    if (one.rounds != Rounds::otherwise) continue;
    differing.push_back(one.task);
    for (const std::string_view file : one.files) by_file[file].push_back(&one);
  }
  Findings findings;
  if (differing.empty()) return findings;
  if (!differ_in_places(compared, may_lag)) {
    findings.add(make_finding(
        Code::unlike_master,
        {.message = "the weights are not these master weights, rounded, so nothing proves that the "
                    "optimizer's state is shown under the right keys: " +
                    summarize_masters(differing)}));
    return findings;
  }
  std::vector<std::pair<std::string, std::vector<const Compared*>>> suspects(by_file.begin(),
                                                                             by_file.end());
  std::ranges::stable_sort(suspects, std::greater(),
                           [](const auto& suspect) { return suspect.second.size(); });
  std::set<const Compared*> explained;
  for (const auto& [file, of_file] : suspects) {
    std::vector<const MasterTask*> unexplained;
    std::set<std::string> others;
    for (const Compared* one : of_file) {
      if (!explained.insert(one).second) continue;
      unexplained.push_back(one->task);
      for (const std::string_view other : one->files) others.emplace(other);
    }
    if (unexplained.empty()) continue;
    if (others.size() > 1) others.erase(file);
    findings.add(make_finding(
        Code::mixed_saves,
        {.file = file,
         .message =
             fmt::format("between it and {}, master weights do not round to their weights as "
                         "the others do, so one side is not of this save: {}",
                         summarize_keys(std::vector(others.begin(), others.end())),
                         summarize_masters(unexplained))}));
  }
  return findings;
}

}  // namespace shardkit
