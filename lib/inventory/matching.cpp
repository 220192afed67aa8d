#include "lib/inventory/matching.hpp"

#include <algorithm>
#include <map>

namespace shardkit {
namespace {

/// The parts of each side whose names are alike but for their numbers.
struct Group {
  std::vector<const Part*> of_a;
  std::vector<const Part*> of_b;

  [[nodiscard]] PartKind kind() const {
    for (const auto* side : {&of_a, &of_b}) {
      for (const Part* part : *side) {
        // Per-rank files of the model itself count as pieces, since none of them may be missing.
        if (part->kind == PartKind::per_rank &&
            frameworks().has_word(WordList::weights, Name(part->name))) {
          return PartKind::piece;
        }
        if (part->kind != PartKind::ordinary) return part->kind;
      }
    }
    return PartKind::ordinary;
  }
};

void match_group(Group group, PartMatch& match) {
  const PartKind kind = group.kind();
  const bool counts_differ = kind != PartKind::ordinary && !group.of_a.empty() &&
                             !group.of_b.empty() && group.of_a.size() != group.of_b.size();
  if (counts_differ) {
    match.mismatches.push_back({Name(group.of_a[0]->name).shown_series(), kind, group.of_a.size(),
                                group.of_b.size(), group.of_a, group.of_b});
    return;
  }

  std::map<std::string_view, const Part*> b_by_name;
  for (const Part* part : group.of_b) b_by_name[part->name] = part;
  std::vector<const Part*> left_of_a;
  for (const Part* part : group.of_a) {
    if (const auto same = b_by_name.extract(part->name)) {
      match.pairs.push_back({part, same.mapped()});
    } else {
      left_of_a.push_back(part);
    }
  }
  std::erase_if(group.of_b, [&](const Part* part) { return !b_by_name.contains(part->name); });

  // If as many parts are left on both sides, their names are taken to differ only in a step number.
  if (left_of_a.size() == group.of_b.size()) {
    for (size_t i = 0; i < left_of_a.size(); ++i) {
      match.pairs.push_back({left_of_a[i], group.of_b[i]});
    }
  } else {
    match.only_in_a.insert(match.only_in_a.end(), left_of_a.begin(), left_of_a.end());
    match.only_in_b.insert(match.only_in_b.end(), group.of_b.begin(), group.of_b.end());
  }
}

/// Whether `part` is a folder that was named by itself, under the name that `other` has in its
/// step.
bool is_named_alone(const Inventory& step, const Part& part, const Part& other) {
  return part.name == "." && name_of(step.path) == name_of(other.name);
}

void match_left_over(const Inventory& a, const Inventory& b, PartMatch& match) {
  const auto pair_first = [&](const auto& belong_together) {
    for (const Part* of_a : match.only_in_a) {
      const auto found = std::ranges::find_if(
          match.only_in_b, [&](const Part* of_b) { return belong_together(*of_a, *of_b); });
      if (found == match.only_in_b.end()) continue;
      match.pairs.push_back({of_a, *found});
      match.only_in_b.erase(found);
      std::erase(match.only_in_a, of_a);
      return;
    }
  };
  pair_first([&](const Part& of_a, const Part& of_b) {
    return is_named_alone(a, of_a, of_b) || is_named_alone(b, of_b, of_a);
  });
  pair_first([&](const Part& of_a, const Part& of_b) {
    return a.is_found_at(of_a) && b.is_found_at(of_b);
  });
}

}  // namespace

PartMatch match_parts(const Inventory& a, const Inventory& b) {
  std::map<std::string, Group> groups;
  for (const Part& part : a.parts) groups[Name(part.name).unnumbered()].of_a.push_back(&part);
  for (const Part& part : b.parts) groups[Name(part.name).unnumbered()].of_b.push_back(&part);
  PartMatch match;
  for (auto& [name, group] : groups) match_group(std::move(group), match);
  match_left_over(a, b, match);

  // The parts of a step lie in one array, so their addresses are in their order.
  std::ranges::sort(match.pairs, {}, &PartPair::a);
  std::ranges::sort(match.only_in_a);
  std::ranges::sort(match.only_in_b);
  return match;
}

PartMatch match_ranks(const CountMismatch& files) {
  const auto rank_of = [](const Part* part) {
    return frameworks().rank_of_file(part->name).value_or(RankInName()).rank;
  };
  std::multimap<int64_t, const Part*> left_of_b;
  for (const Part* part : files.of_b) left_of_b.emplace(rank_of(part), part);
  PartMatch match;
  for (const Part* part : files.of_a) {
    const auto same = left_of_b.lower_bound(rank_of(part));
    if (same == left_of_b.end() || same->first != rank_of(part)) {
      match.only_in_a.push_back(part);
    } else {
      match.pairs.push_back({part, same->second});
      left_of_b.erase(same);
    }
  }
  for (const auto& [rank, part] : left_of_b) match.only_in_b.push_back(part);
  return match;
}

}  // namespace shardkit
