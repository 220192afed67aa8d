#include "lib/compare/digest_comparison.hpp"

#include <algorithm>
#include <map>

#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"
#include "lib/compare/comparison.hpp"
#include "lib/compare/further_digests.hpp"
#include "lib/numeric/dtype.hpp"
#include "lib/read/previews.hpp"
#include "lib/state_dict/builder.hpp"

namespace shardkit {
namespace {

/// One side's entries, each with its digests and its preview.
class DigestedEntries {
 public:
  DigestedEntries(const DigestSide& side, const Runtime& runtime) {
    if (!side.saved_value_of) {
      require_sound(side.state_dict, /*with_data=*/true, runtime);
      with_path_context(side.state_dict, [&] { read_values(side.state_dict, runtime); });
      return;
    }
    for (const Entry& entry : side.state_dict.entries()) {
      by_key_[entry.key] = {entry, side.saved_value_of(entry)};
    }
  }

  /// Puts its items in the place of each object that `other` holds flattened.
  void flatten_like(const DigestedEntries& other) {
    std::vector<std::string> keys;
    for (const auto& [key, one] : by_key_) {
      if (!one.value.summary.items || has_keys_beneath(key)) continue;
      const auto match = other.by_key_.find(key);
      // An empty container has no key where it is flattened.
      const bool is_flat_there = match != other.by_key_.end() ? match->second.info.is_tensor
                                                              : one.value.summary.items->empty() ||
                                                                    other.has_keys_beneath(key);
      if (is_flat_there) keys.push_back(key);
    }
    for (const std::string& key : keys) {
      auto object = by_key_.extract(key);
      EntrySummary& whole = object.mapped().value.summary;
      const std::string replicas = whole.further_sha256[kReplicasDigest];
      for (ItemSummary& item : whole.items.value()) {
        item.info.key.insert(0, key);
        if (!replicas.empty()) item.summary.further_sha256[kReplicasDigest] = replicas;
        by_key_[item.info.key] = {item.info, {.summary = std::move(item.summary)}};
      }
    }
  }

  /// The entries have no chunks.
  [[nodiscard]] StateDict as_state_dict() const {
    StateDictBuilder builder({.has_data = false});
    for (const auto& [key, one] : by_key_) builder.add_entry(Entry(one.info));
    return std::move(builder).finish();
  }

  [[nodiscard]] const SavedValue& value_of(const Entry& entry) const {
    return by_key_.at(entry.key).value;
  }

 private:
  struct Digested {
    EntryInfo info;
    SavedValue value;
  };

  void read_values(const StateDict& state_dict, const Runtime& runtime) {
    // No document holds a longer preview.
    constexpr size_t kPreviewBytes = 400;
    // The warnings name foreign tensors, which are compared by their records here.
    Findings unused_warnings;
    std::vector<EntrySummary> summaries = summarize_entries(
        state_dict, {.digests = true, .further_digests = true}, runtime, unused_warnings);
    std::vector<const Entry*> entries;
    for (const Entry& entry : state_dict.entries()) entries.push_back(&entry);
    std::vector<std::optional<std::string>> previews =
        preview_values(state_dict, entries, kPreviewBytes, runtime);
    for (size_t i = 0; i < entries.size(); ++i) {
      by_key_[entries[i]->key] = {*entries[i], {std::move(summaries[i]), std::move(previews[i])}};
    }
  }

  [[nodiscard]] bool has_keys_beneath(const std::string& key) const {
    const std::string prefix = key + ".";
    const auto next = by_key_.lower_bound(prefix);
    return next != by_key_.end() && next->first.starts_with(prefix);
  }

  std::map<std::string, Digested> by_key_;
};

/// Whether a preview spells a whole value: nothing is cut short, and no call, such as that of a
/// tensor, stands for what it holds.
bool spells_whole_value(const std::optional<std::string>& preview) {
  if (!preview || preview->find("...") != std::string::npos) return false;
  const auto opens_call = [](char before, char letter) {
    return letter == '(' && (is_letter(before) || is_digit(before) || before == '_');
  };
  return preview->find('<') == std::string::npos &&
         std::ranges::adjacent_find(*preview, opens_call) == preview->end();
}

std::optional<std::string> further_digest(const SavedValue& value, const char* name) {
  const auto found = value.summary.further_sha256.find(name);
  return found != value.summary.further_sha256.end() ? std::optional(found->second) : std::nullopt;
}

/// Nothing if the two have no digest in common.
std::optional<bool> have_same_value(const Entry& entry, const SavedValue& a, const SavedValue& b) {
  if (a.summary.sha256 && b.summary.sha256) {
    if (a.summary.sha256 != b.summary.sha256) return false;
    if (!is_quantized(entry.dtype) || entry.tensor_bytes() == 0) return true;
  }
  for (const char* name : {kScalesDigest, kRecordsDigest}) {
    const std::optional<std::string> of_a = further_digest(a, name);
    const std::optional<std::string> of_b = further_digest(b, name);
    if (of_a && of_b) return of_a == of_b;
  }
  // Release 0.2 gave objects no digest, but the preview of a plain one is as good.
  if (!entry.is_tensor && spells_whole_value(a.preview) && spells_whole_value(b.preview)) {
    return a.preview == b.preview;
  }
  return std::nullopt;
}

std::string describe_other_digests(const SavedValue& a, const SavedValue& b) {
  constexpr size_t kMostShownBytes = 40;
  // A document of an earlier release may show what the other side masks.
  const auto can_show = [&](const std::string& preview) {
    return preview.size() <= kMostShownBytes && preview.find(kSecretMask) == std::string::npos;
  };
  if (a.preview && b.preview && a.preview != b.preview && can_show(*a.preview) &&
      can_show(*b.preview)) {
    return printable(*a.preview) + " -> " + printable(*b.preview);
  }
  return further_digest(a, kRecordsDigest) ? "the values or the boxes of this subclass differ"
                                           : "the digests differ";
}

}  // namespace

DiffReport compare_digests(const DigestSide& a, const DigestSide& b, const Runtime& runtime,
                           std::vector<std::string>& unproven) {
  DigestedEntries of_a(a, runtime);
  DigestedEntries of_b(b, runtime);
  of_a.flatten_like(of_b);
  of_b.flatten_like(of_a);
  // The items of B's objects may lie deeper than A's keys reach.
  of_a.flatten_like(of_b);
  const StateDict keys_of_a = of_a.as_state_dict();
  const StateDict keys_of_b = of_b.as_state_dict();
  DiffReport result;
  for (const EntryPair& pair : match_entries(keys_of_a, keys_of_b, {.values = true}, result)) {
    const SavedValue& in_a = of_a.value_of(*pair.a);
    const SavedValue& in_b = of_b.value_of(*pair.b);
    const std::optional<bool> is_same = have_same_value(*pair.a, in_a, in_b);
    const std::optional<std::string> replicas_of_a = further_digest(in_a, kReplicasDigest);
    const std::optional<std::string> replicas_of_b = further_digest(in_b, kReplicasDigest);
    if (is_same == false) {
      result.differences.push_back(
          {pair.a->key, DifferenceKind::values, describe_other_digests(in_a, in_b)});
    } else if (replicas_of_a != replicas_of_b) {
      result.differences.push_back(
          {pair.a->key, DifferenceKind::replicas,
           describe_unequal_replicas(replicas_of_a.has_value(), replicas_of_b.has_value())});
    } else if (!is_same) {
      unproven.push_back(pair.a->key);
    }
  }
  sort_by_key(result.differences);
  return result;
}

}  // namespace shardkit
