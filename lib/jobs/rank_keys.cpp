#include "lib/jobs/rank_keys.hpp"

#include <map>

#include "lib/base/keys.hpp"
#include "lib/base/limits.hpp"
#include "lib/base/text.hpp"
#include "lib/format/registry.hpp"
#include "lib/read/side_files.hpp"

namespace shardkit {
namespace {

std::optional<RankInKey> find_rank_in_key(std::string_view key) {
  for (const std::string_view word : registry().conventions.rank_words) {
    for (size_t at = key.find(word); at != std::string_view::npos; at = key.find(word, at + 1)) {
      size_t begin = at + word.size();
      if (begin < key.size() &&
          std::string_view("_-.").find(key[begin]) != std::string_view::npos) {
        ++begin;
      }
      size_t end = begin;
      while (end < key.size() && is_digit(key[end])) ++end;
      const std::optional<int64_t> rank = parse_integer(key.substr(begin, end - begin));
      const bool starts_word = at == 0 || !is_letter(key[at - 1]);
      if (rank && *rank < limits::kRanks && starts_word) {
        return RankInKey{fmt::format("{}*{}", key.substr(0, begin), key.substr(end)), *rank};
      }
    }
  }
  return std::nullopt;
}

/// By family, then by rank: the position of the entry.
using Families = std::map<std::string, std::map<int64_t, size_t>>;

Families find_families(std::span<const Entry> entries) {
  Families families;
  for (size_t i = 0; i < entries.size(); ++i) {
    if (auto found = find_rank_in_key(entries[i].key)) {
      families[std::move(found->family)].emplace(found->rank, i);
    }
  }
  // LoRA has a rank too, and a lone "rank_8" is more likely that.
  std::erase_if(families, [](const auto& family) {
    const auto& [name, members] = family;
    const bool lone =
        members.size() == 1 && !members.contains(0) && name.find("dp_rank") == std::string::npos;
    return lone || name.find("lora_rank") != std::string::npos;
  });
  return families;
}

std::vector<std::string> per_rank_side_files(const StateDict& state_dict) {
  std::vector<std::string> names;
  for (const DataFile& file : list_side_files(state_dict)) {
    if (find_rank_in_file_name(file.name)) names.push_back(file.name);
  }
  return names;
}

}  // namespace

std::optional<RankInKey> find_rank_in_file_name(const std::string& name) {
  const std::string base_name = name_of(name);
  const std::string folder = name.substr(0, name.size() - base_name.size());
  for (const std::string_view pattern : registry().conventions.per_rank_files) {
    const std::vector<int64_t> numbers = match_numbers(pattern, base_name);
    if (numbers.empty()) continue;
    std::string family(pattern);
    family[family.find('#')] = '*';
    return RankInKey{folder + family, numbers[0]};
  }
  return find_rank_in_key(name);
}

KeyRanks ranks_in_keys(std::span<const Entry> entries) {
  KeyRanks ranks(entries.size());
  for (const auto& [family, members] : find_families(entries)) {
    for (const auto& [rank, entry] : members) ranks[entry] = rank;
  }
  return ranks;
}

void warn_of_rank_holes(const StateDict& state_dict, Findings& warnings) {
  for (const auto& [family, members] : find_families(state_dict.entries())) {
    const int64_t highest_rank = members.rbegin()->first;
    if (highest_rank + 1 == std::ssize(members)) continue;
    std::vector<int64_t> present;
    for (const auto& [rank, entry] : members) present.push_back(rank);
    int64_t first_missing = 0;
    while (members.contains(first_missing)) ++first_missing;
    warnings.add(make_finding(
        Code::rank_hole,
        {.message = fmt::format("{} is there for ranks {}, but not for rank {}", printable(family),
                                shorten(format_runs(present), 80), first_missing)}));
  }
}

void warn_of_resume_blockers(const StateDict& state_dict, int world_size, Findings& warnings) {
  const KeyRanks tied = ranks_in_keys(state_dict.entries());
  const auto is_tied = [&](const Entry& entry) {
    return tied[state_dict.position_of(entry)].has_value();
  };
  warnings.warn_of_keys(Code::per_rank_state,
                        "state that belongs to one rank is kept as it is, and a job with other "
                        "ranks must skip it on load",
                        keys_where(state_dict, is_tied));
  if (state_dict.world_size() != world_size) {
    warnings.warn_of_keys(Code::per_rank_state,
                          "files that belong to one rank are kept as they are, and a job with "
                          "other ranks cannot use them",
                          per_rank_side_files(state_dict));
  }
  for (const ResumeBlocker& blocker : registry().conventions.resume_blockers) {
    warnings.warn_of_keys(blocker.code, blocker.message, keys_where(state_dict, blocker.matches));
  }
}

}  // namespace shardkit
