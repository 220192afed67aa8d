// The files that the numbers in a step's names show to be missing.
#include <algorithm>
#include <map>
#include <set>

#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"
#include "lib/verdict/checks.hpp"

namespace shardkit {
namespace {

/// The names of a part that may number it. A part that is locked to its ranks checks its own files.
std::vector<std::string> numbered_names(const Part& part) {
  std::vector<std::string> names{part.name};
  if (part.is_one_file || part.is_locked_to_ranks()) return names;
  std::ranges::copy_if(part.files, std::back_inserter(names), [](const std::string& file) {
    return frameworks().says(Named::piece, file);
  });
  return names;
}

void check_piece_numbers(std::span<const Part> parts, Findings& findings) {
  // By the pieces' name with `*` for their numbers, then by the place of a number in the name.
  std::map<std::string, std::map<size_t, std::set<int64_t>>> ranks;
  const auto add_ranks_in = [&](const std::string& path) {
    std::string folder;
    for (const std::string& name : split(path, '/')) {
      const Name piece(name);
      if (frameworks().says(Named::piece, piece) != nullptr &&
          frameworks().says(Named::sparse_piece, piece) == nullptr) {
        const std::string series = piece.shown_series();
        const std::vector<int64_t> numbers = piece.values();
        for (size_t i = 0; i < numbers.size(); ++i) ranks[folder + series][i].insert(numbers[i]);
      }
      folder += name + "/";
    }
  };
  for (const Part& part : parts) std::ranges::for_each(numbered_names(part), add_ranks_in);
  for (const auto& [series, by_place] : ranks) {
    for (const auto& [place, numbers] : by_place) {
      const std::optional<int64_t> hole = first_hole(numbers);
      if (!hole) continue;
      findings.add(
          make_finding(Code::missing_file,
                       {.file = series,
                        .message = fmt::format("there is a piece for rank {}, but none for rank {}",
                                               *numbers.rbegin(), *hole)}));
    }
  }
}

/// Each rank of a model-parallel job saves one file of each kind, such as its weights and its
/// optimizer's state, so the kind with the most ranks shows that another has lost its last.
void check_last_pieces(std::span<const Part> parts, Findings& findings) {
  std::map<std::string, std::map<std::string, int64_t>> last_ranks;  // By folder, then by series.
  for (const Part& part : parts) {
    const Name name(name_of(part.name));
    const Name::Number* rank = frameworks().number_after(WordList::piece_rank, name);
    if (rank == nullptr || !part.is_one_file ||
        frameworks().says(Named::sparse_piece, name) != nullptr) {
      continue;
    }
    int64_t& last = last_ranks[part.prefix][name.shown_series()];
    last = std::max(last, rank->value);
  }
  for (const auto& [folder, by_series] : last_ranks) {
    const auto fullest =
        std::ranges::max_element(by_series, {}, [](auto& one) { return one.second; });
    for (const auto& [series, last] : by_series) {
      if (last == fullest->second) continue;
      findings.add(make_finding(
          Code::missing_file,
          {.file = folder + series,
           .message = fmt::format("there is no such piece for rank {}, though there is one of {}",
                                  fullest->second, printable(fullest->first))}));
    }
  }
}

/// A job goes on without one rank's random state, so that hole is no damage. Nor is one in a series
/// that is mostly holes, since "rank_8" and "rank_16" more likely tell of matrices.
void check_rank_numbers(const Inventory& step, std::span<const Part> parts, Findings& findings) {
  std::map<std::string, std::set<int64_t>> ranks;
  std::map<std::string, const Part*> members;
  for (const Part& part : parts) {
    if (part.kind != PartKind::per_rank) continue;
    if (const std::optional<RankInName> rank = frameworks().rank_of_file(part.name)) {
      ranks[rank->series].insert(rank->rank);
      members[rank->series] = &part;
    }
  }
  for (const auto& [series, numbers] : ranks) {
    const std::optional<int64_t> hole = first_hole(numbers);
    if (!hole) continue;
    const Finding lost =
        make_finding(Code::rank_hole,
                     {.file = series,
                      .message = fmt::format("there is a file for rank {}, but none for rank {}",
                                             *numbers.rbegin(), *hole)});
    const Part& member = *members.at(series);
    const bool holds_shares =
        member.role == PartRole::weights || member.role == PartRole::optimizer;
    const bool are_few_missing = 2 * (*numbers.rbegin() + 1) <= 3 * std::ssize(numbers);
    const bool is_damage = step.is_needed(member.name) || (holds_shares && are_few_missing);
    findings.add(is_damage ? as_damage(lost) : lost);
  }
}

/// Whether the name says "N of M" at that number, where M is the number of such files.
bool counts_files(const Name& name, size_t place) {
  const Name::Number& number = name.numbers()[place];
  const Name::Number& count = name.numbers()[place + 1];
  if (count.begin - number.end != std::string_view("-of-").size() || !name.precedes("of", count)) {
    return false;
  }
  const auto follows = [&](WordList list) {
    return std::ranges::any_of(frameworks().words(list), [&](const std::string& word) {
      return name.precedes(word, number);
    });
  };
  if (follows(WordList::counted_rank)) return !follows(WordList::sparse_rank);
  // Epochs and folds are counted in the same words as shards, but not with so many leading zeros.
  return frameworks().says(Named::counted, name) != nullptr && !frameworks().counts_steps(name) &&
         name.text().compare(count.begin, 2, "00") == 0;
}

/// An index lists its own shards, so their names are not asked.
void check_counted_files(std::span<const Part> parts, Findings& findings) {
  struct Counted {
    int64_t wanted = 0;
    int64_t present = 0;
  };
  std::map<std::string, Counted> by_series;
  const auto count_file = [&](const std::string& path) {
    const Name name(name_of(path));
    const size_t start = path.size() - name.text().size();
    for (size_t place = 0; place + 1 < name.numbers().size(); ++place) {
      if (!counts_files(name, place)) continue;
      const Name::Number& number = name.numbers()[place];
      Counted& counted = by_series[std::string(path).replace(start + number.begin,
                                                             number.end - number.begin, "*")];
      counted.wanted = name.numbers()[place + 1].value;
      ++counted.present;
    }
  };
  for (const Part& part : parts) {
    for (const std::string& file : part.files) {
      const bool is_of_a_rank = frameworks().number_after(WordList::counted_rank, Name(file));
      if (part.is_one_file || is_of_a_rank) count_file(file);
    }
  }
  for (const auto& [series, counted] : by_series) {
    if (counted.present >= counted.wanted) continue;
    findings.add(make_finding(
        Code::missing_file,
        {.file = series,
         .message = fmt::format("the step has {} of the {} files that their names count",
                                counted.present, counted.wanted)}));
  }
}

}  // namespace

void check_numbering(const Inventory& step, std::span<const Part> parts, Findings& findings) {
  if (step.is_one_file) return;
  check_piece_numbers(parts, findings);
  check_last_pieces(parts, findings);
  check_rank_numbers(step, parts, findings);
  check_counted_files(parts, findings);
}

}  // namespace shardkit
