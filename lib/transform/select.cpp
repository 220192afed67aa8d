#include "lib/transform/select.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"
#include "lib/state_dict/builder.hpp"

namespace shardkit {
namespace {

class GlobSet {
 public:
  explicit GlobSet(std::span<const std::string> globs) : globs_(globs), used_(globs.size()) {}

  bool matches(const std::string& key) {
    bool any = false;
    for (size_t i = 0; i < globs_.size(); ++i) {
      if (!glob_matches(globs_[i], key)) continue;
      used_[i] = true;
      any = true;
    }
    return any;
  }

  /// A glob such as "state.*" means the container "state" too, although nothing is in it.
  bool matches(const EmptyContainer& container) {
    const std::string key = join_path(container.path);
    const bool matches_name = matches(key);
    const bool matches_inside = matches(key + ".");
    return matches_name || matches_inside;
  }

  void list_unused(const StateDict& source, bool excludes, Unmatched& unmatched) const {
    for (size_t i = 0; i < globs_.size(); ++i) {
      if (used_[i]) continue;
      unmatched.push_back(
          {.complaint = fmt::format("{} {} matches no key", excludes ? "--exclude" : "--include",
                                    quote(globs_[i])),
           .hint = hint_for_unmatched(source, globs_[i]),
           .is_exclusion = excludes});
    }
  }

 private:
  std::span<const std::string> globs_;
  std::vector<bool> used_;
};

/// Those that `is_kept` accepts, and those that they lie in.
template <class IsKept>
std::vector<EmptyContainer> select_containers(const StateDict& source, const IsKept& is_kept) {
  std::vector<EmptyContainer> kept;
  std::set<NestingPath> parents_of_kept;
  for (const EmptyContainer& container : source.empty_containers()) {
    if (!is_kept(container) && !parents_of_kept.contains(container.path)) continue;
    kept.push_back(container);
    parents_of_kept.emplace(container.path.begin(), container.path.end() - 1);
  }
  return kept;
}

/// The entries that `is_kept` accepts, with the findings that concern them.
StateDictBuilder keep_where(const StateDict& source,
                            const std::function<bool(const std::string& key)>& is_kept) {
  StateDictBuilder builder = StateDictBuilder::sharing_storage_of(source);
  for (const Entry& entry : source.entries()) {
    if (is_kept(entry.key)) builder.add_entry(entry);
  }
  std::map<std::string, bool> prefix_is_kept;
  const auto still_matters = [&](const KeyScope& scope) {
    if (scope.is_everything()) return true;
    // A listed key counts even if it has no entry, since its file may be the one that is lost.
    if (scope.prefix.empty()) return std::any_of(scope.keys.begin(), scope.keys.end(), is_kept);
    const auto [known, is_new] = prefix_is_kept.try_emplace(scope.prefix);
    if (is_new) known->second = builder.so_far().has_entry_in(scope);
    return known->second;
  };
  for (const IndexFinding& found : source.findings()) {
    if (still_matters(found.scope)) builder.report(found.finding, found.scope);
  }
  return builder;
}

}  // namespace

StateDict select_keys(const StateDict& source,
                      const std::function<bool(const std::string& key)>& is_kept) {
  StateDictBuilder builder = keep_where(source, is_kept);
  builder.set_empty_containers({});
  return std::move(builder).finish();
}

StateDict select_entries(const StateDict& source, std::span<const std::string> include,
                         std::span<const std::string> exclude, Unmatched& unmatched) {
  GlobSet included(include);
  GlobSet excluded(exclude);
  const auto is_kept = [&](const auto& key) {
    // Both sets see every key, so that each learns which of its globs match something.
    const bool is_included = include.empty() || included.matches(key);
    const bool is_excluded = excluded.matches(key);
    return is_included && !is_excluded;
  };
  StateDictBuilder builder = keep_where(source, is_kept);
  builder.set_empty_containers(select_containers(source, is_kept));

  included.list_unused(source, /*excludes=*/false, unmatched);
  excluded.list_unused(source, /*excludes=*/true, unmatched);
  return std::move(builder).finish();
}

}  // namespace shardkit
