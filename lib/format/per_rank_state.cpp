#include "lib/format/per_rank_state.hpp"

#include <algorithm>

#include "lib/base/json.hpp"
#include "lib/base/sha256.hpp"
#include "lib/base/text.hpp"
#include "lib/format/entry_roles.hpp"
#include "lib/format/frameworks.hpp"
#include "lib/format/registry.hpp"

namespace shardkit {
namespace {

/// The mark is not the word "rank", since the checks would then take these keys for a per-rank
/// series that lacks rank 0.
constexpr std::string_view kPerRankMark = "@";

/// Whether the value is Python's or NumPy's Mersenne Twister, or one of NumPy's bit generators.
bool is_json_of_random_state(const Json& value) {
  constexpr size_t kTwisterWords = 625;
  if (value.is_object()) return value.contains("bit_generator");
  return value.is_array() && value.size() >= 3 &&
         (value[0] == "MT19937" || (value[0] == 3 && value[1].size() == kTwisterWords));
}

void add_json_values(const std::string& key, const Json& value, OwnValues& values) {
  const bool is_random = is_json_of_random_state(value);
  if (value.is_object() && !is_random) {
    for (const auto& [name, item] : value.items()) {
      add_json_values(key.empty() ? name : fmt::format("{}.{}", key, name), item, values);
    }
    return;
  }
  OwnValue& added = values[key];
  added.digest += dump_json(value);
  if (is_random) added.form = OwnValue::Form::random_state;
  if (value.is_null()) added.form = OwnValue::Form::none;
  if (value.is_number_integer()) added.integer = value.get<int64_t>();
}

std::optional<OwnValues> decode_json_values(const Readable& file) {
  constexpr int64_t kLargestBytes = 16 * kMiB;
  if (file.size() > kLargestBytes || read_head(file, 1).find_first_of("{[ \n") != 0) {
    return std::nullopt;
  }
  OwnValues values;
  const std::string text = read_all(file, kLargestBytes);
  if (refusal_of([&] { add_json_values("", parse_json(text), values); })) return std::nullopt;
  return values;
}

enum class Meaning : std::uint8_t { unknown, random, position };

/// What the last telling word says: a "loader_seed" is a seed, and a "random_sampler" a sampler.
Meaning meaning_of_words(std::string_view text) {
  const Name name(text);
  const std::string letters = lower_case(text);
  Meaning meaning = Meaning::unknown;
  size_t last_end = 0;
  for (const WordList list : {WordList::random, WordList::data_position}) {
    for (const std::string& word : frameworks().words(list)) {
      if (!name.has_word(word)) continue;
      const size_t end = letters.rfind(lower_case(word)) + word.size();
      if (end < last_end) continue;
      last_end = end;
      meaning = list == WordList::random ? Meaning::random : Meaning::position;
    }
  }
  return meaning;
}

/// What the ranks have under one key.
struct ValuesOfKey {
  OwnValue first;
  int first_rank = 0;
  int count = 0;
  bool are_equal = true;
  bool have_one_form = true;
  bool equal_their_ranks = true;
  bool exceed_their_ranks = false;

