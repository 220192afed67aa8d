#include <algorithm>
#include <set>

#include "formats/rank_files/name_pattern.hpp"
#include "lib/base/errors.hpp"
#include "lib/base/keys.hpp"
#include "lib/base/limits.hpp"
#include "lib/base/text.hpp"

namespace shardkit::rank_files {
namespace {

constexpr std::string_view kSeparators = "_-.=/ ";

std::string_view without_last_separators(std::string_view text) {
  return text.substr(0, text.find_last_not_of(kSeparators) + 1);
}

std::string_view without_rank_word(std::string_view text) {
  constexpr std::string_view kWord = "rank";
  text = without_last_separators(text);
  if (lower_case(text).ends_with(kWord)) text.remove_suffix(kWord.size());
  return without_last_separators(text);
}

bool is_one_of(const std::string& word, std::initializer_list<std::string_view> words) {
  return std::ranges::count(words, word) > 0;
}

}  // namespace

bool ends_with_any(std::string_view text, std::initializer_list<std::string_view> endings) {
  return std::ranges::any_of(endings, [&](std::string_view end) { return text.ends_with(end); });
}

int64_t NameField::number() const { return parse_integer(digits).value_or(-1); }

std::string NameField::word() const {
  const std::string text = lower_case(without_last_separators(before));
  return text.substr(text.find_last_not_of("abcdefghijklmnopqrstuvwxyz") + 1);
}

bool NameField::follows_rank_word() const {
  return word().ends_with("rank") && !lower_case(without_rank_word(before)).ends_with("lora");
}

bool NameField::follows_step_word() const {
  return is_one_of(word(), {"step", "steps", "iter", "iteration", "epoch", "ep", "v"});
}

bool NameField::follows_world_size_word() const {
  return is_one_of(word(), {"of", "w", "ws", "world", "worldsize", "ranks"}) ||
         (word() == "size" && lower_case(before).find("world") != std::string::npos);
}

std::optional<size_t> NameField::named_axis(const Mesh& mesh) const {
  if (mesh.names.size() < 2) return std::nullopt;
  const std::string_view text = without_rank_word(before);
  for (size_t i = 0; i < mesh.names.size(); ++i) {
    if (!text.ends_with(mesh.names[i])) continue;
    const std::string_view rest = text.substr(0, text.size() - mesh.names[i].size());
    if (rest.empty() || kSeparators.find(rest.back()) != std::string_view::npos) return i;
  }
  return std::nullopt;
}

NamePattern NamePattern::of(std::string_view name) {
  NamePattern pattern;
  for (size_t at = 0; at < name.size(); ++at) {
    if (!is_digit(name[at])) {
      pattern.ending += name[at];
    } else if (at > 0 && is_digit(name[at - 1])) {
      pattern.fields.back().digits += name[at];
    } else {
      pattern.fields.push_back({.before = pattern.ending, .digits = std::string(1, name[at])});
      pattern.ending.clear();
    }
  }
  return pattern;
}

std::string NamePattern::skeleton() const {
  std::string text;
  for (const NameField& field : fields) text += field.before + "#";
  return text + ending;
}

std::string NamePattern::stem() const {
  std::vector<std::string> words;
  const auto add = [&](std::string_view text) {
    text.remove_prefix(std::min(text.find_first_not_of(kSeparators), text.size()));
    if (!text.empty()) words.emplace_back(text);
  };
  std::string text;
  for (const NameField& field : fields) {
    text += field.before;
    if (field.role == NameField::Role::constant) {
      text += field.digits;
      continue;
    }
    if (field.role != NameField::Role::world_size) add(without_rank_word(text));
    text.clear();
  }
  add(text + ending.substr(0, ending.rfind('.')));
  return words.empty() ? "ranks" : join(words, "_");
}

const NameField* NamePattern::rank_field() const {
  const auto found = std::ranges::find(fields, NameField::Role::rank, &NameField::role);
  return found != fields.end() ? &*found : nullptr;
}

std::string NamePattern::spell(const Mesh& mesh, int rank) const {
  std::string name;
  for (const NameField& field : fields) {
    name += field.before;
    int64_t number = field.first + rank;
    if (field.role == NameField::Role::constant) {
      name += field.digits;
      continue;
    }
    if (field.role == NameField::Role::world_size) number = mesh.world_size();
    if (field.role == NameField::Role::coordinate) {
      const auto axis = std::ranges::find(mesh.names, field.axis);
      if (axis == mesh.names.end()) {
        throw_cannot_run("the files {} are named for the axis {}, which the new mesh lacks",
                         quote(skeleton()), quote(field.axis));
      }
      number = field.first + mesh.coordinate_of(rank)[axis - mesh.names.begin()];
    }
    const size_t width = field.digits.starts_with('0') ? field.digits.size() : 1;
    name += fmt::format("{:0{}}", number, width);
  }
  return name + ending;
}

std::vector<std::string> NamePattern::spell_all(const Mesh& mesh) const {
  std::vector<std::string> names;
  names.reserve(mesh.world_size());
  for (int rank = 0; rank < mesh.world_size(); ++rank) names.push_back(spell(mesh, rank));
  if (std::set<std::string_view>(names.begin(), names.end()).size() < names.size()) names.clear();
  return names;
}

std::optional<VerlName> parse_verl_name(const std::string& name) {
  for (const std::string_view kind : kVerlKinds) {
    const std::vector<int64_t> numbers =
        match_numbers(fmt::format("{}_world_size_#_rank_#.pt", kind), name);
    if (numbers.empty()) continue;
    const int64_t world_size = numbers[0];
    const int64_t rank = numbers[1];
    if (rank < world_size && world_size <= limits::kRanks) {
      return VerlName{kind, static_cast<int>(world_size)};
    }
  }
  return std::nullopt;
}

}  // namespace shardkit::rank_files
