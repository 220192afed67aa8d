#include "lib/verdict/series_counters.hpp"

#include <algorithm>

#include "lib/base/text.hpp"
#include "lib/format/entry_roles.hpp"
#include "lib/read/previews.hpp"

namespace shardkit {
namespace {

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
  for (const Entry& entry : view.stored->entries()) {
    // Each of these files has other parameters, which may well be at other steps.
    if (entry.agreement != Agreement::counter || !parameter_and_slot(entry.key).empty()) continue;
    const std::optional<int64_t> count =
        parse_integer(value_as_text(*view.stored, entry.key, alone).value_or(""));
    if (count) counts_[series][entry.key][*count].push_back(part.name);
  }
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
          findings.add(make_finding(
              Code::mixed_saves,
              {.file = name,
               .message =
                   fmt::format("its {} is {}, but {} in {}, so they are not of one save",
                               printable(key), count, usual->first, printable(usual->second[0]))}));
        }
      }
    }
  }
}

}  // namespace shardkit
