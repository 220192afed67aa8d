#include "lib/check/finite.hpp"

#include "lib/check/finite_within.hpp"
#include "lib/check/non_finite.hpp"
#include "lib/numeric/dtype.hpp"
#include "lib/read/stored_forms.hpp"
#include "lib/support/gather.hpp"

namespace shardkit {
namespace {

Finding non_finite_finding(const Checkpoint& checkpoint, const Entry& entry,
                           const NonFinite& found) {
  const Box element{position_in(whole_box(entry.shape), found.first), Shape(entry.shape.size(), 1)};
  Finding finding =
      make_finding(Code::non_finite, {.key = entry.key,
                                      .message = "it holds " + describe_non_finite(entry, found),
                                      .region = element});
  for (size_t i = 0; i < entry.chunks().size(); ++i) {
    if (!entry.boxes()[i].empty() && contains(entry.boxes()[i], element)) {
      finding.file = checkpoint.file_of(entry.chunks()[i]).name;
    }
  }
  return finding;
}

}  // namespace

void check_finite(Source& source, const std::set<const Entry*>& skipped, Findings& findings) {
  const Checkpoint& checkpoint = source.checkpoint();
  learn_forms(source, skipped);
  std::vector<WalkItem> items;
  std::vector<const Entry*> composites;
  for (const Entry& entry : checkpoint.entries()) {
    if (skipped.contains(&entry)) continue;
    if (!entry.is_tensor || source.form_of(entry).is_foreign()) {
      composites.push_back(&entry);
    } else if (is_floating(entry.dtype)) {
      items.push_back({.entry = &entry});
    }
  }

  std::vector<NonFinite> of_team(items.size());
  gather(*source.runtime().team, count_non_finite(source, items),
         [&](const std::vector<NonFinite>& of_member) {
           for (size_t i = 0; i < of_member.size(); ++i) of_team[i].merge(of_member[i]);
         });
  for (size_t i = 0; i < items.size(); ++i) {
    if (of_team[i].any()) findings.add(non_finite_finding(checkpoint, *items[i].entry, of_team[i]));
  }
  check_finite_within(source, composites, findings);
}

}  // namespace shardkit
