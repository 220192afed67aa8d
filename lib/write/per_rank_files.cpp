#include "lib/write/per_rank_files.hpp"

#include <algorithm>
#include <deque>
#include <map>

#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"
#include "lib/format/registry.hpp"
#include "lib/transform/rename.hpp"
#include "lib/transform/set_values.hpp"

namespace shardkit {
namespace {

/// Files whose names differ only in one number.
struct RankSeries {
  std::map<int64_t, std::string> files;  ///< By that number.
  /// A word or a profile says that the number is a rank. Otherwise only the count of files does.
  bool is_named_for_ranks = false;

  [[nodiscard]] int count() const { return static_cast<int>(files.size()); }
  [[nodiscard]] bool has_no_gap() const { return files.rbegin()->first == count() - 1; }
};

bool is_named_for_data(const std::string& path) {
  return frameworks().has_word(WordList::data_position, Name(name_of(path)));
}

/// Logs, samples and test results are numbered by rank too, and no job loads them.
bool may_hold_own_state(const StepFile& file) {
  if (file.role == StepFile::Role::carried) return true;
  const Name name(name_of(file.name));
  for (const Named other : {Named::not_per_rank, Named::by_product, Named::whole_state}) {
    if (frameworks().says(other, name) != nullptr) return false;
  }
  if (file.role == StepFile::Role::in_part) return file.part == file.name;
  return frameworks().says(Named::state_file, name) != nullptr ||
         (name.matches("*.txt") && is_named_for_data(file.name));
}

/// The series that the file is of if its last number is a rank, though no word says so.
std::optional<RankInName> rank_by_last_number(const std::string& path) {
  const Frameworks& known = frameworks();
  const Name name(path);
  if (name.numbers().empty()) return std::nullopt;
  const Name::Number& last = name.numbers().back();
  if (path.find('/', last.end) != std::string::npos ||
      known.number_after(WordList::step, name) == &last ||
      known.says_of_any(Named::numbered_model, path) != nullptr ||
      known.says_of_any(Named::piece, path) != nullptr ||
      known.says_of_any(Named::by_product, path) != nullptr) {
    return std::nullopt;
  }
  return RankInName{std::string(path).replace(last.begin, last.end - last.begin, "*"), last.value};
}

/// By the files' names with `*` for the rank.
std::map<std::string, RankSeries> find_rank_series(const Inventory& step,
                                                   const std::set<std::string>& copied) {
  std::map<std::string, RankSeries> found;
  for (const std::string& name : copied) {
    const StepFile& file = *step.find_file(name);
    if (!may_hold_own_state(file)) continue;
    const std::optional<RankInName> named = frameworks().rank_of_file(name);
    const std::optional<RankInName> rank = named ? named : rank_by_last_number(name);
    if (!rank) continue;
    RankSeries& series = found[rank->series];
    series.files.emplace(rank->rank, name);
    series.is_named_for_ranks = named || file.role == StepFile::Role::carried;
  }
  std::erase_if(found, [&](const auto& one) {
    const auto& [pattern, series] = one;
    if (series.is_named_for_ranks) {
      // A model that is in one piece has that piece whatever its number of replicas.
      return series.count() == 1 &&
             frameworks().says_of_any(Named::piece, series.files.begin()->second) != nullptr;
    }
    // Only one rank of each data-parallel replica may save its place in the data.
    const int ranks = step.world_size().value_or(0);
    const bool fits_ranks =
        is_named_for_data(pattern) ? ranks % series.count() == 0 : ranks == series.count();
    return series.count() == 1 || !series.has_no_gap() || !fits_ranks;
  });
  return found;
}

/// The names of the series in a job of `new_ranks`, with `*` for the rank. Nothing if they cannot
/// be known, as when a number in them may or may not be the number of ranks.
std::optional<std::string> new_pattern(std::string pattern, const RankSeries& series,
                                       int new_ranks) {
  if (!series.has_no_gap() || std::ranges::count(pattern, '*') != 1) return std::nullopt;
  const Name name(pattern);
  const Name::Number* count = frameworks().number_after(WordList::rank_count, name);
  if (count != nullptr && count->value == series.count()) {
    const size_t digits = count->end - count->begin;
    return pattern.replace(
        count->begin, digits,
        fmt::format("{:0{}}", new_ranks, pattern[count->begin] == '0' ? digits : 1));
  }
  const Name::Number* step = frameworks().number_after(WordList::step, name);
  const bool is_in_doubt = std::ranges::any_of(name.numbers(), [&](const Name::Number& number) {
    return &number != step && number.value == series.count();
  });
  return is_in_doubt ? std::nullopt : std::optional(pattern);
}

/// Gives each rank of the new job a file of a series that holds no positions. Returns false if the
/// files can only stay as they are.
bool repeat_files(const std::string& pattern, const RankSeries& series, int new_ranks,
                  RepeatedFiles& repeated) {
  const std::optional<std::string> renamed = new_pattern(pattern, series, new_ranks);
  if (!renamed) return false;
  const bool keeps_names = renamed == pattern;
  const size_t digits = series.files.at(0).size() + 1 - pattern.size();
  for (int rank = keeps_names ? series.count() : 0; rank < new_ranks; ++rank) {
    std::string name = *renamed;
    name.replace(name.find('*'), 1, fmt::format("{:0{}}", rank, digits));
    repeated.copies.push_back({std::move(name), series.files.at(rank % series.count())});
  }
  if (!keeps_names) {
    for (const auto& [rank, name] : series.files) repeated.replaced.insert(name);
  }
  return true;
}

/// The keys in a file that the options would leave out or change.
std::vector<std::string> keys_that_flags_match(const StateDict& file,
                                               const TransformRequest& request) {
  std::vector<std::string> globs = request.keys.exclude;
  for (const std::string& rule : request.set) globs.push_back(parse_set_rule(rule).glob);
  std::deque<RenameRule> renames(request.keys.rename.begin(), request.keys.rename.end());
  return keys_where(file, [&](const Entry& entry) {
    const auto matches = [&](const std::string& glob) { return glob_matches(glob, entry.key); };
    const auto changes = [&](RenameRule& rule) { return rule.apply(entry.key) != entry.key; };
    return std::ranges::any_of(globs, matches) || std::ranges::any_of(renames, changes);
  });
}

/// Null if no format reads the file by itself, so that it has no keys.
std::shared_ptr<const StateDict> read_carried_file(const Inventory& step, const std::string& name,
                                                   const Runtime& runtime) {
  const std::string head = read_head(*step.folder.open_existing(name), Format::kHeadSize);
  const Format* format =
      registry().best_by([&](const Format& one) { return one.recognize_file(name, head); });
  if (format == nullptr) return nullptr;
  std::shared_ptr<const StateDict> file;
  const auto read = [&] {
    file = read_part({step.folder.path_of(name), step.folder, name, format},
                     PartRole::training_state, runtime);
  };
  return refusal_of(read) ? nullptr : file;
}

}  // namespace

RepeatedFiles plan_per_rank_files(WritePlan& plan, const std::set<std::string>& copied) {
  if (!plan.world_size) return {};
  const Inventory& step = plan.step();
  const int new_ranks = *plan.world_size;
  RepeatedFiles repeated;
  for (const auto& [pattern, series] : find_rank_series(step, copied)) {
    const int old_ranks = std::max(step.world_size().value_or(0), series.count());
    if (new_ranks == series.count() || new_ranks == old_ranks) continue;
    std::vector<std::string> names;
    for (const auto& [rank, name] : series.files) names.push_back(name);
    // A recipe copies numbered files of the weights only if the user says that they have no ranks.
    if (std::ranges::count(plan.recipe.source.candidates_for_weights(), names[0], &Part::name) >
        0) {
      continue;
    }
    // One rank often saves a file for the whole job, unless the file is the only replica's loader.
    const bool may_need_more = is_named_for_data(pattern) && new_ranks > old_ranks;
    if (series.count() == 1 && old_ranks > 1 && !may_need_more) continue;

    const RankDifferences differences = compare_ranks(series.count(), pattern, [&](int rank) {
      plan.runtime.check_cancelled();
      return read_own_values(step.folder.open_existing(names[rank]));
    });
    // Models and configs are numbered too, and a file that is not understood may be either.
    const bool is_opaque = differences.positions == std::vector{pattern};
    if (!series.is_named_for_ranks && !is_named_for_data(pattern) &&
        (differences.has_floats || is_opaque)) {
      continue;
    }
    std::string outcome = fmt::format("the output has {} unchanged for a job of {}",
                                      summarize_keys(names), count_of(new_ranks, "rank"));
    if (differences.positions.empty()) {
      if (!repeat_files(pattern, series, new_ranks, repeated)) {
        const bool is_random = frameworks().has_word(WordList::random, Name(pattern));
        plan.warnings.warn_of_keys(
            is_random ? Code::per_rank_state : Code::data_position,
            "the names of these files in the new job are not known, so a rank that finds none may "
            "start anew",
            names);
      } else if (new_ranks > series.count() || repeated.replaced.contains(names[0])) {
        outcome = fmt::format("of {}, rank R gets that of old rank R mod {}", summarize_keys(names),
                              series.count());
      }
    }
    report_rank_differences(differences, outcome, plan.warnings);
  }
  return repeated;
}

void warn_of_flags_on_carried_files(WritePlan& plan) {
  const TransformRequest& request = plan.recipe.transforms;
  if (request.keys.exclude.empty() && request.keys.rename.empty() && request.set.empty()) return;
  const Inventory& step = plan.step();
  std::set<std::string> seen_series;
  for (const FileAction& action : plan.actions) {
    const bool is_kept =
        action.kind == FileAction::Kind::copy || action.kind == FileAction::Kind::rewrite;
    const StepFile* file = is_kept ? step.find_file(action.file) : nullptr;
    if (file == nullptr || file->role != StepFile::Role::carried) continue;
    // The first rank's file stands for those of the others.
    const Name name(file->name);
    if (!seen_series.insert(name.series()).second) continue;
    if (const auto keys = read_carried_file(step, file->name, plan.runtime)) {
      plan.warnings.warn_of_keys(
          Code::unused_flag,
          fmt::format("the files {} are carried along whole, so the flags do not reach their keys",
                      quote(name.shown_series())),
          keys_that_flags_match(*keys, request));
    }
  }
}

}  // namespace shardkit
