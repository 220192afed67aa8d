#include "lib/check/finite.hpp"

#include <algorithm>
#include <cmath>

#include "lib/findings/findings.hpp"
#include "lib/numeric/decode.hpp"
#include "lib/read/stored_forms.hpp"
#include "lib/read/walk.hpp"
#include "lib/support/gather.hpp"
#include "lib/text/format.hpp"

namespace shardkit {
namespace {

struct NonFinite {
  int64_t nans = 0;
  int64_t infinities = 0;
  /// The row-major position of the first of them.
  int64_t first = std::numeric_limits<int64_t>::max();

  void merge(const NonFinite& other) {
    nans += other.nans;
    infinities += other.infinities;
    first = std::min(first, other.first);
  }
};

NonFinite count_non_finite(const Entry& entry, const Tile& tile, std::vector<double>& numbers) {
  const DTypeTraits& traits = traits_of(entry.dtype);
  NonFinite found;
  for (int64_t done = 0; done * traits.bytes < std::ssize(tile.elements); done += kDecodeBlock) {
    decode_numbers(entry.dtype,
                   tile.elements.substr(done * traits.bytes, kDecodeBlock * traits.bytes), numbers);
    for (int64_t i = 0; i < std::ssize(numbers); ++i) {
      if (std::isfinite(numbers[i])) continue;
      if (found.nans + found.infinities == 0) {
        found.first = offset_in(whole_box(entry.shape), row_major_strides(entry.shape),
                                position_in(tile.box, done + i / traits.components));
      }
      if (std::isnan(numbers[i])) {
        ++found.nans;
      } else {
        ++found.infinities;
      }
    }
  }
  return found;
}

Finding non_finite_finding(const Checkpoint& checkpoint, const Entry& entry,
                           const NonFinite& found) {
  const Box element{position_in(whole_box(entry.shape), found.first), Shape(entry.shape.size(), 1)};
  Finding finding =
      make_finding(Code::non_finite,
                   {.key = entry.key,
                    .message = fmt::format("it holds {} NaN and {} Inf, the first at {}",
                                           format_count(found.nans), format_count(found.infinities),
                                           format_shape(element.offsets)),
                    .region = element});
  for (size_t i = 0; i < entry.chunks().size(); ++i) {
    if (!entry.boxes()[i].empty() && contains(entry.boxes()[i], element)) {
      finding.file = checkpoint.file_of(entry.chunks()[i]).name;
    }
  }
  return finding;
}

/// A pickled module or tuple is stored as one object, so the tensors inside it go unchecked.
void warn_of_tensors_in_objects(const Source& source, const std::set<const Entry*>& skipped,
                                Findings& findings) {
  const auto hides_floats = [&](const Entry& entry) {
    return !entry.is_tensor && !skipped.contains(&entry) &&
           source.hides_floats(entry.chunks()[0].record);
  };
  findings.warn_of_keys(Code::unreadable, "the values of tensors inside objects were not looked at",
                        keys_where(source.checkpoint(), hides_floats));
}

}  // namespace

void check_finite(Source& source, const std::set<const Entry*>& skipped, Findings& findings) {
  const Checkpoint& checkpoint = source.checkpoint();
  learn_forms(source, skipped);
  std::vector<WalkItem> items;
  for (const Entry& entry : checkpoint.entries()) {
    if (!entry.is_tensor || !is_floating(entry.dtype) || skipped.contains(&entry)) continue;
    if (source.form_of(entry).is_foreign()) {
      findings.add(unreadable_warning(source, entry));
    } else {
      items.push_back({.entry = &entry});
    }
  }
  warn_of_tensors_in_objects(source, skipped, findings);

  std::vector<NonFinite> found(items.size());
  std::vector<std::vector<double>> numbers(source.budget().workers);
  std::mutex mutex;
  ProgressMeter progress(source.runtime(), walk_bytes(source, items));
  const auto take = [&](int worker, const Tile& tile) {
    const NonFinite in_tile = count_non_finite(*items[tile.item].entry, tile, numbers[worker]);
    const std::lock_guard lock(mutex);
    found[tile.item].merge(in_tile);
  };
  walk_tensors(source, items, {.take = take}, progress);

  std::vector<NonFinite> of_team(items.size());
  gather(*source.runtime().team, std::move(found), [&](const std::vector<NonFinite>& of_member) {
    for (size_t i = 0; i < of_member.size(); ++i) of_team[i].merge(of_member[i]);
  });
  for (size_t i = 0; i < items.size(); ++i) {
    if (of_team[i].nans + of_team[i].infinities > 0) {
      findings.add(non_finite_finding(checkpoint, *items[i].entry, of_team[i]));
    }
  }
}

}  // namespace shardkit
