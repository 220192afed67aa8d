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

/// Whether the results show a fault of some files, and not of the placement or of all weights.
bool differ_in_places(std::span<const MasterTask> tasks, std::span<const Rounds> results) {
  std::map<const Entry*, std::set<Rounds>> by_entry;
  std::map<Rounds, int64_t> elements;
  for (size_t i = 0; i < tasks.size(); ++i) {
    by_entry[tasks[i].working].insert(results[i]);
    elements[results[i]] += volume(tasks[i].box.sizes);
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

/// For each file, the tasks whose master weights or weights it holds.
std::map<std::string, std::vector<const MasterTask*>> tasks_by_file(
    const StateDict& pairs, std::span<const MasterTask* const> tasks) {
  std::map<const Entry*, BoxIndex> indexes;
  std::map<std::string, std::vector<const MasterTask*>> by_file;
  for (const MasterTask* task : tasks) {
    const Entry& working = *task->working;
    std::set<std::string> files{pairs.file_of(task->master.chunk()).name};
    const BoxIndex& index = indexes.try_emplace(&working, working.boxes()).first->second;
    for (const uint32_t chunk : index.find(task->box)) {
      if (!working.boxes()[chunk].empty())
        files.insert(pairs.file_of(working.chunks()[chunk]).name);
    }
    for (const std::string& file : files) by_file[file].push_back(task);
  }
  return by_file;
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
                              std::span<const Rounds> results) {
  std::vector<const MasterTask*> differing;
  for (size_t i = 0; i < tasks.size(); ++i) {
    if (results[i] == Rounds::otherwise) differing.push_back(&tasks[i]);
  }
  Findings findings;
  if (differing.empty()) return findings;
  if (!differ_in_places(tasks, results)) {
    findings.add(make_finding(
        Code::unlike_master,
        {.message = "the weights are not these master weights, rounded, so nothing proves that the "
                    "optimizer's state is shown under the right keys: " +
                    summarize_masters(differing)}));
    return findings;
  }
  const auto by_file = tasks_by_file(pairs, differing);
  std::vector<std::pair<std::string, std::vector<const MasterTask*>>> suspects(by_file.begin(),
                                                                               by_file.end());
  std::ranges::stable_sort(suspects, std::greater(),
                           [](const auto& suspect) { return suspect.second.size(); });
  std::set<const MasterTask*> explained;
  for (auto& [file, of_file] : suspects) {
    std::erase_if(of_file, [&](const MasterTask* task) { return !explained.insert(task).second; });
    if (of_file.empty()) continue;
    findings.add(make_finding(
        Code::mixed_saves,
        {.file = file,
         .message =
             "it holds one side of master weights that do not round to their weights, as the "
             "others do, so it or the file with the other side is not of this save: " +
             summarize_masters(of_file)}));
  }
  return findings;
}

}  // namespace shardkit
