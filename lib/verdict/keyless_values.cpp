#include "lib/verdict/keyless_values.hpp"

#include <algorithm>
#include <map>
#include <set>
#include <tuple>

#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"

namespace shardkit {
namespace {

constexpr size_t kMostShownBytes = 300;

/// What the two sides have of one value on one rank.
struct KeylessPair {
  const KeylessValue* a = nullptr;
  const KeylessValue* b = nullptr;
  /// A rank may have several copies of an entry, such as a step count for each group.
  std::set<std::string_view> digests_of_a;
  std::set<std::string_view> digests_of_b;

  [[nodiscard]] const KeylessValue& either() const { return a != nullptr ? *a : *b; }
  [[nodiscard]] bool is_equal() const { return digests_of_a == digests_of_b; }
};

using KeylessPairs = std::map<std::tuple<std::string_view, KeylessKind, int>, KeylessPair>;

KeylessPairs pair_keyless(const KeylessSide& a, const KeylessSide& b) {
  KeylessPairs pairs;
  // A value that is a setting on one side may have become state on the other.
  const auto pair_of = [&](const KeylessValue& value) -> KeylessPair& {
    const KeylessKind kind = value.kind == KeylessKind::setting ? KeylessKind::state : value.kind;
    return pairs[{value.key, kind, value.rank}];
  };
  for (const KeylessValue& value : a.values) {
    pair_of(value).a = &value;
    pair_of(value).digests_of_a.insert(value.sha256);
  }
  for (const KeylessValue& value : b.values) {
    pair_of(value).b = &value;
    pair_of(value).digests_of_b.insert(value.sha256);
  }
  return pairs;
}

void drop_layout(const KeylessPairs& pairs, DiffReport& of_entries) {
  std::erase_if(of_entries.differences, [&](const Difference& difference) {
    const auto found = pairs.find({difference.key, KeylessKind::without_layout, 0});
    return difference.kind == DifferenceKind::values && found != pairs.end() &&
           (found->second.is_equal() || found->second.either().sha256.empty());
  });
}

std::string describe_keyless(const KeylessValue& value) {
  const std::string key = printable(value.key);
  if (value.kind == KeylessKind::attributes) return "the attributes of " + key;
  const bool is_own = value.rank > 0 || value.kind == KeylessKind::copy;
  return is_own ? fmt::format("rank {}'s own {}", value.rank, key) : key;
}

}  // namespace

std::string_view to_string(KeylessKind kind) {
  constexpr std::array kNames = {"state", "setting", "copy", "attributes", "without_layout"};
  return kNames.at(static_cast<size_t>(kind));
}

std::vector<KeylessValue> keyless_values_of(const Checkpoint& checkpoint, const PartView& view) {
  if (!view.shown || view.stored->origin().keyless_values.empty()) return {};
  std::multimap<std::string_view, std::string_view> shown_keys;
  for (const Entry& entry : view.shown->entries()) {
    shown_keys.emplace(entry.stored_key(), entry.key);
  }
  const OpenOptions& options = checkpoint.options();
  std::vector<KeylessValue> values;
  for (const KeylessValue& value : view.stored->origin().keyless_values) {
    const auto matches = [&](const std::string& glob) { return glob_matches(glob, value.key); };
    if (view.stored->find(value.key) != nullptr) {
      for (auto [shown, end] = shown_keys.equal_range(value.key); shown != end; ++shown) {
        values.emplace_back(value).key = shown->second;
      }
    } else if ((options.include.empty() || std::ranges::any_of(options.include, matches)) &&
               std::ranges::none_of(options.exclude, matches)) {
      values.push_back(value);
    }
  }
  return values;
}

void compare_keyless_values(const KeylessSide& a, const KeylessSide& b, bool allow_partial,
                            DiffReport& of_entries, ComparisonResult& result) {
  const KeylessPairs pairs = pair_keyless(a, b);
  drop_layout(pairs, of_entries);
  std::set<std::string> reported;
  for (const Difference& difference : of_entries) reported.insert(difference.key);
  std::map<const KeylessSide*, std::vector<std::string>> uncompared;
  const bool has_one_format = a.part.format == b.part.format;
  for (const auto& [place, pair] : pairs) {
    const KeylessValue& value = pair.either();
    const auto& [holder, other] = pair.a != nullptr ? std::tie(a, b) : std::tie(b, a);
    if (value.kind == KeylessKind::without_layout || pair.is_equal()) continue;
    const bool is_lone = pair.a == nullptr || pair.b == nullptr;
    const bool is_of_further_rank =
        has_one_format && value.rank >= other.part.world_size.value_or(1);
    const bool is_lost_setting = !has_one_format && value.kind == KeylessKind::setting;
    if (is_lone && (allow_partial || is_of_further_rank || is_lost_setting)) {
      uncompared[&holder].push_back(describe_keyless(value));
    } else if (reported.insert(value.key).second) {
      const bool is_copy = value.rank > 0 || value.kind == KeylessKind::copy;
      const DifferenceKind kind = is_lone ? holder.side.kind_if_lone : DifferenceKind::values;
      of_entries.differences.push_back(
          {.kind = is_copy ? DifferenceKind::replicas : kind,
           .message = is_lone ? fmt::format("only {} has {}", holder.side.step.label(),
                                            describe_keyless(value))
                              : "the two differ in " + describe_keyless(value),
           .file = holder.part.prefix + value.file});
    }
  }
  for (const KeylessSide* one : {&a, &b}) {
    if (!uncompared.contains(one)) continue;
    result.warn_of_missing(fmt::format("these values are not compared, since only {} has them: {}",
                                       one->side.step.label(),
                                       shorten(join(uncompared[one], ", "), kMostShownBytes)));
  }
}

}  // namespace shardkit