  void add(const OwnValue& value, int rank) {
    if (count++ == 0) {
      first = value;
      first_rank = rank;
    }
    are_equal = are_equal && value.digest == first.digest;
    have_one_form = have_one_form && value.form == first.form;
    equal_their_ranks = equal_their_ranks && value.integer == rank;
    exceed_their_ranks = exceed_their_ranks || value.integer > rank;
  }
};

/// Whether the values only say which rank saved them. A local rank is no higher than the rank.
bool identify_their_ranks(const std::string& name, const ValuesOfKey& values) {
  const auto ends_name = [&](const std::string& word) { return lower_case(name).ends_with(word); };
  const bool is_called_rank = std::ranges::any_of(frameworks().words(WordList::rank), ends_name);
  return values.equal_their_ranks || (is_called_rank && !values.exceed_their_ranks);
}

/// `of_series` counts where the key's own words say nothing.
bool are_positions(const std::string& key, const ValuesOfKey& values, Meaning of_series) {
  const OwnValue::Form form = values.have_one_form ? values.first.form : OwnValue::Form::other;
  if (form == OwnValue::Form::random_state || form == OwnValue::Form::buffer) return false;
  const std::string name(last_name_of(key));
  if (const Meaning meaning = meaning_of_words(key); meaning != Meaning::unknown) {
    return meaning == Meaning::position;
  }
  if (frameworks().has_word(WordList::rank_note, Name(name))) return false;
  // A loader that restores the number of its rank reads that rank's data.
  if (of_series != Meaning::unknown) return of_series == Meaning::position;
  // The first rank often keeps notes for the whole job, such as the id of its log.
  return !identify_their_ranks(name, values) && (values.count > 1 || values.first_rank > 0);
}

}  // namespace

OwnValues read_own_values(const std::shared_ptr<const Readable>& file) {
  if (std::optional<OwnValues> values = decode_json_values(*file)) return std::move(*values);
  for (const auto& format : registry().formats) {
    if (auto values = format->decode_own_values(file)) return std::move(*values);
  }
  Sha256 hash;
  for (int64_t at = 0; at < file->size(); at += kMiB) {
    hash.add(file->read({at, std::min(kMiB, file->size() - at)}));
  }
  return {{"", {.digest = hash.finish()}}};
}

RankDifferences compare_ranks(int rank_count, std::string_view series,
                              const std::function<OwnValues(int rank)>& values_of) {
  std::map<std::string, ValuesOfKey> by_key;
  for (int rank = 0; rank < rank_count; ++rank) {
    for (const auto& [key, value] : values_of(rank)) {
      if (value.form != OwnValue::Form::none) by_key[key].add(value, rank);
    }
  }
  const Meaning of_series = meaning_of_words(series);
  const bool has_random_states = std::ranges::any_of(by_key, [](const auto& one) {
    return one.second.first.form == OwnValue::Form::random_state;
  });
  RankDifferences differences;
  for (const auto& [key, values] : by_key) {
    const bool is_same = rank_count > 1 ? values.are_equal && values.count == rank_count
                                        : of_series != Meaning::position &&
                                              values.first.form != OwnValue::Form::random_state;
    if (is_same) continue;
    // An integer beside the generators' whole states is no seed, whatever its file is called.
    const bool is_no_seed =
        of_series == Meaning::random && has_random_states && values.first.integer;
    const bool is_position = are_positions(key, values, is_no_seed ? Meaning::unknown : of_series);
    (is_position ? differences.positions : differences.harmless)
        .push_back(key.empty() ? std::string(series) : key);
    if (is_position && values.first.form == OwnValue::Form::floats) differences.has_floats = true;
  }
  return differences;
}

void report_rank_differences(const RankDifferences& differences, std::string_view outcome,
                             Findings& warnings) {
  warnings.warn_of_keys(
      Code::data_position,
      fmt::format("{}, so the job would repeat or skip data, if these are each rank's place in it",
                  outcome),
      differences.positions);
  warnings.warn_of_keys(
      Code::per_rank_state,
      fmt::format("{}, so random streams and other values of single ranks repeat or end", outcome),
      differences.harmless);
}

NestingPath path_of_per_rank_value(const NestingPath& path, int rank) {
  NestingPath own{fmt::format("{}{}", kPerRankMark, rank)};
  own.insert(own.end(), path.begin(), path.end());
  return own;
}

std::optional<std::string> plain_key_of_per_rank_value(const std::string& key) {
  if (!key.starts_with(kPerRankMark)) return std::nullopt;
  const size_t end = key.find_first_not_of("0123456789", kPerRankMark.size());
  if (end == kPerRankMark.size() || end == std::string::npos || key[end] != '.') {
    return std::nullopt;
  }
  return key.substr(end + 1);
}

}  // namespace shardkit
