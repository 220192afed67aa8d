#include "lib/check/finite.hpp"

#include "lib/base/gather.hpp"
#include "lib/check/finite_within.hpp"
#include "lib/numeric/dtype.hpp"
#include "lib/read/stored_forms.hpp"

namespace shardkit {
namespace {

Finding non_finite_finding(const StateDict& state_dict, const Entry& entry,
                           const NonFinite& found) {
  const Box element{position_in(whole_box(entry.shape), found.first), Shape(entry.shape.size(), 1)};
  Finding finding =
      make_finding(Code::non_finite, {.key = entry.key,
                                      .message = "it holds " + describe_non_finite(entry, found),
                                      .region = element});
  for (size_t i = 0; i < entry.chunks().size(); ++i) {
    const Chunk& chunk = entry.chunks()[i];
    if (!entry.boxes()[i].empty() && contains(entry.boxes()[i], element) &&
        state_dict.computed(chunk.record) == nullptr) {
      finding.file = state_dict.file_of(chunk).name;
    }
  }
  return finding;
}

bool is_composite(const Source& source, const Entry& entry) {
  return !entry.is_tensor || source.form_of(entry).is_foreign();
}

/// By the position of an entry: what this member's share of it holds.
std::vector<NonFinite> count_own_share(Source& source, const std::set<const Entry*>& skipped) {
  const StateDict& state_dict = source.state_dict();
  learn_forms(source, skipped);
  std::vector<WalkItem> items;
  for (const Entry& entry : state_dict.entries()) {
    if (!skipped.contains(&entry) && !is_composite(source, entry) && is_floating(entry.dtype)) {
      items.push_back({.entry = &entry});
    }
  }
  const std::vector<NonFinite> by_item = count_non_finite(source, items);
  std::vector<NonFinite> by_entry(state_dict.entries().size());
  for (size_t i = 0; i < items.size(); ++i) {
    by_entry[state_dict.position_of(*items[i].entry)] = by_item[i];
  }
  return by_entry;
}

/// Collective.
NonFiniteCounts pool_counts(const Source& source, std::vector<NonFinite> own_share) {
  NonFiniteCounts counts;
  gather(*source.runtime().team, std::move(own_share), [&](const std::vector<NonFinite>& share) {
    for (size_t i = 0; i < share.size(); ++i) {
      if (share[i].any()) counts[&source.state_dict().entries()[i]].merge(share[i]);
    }
  });
  return counts;
}

}  // namespace

std::optional<NonFiniteCounts> count_before_scan(Source& source,
                                                 const std::set<const Entry*>& skipped) {
  std::vector<NonFinite> own_share;
  bool failed = false;
  try {
    own_share = count_own_share(source, skipped);
  } catch (const Error&) {
    // The scan reports all damage, and not only the first. Any other failure will come again.
    source.runtime().check_cancelled();
    failed = true;
  }
  Team& team = *source.runtime().team;
  gather(team, failed, [&](bool member_failed) { failed = failed || member_failed; });
  if (!broadcast(team, failed)) return pool_counts(source, std::move(own_share));
  source.start_over();
  return std::nullopt;
}

void check_finite(Source& source, const std::set<const Entry*>& skipped,
                  std::optional<NonFiniteCounts> counted, Findings& findings) {
  const StateDict& state_dict = source.state_dict();
  if (!counted) counted = pool_counts(source, count_own_share(source, skipped));
  for (const auto& [entry, found] : *counted) {
    if (!skipped.contains(entry)) findings.add(non_finite_finding(state_dict, *entry, found));
  }
  std::vector<const Entry*> composites;
  for (const Entry& entry : state_dict.entries()) {
    if (!skipped.contains(&entry) && is_composite(source, entry)) composites.push_back(&entry);
  }
  check_finite_within(source, composites, findings);
}

}  // namespace shardkit
