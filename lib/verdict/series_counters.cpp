#include "lib/verdict/series_counters.hpp"

#include <algorithm>

#include "lib/base/text.hpp"
#include "lib/format/entry_roles.hpp"
#include "lib/read/previews.hpp"

namespace shardkit {
namespace {

/// Stands for the step of the parameter that has got furthest in a file. It sorts after all keys.
constexpr const char* kOfParameters = "\xff";

/// The name that the piece shares with the others of its save. Other numbers, such as a step's,
/// stay.
std::string series_of_piece(const Part& part) {
  std::string series;
  for (const std::string& text : split(part.name, '/')) {
    const Name name(text);
    series += (frameworks().is_piece(name) ? name.series() : text) + "/";
  }
  return series;
}

Finding odd_count(const std::string& key, const std::string& file, int64_t count,
                  const std::string& usual_file, int64_t usual_count) {
  const std::string counts =
      fmt::format("{}, but {} in {}", count, usual_count, printable(usual_file));
  // Each file may have other parameters, and these may well be at other steps.
  if (key == kOfParameters) {
    return make_finding(
        Code::uneven_steps,
        {.file = file, .message = "the latest step of its parameters is " + counts});
  }
  return make_finding(Code::mixed_saves,
                      {.file = file,
                       .message = fmt::format("its {} is {}, so they are not of one save",
                                              printable(key), counts)});
}

}  // namespace

void SeriesCounters::add_part(const Part& part, const PartView& view, const Runtime& runtime) {
  const bool counts_for_itself = part.role == PartRole::training_state &&
                                 frameworks().has_word(WordList::own_counters, Name(part.name));
  if (part.kind == PartKind::ordinary || !view.stored || counts_for_itself) return;
  const std::optional<RankInName> rank =
      part.kind == PartKind::per_rank ? frameworks().rank_of_file(part.name) : std::nullopt;
  const std::string series = rank ? rank->series : series_of_piece(part);
  if (!rank || rank->rank == 0) sure_series_.insert(series);
  Runtime alone = runtime;
  alone.team = &solo_team();
  std::vector<const Entry*> counters;
  for (const Entry& entry : view.stored->entries()) {
    if (entry.agreement == Agreement::counter) counters.push_back(&entry);
  }
  constexpr size_t kMostDigits = 32;
  const auto texts = preview_values(*view.stored, counters, kMostDigits, alone);
  std::optional<int64_t> latest_step;
  for (size_t i = 0; i < counters.size(); ++i) {
    std::string text = texts[i].value_or("");
    if (text.ends_with(".0")) text.resize(text.size() - 2);
    const std::optional<int64_t> count = parse_integer(text);
    if (!parameter_and_slot(counters[i]->key).empty()) {
      latest_step = std::max(latest_step, count);
    } else if (count) {
      counts_[series][counters[i]->key][*count].push_back(part.name);
    }
  }
  if (latest_step) counts_[series][kOfParameters][*latest_step].push_back(part.name);
}

void SeriesCounters::report(Findings& findings) const {
  std::set<std::string> reported;
  for (const auto& [series, by_key] : counts_) {
    if (!sure_series_.contains(series)) continue;
    for (const auto& [key, parts] : by_key) {
      // Of two counts that tie, the later is taken for the step's own.
      const auto usual = std::max_element(parts.rbegin(), parts.rend(), [](auto& a, auto& b) {
        return a.second.size() < b.second.size();
      });
      for (const auto& [count, names] : parts) {
        for (const std::string& name : names) {
          if (count == usual->first || !reported.insert(name).second) continue;
          findings.add(odd_count(key, name, count, usual->second[0], usual->first));
        }
      }
    }
  }
}

}  // namespace shardkit
