#include "lib/format/frameworks.hpp"

#include <algorithm>
#include <cstdlib>

#include "lib/base/json.hpp"
#include "lib/base/keys.hpp"
#include "lib/base/limits.hpp"
#include "lib/base/text.hpp"
#include "lib/io/file.hpp"
#include "lib/io/store.hpp"

namespace shardkit {
namespace {

// These two spell the values of Named and of WordList, in their order.
constexpr auto kNameLists = std::to_array<std::string_view>({"step",
                                                             "step_file",
                                                             "never_step",
                                                             "unfinished",
                                                             "optimizer",
                                                             "whole_state",
                                                             "training_state",
                                                             "state_file",
                                                             "model_file",
                                                             "numbered_model",
                                                             "piece",
                                                             "sparse_piece",
                                                             "per_rank",
                                                             "not_per_rank",
                                                             "counted",
                                                             "marker",
                                                             "unfinished_mark",
                                                             "by_product",
                                                             "config",
                                                             "pipeline_index",
                                                             "torch_save",
                                                             "other_weights",
                                                             "added_suffix",
                                                             "model_folder",
                                                             "inner_part",
                                                             "shows_training",
                                                             "rest_of_state_dict",
                                                             "needed_by_shards",
                                                             "exported",
                                                             "exported_folder",
                                                             "log",
                                                             "data_set",
                                                             "content_store",
                                                             "job_settings"});
constexpr auto kWordLists =
    std::to_array<std::string_view>({"step",          "rank",           "sure_rank",
                                     "not_rank",      "counted_rank",   "sparse_rank",
                                     "piece_rank",    "step_key",       "unfinished",
                                     "kept_copy",     "weights",        "optimizer",
                                     "adapter",       "starts_at_zero", "vocabulary",
                                     "plain_wrapper", "number_counter", "module_wrapper",
                                     "weight_copy",   "step_suffix",    "unfinished_marker",
                                     "counter",       "own_counters",   "progress",
                                     "codes",         "scale",          "own_run",
                                     "rank_count",    "rank_note",      "rank_local",
                                     "secret",        "holds_words",    "state_key",
                                     "random",        "data_position",  "parameter",
                                     "nonzero_state"});
constexpr auto kKeyLists = std::to_array<std::string_view>(
    {"optimizer_state", "buffer", "scale", "training_state", "weight"});
constexpr std::array kKeyRoles = {EntryRole::optimizer_state, EntryRole::buffer, EntryRole::scale,
                                  EntryRole::training_state, EntryRole::weight};

const Json::array_t& list_in(const Json& object, const std::string& field) {
  static const Json::array_t none;
  return object.contains(field) ? json_array(object[field], quote(field)) : none;
}

std::vector<std::string> texts_in(const Json& object, const std::string& field) {
  std::vector<std::string> texts;
  for (const Json& item : list_in(object, field)) {
    texts.push_back(json_string(item, "each item of " + quote(field)));
    if (texts.back().empty()) throw_invalid("an item of {} is empty", quote(field));
  }
  return texts;
}

std::string text_in(const Json& object, const char* field) {
  return json_string(json_member(object, field), quote(field));
}

std::string optional_text_in(const Json& object, const char* field) {
  return object.contains(field) ? text_in(object, field) : "";
}

/// A name that will be joined to a folder's path, in the source or in an output.
std::string file_name_in(const Json& object, const char* field) {
  std::string name = text_in(object, field);
  if (!is_safe_path(name) || name != name_of(name) || name == ".") {
    throw_invalid("{} must be one name, not {}", quote(field), quote(name));
  }
  return name;
}

/// Gives `take` each item of each list in a table, with the position of the list among `lists`.
void for_each_listed(const Json& profile, const char* table,
                     std::span<const std::string_view> lists,
                     const std::function<void(size_t, std::string)>& take) {
  if (!profile.contains(table)) return;
  for (const auto& [field, value] : json_object(profile[table], quote(table))) {
    const auto list = std::ranges::find(lists, field);
    if (list == lists.end()) {
      throw_invalid("{} has no list {}{}", quote(table), quote(field), did_you_mean(field, lists));
    }
    for (std::string& text : texts_in(profile[table], field)) {
      take(list - lists.begin(), std::move(text));
    }
  }
}

ResumeBlocker parse_resume_blocker(const Json& rule) {
  require_known_members(rule, {"keys", "code", "message"});
  const std::string code = text_in(rule, "code");
  if (find_finding_code(code) == nullptr) throw_invalid("{} is no finding code", quote(code));
  return {text_in(rule, "keys"),
          {.severity = Severity::warning, .code = code, .message = text_in(rule, "message")}};
}

Requirement parse_requirement(const Json& rule, const Profile& profile) {
  require_known_members(rule, {"any_of", "beside"});
  Requirement requirement{texts_in(rule, "any_of"), texts_in(rule, "beside"), &profile};
  if (requirement.any_of.empty() || requirement.beside.empty()) {
    throw_invalid("each item of 'requires' needs patterns in 'any_of' and in 'beside'");
  }
  return requirement;
}

std::optional<RankInName> rank_at(const std::string& text, const Name::Number& number,
                                  size_t offset) {
  if (number.value >= limits::kRanks) return std::nullopt;
  return RankInName{
      std::string(text).replace(offset + number.begin, number.end - number.begin, "*"),
      number.value};
}

Frameworks load_frameworks() {
  Frameworks all;
  for (const BuiltInFile& file : built_in_profiles()) {
    all.add_profile(std::string(file.name), file.text);
  }
  if (const char* paths = std::getenv("SHARDKIT_FRAMEWORKS")) {
    for (const std::string& path : split(paths, ':')) {
      if (!path.empty()) all.add_profile(path, read_text_file(path));
    }
  }
  return all;
}

}  // namespace

void Frameworks::add_profile(const std::string& source, std::string_view text) try {
  static_assert(kNameLists.size() == std::tuple_size_v<decltype(names_)>);
  static_assert(kWordLists.size() == std::tuple_size_v<decltype(words_)>);
  const Json root = parse_json(text);
  require_known_members(root, {"version", "name", "checked_against", "recognized_by", "pointers",
                               "run_files", "needs", "requires", "companions", "manifests", "names",
                               "words", "keys", "resume_blockers", "one_file"});
  if (const int64_t version = json_count(json_member(root, "version"), "'version'"); version != 1) {
    throw_invalid("it has version {}, and this shardkit reads version 1", version);
  }
  profiles.push_back(
      {text_in(root, "name"), texts_in(root, "recognized_by"), texts_in(root, "needs")});
  for (const Json& rule : list_in(root, "pointers")) {
    require_known_members(rule, {"file", "step", "key", "flag"});
    const std::string step = rule.contains("step") ? file_name_in(rule, "step") : "";
    const auto digits = static_cast<size_t>(std::ranges::count(step, '#'));
    if (!step.empty() && (digits == 0 || step.rfind('#') - step.find('#') + 1 != digits)) {
      throw_invalid("'step' must have one run of '#', unlike {}", quote(step));
    }
    pointers.push_back({file_name_in(rule, "file"), step, &profiles.back(),
                        optional_text_in(rule, "key"), optional_text_in(rule, "flag")});
  }
  for (const Json& rule : list_in(root, "run_files")) {
    require_known_members(rule, {"file", "copy_of"});
    if (is_run_file(file_name_in(rule, "file"))) continue;
    run_files.push_back({file_name_in(rule, "file"), optional_text_in(rule, "copy_of")});
  }
  for (const Json& rule : list_in(root, "companions")) {
    require_known_members(rule, {"file", "needs"});
    companions.push_back({file_name_in(rule, "file"), file_name_in(rule, "needs")});
  }
  for (const Json& rule : list_in(root, "requires")) {
    requirements.push_back(parse_requirement(rule, profiles.back()));
  }
  for (const Json& rule : list_in(root, "one_file")) {
    require_known_members(rule, {"beside", "from", "to", "without"});
    one_file_rules.push_back({text_in(rule, "beside"), text_in(rule, "from"), text_in(rule, "to"),
                              optional_text_in(rule, "without")});
  }
  for (const Json& rule : list_in(root, "manifests")) {
    require_known_members(rule, {"file", "sha256", "paths"});
    const bool has_digests = rule.contains("sha256");
    manifests.push_back(
        {file_name_in(rule, "file"), text_in(rule, has_digests ? "sha256" : "paths"), has_digests});
  }
  for (const Json& rule : list_in(root, "resume_blockers")) {
    resume_blockers.push_back(parse_resume_blocker(rule));
  }
  for_each_listed(root, "names", kNameLists, [&](size_t list, std::string pattern) {
    names_[list].push_back({std::move(pattern), &profiles.back()});
  });
  for_each_listed(root, "words", kWordLists,
                  [&](size_t list, std::string word) { words_[list].push_back(std::move(word)); });
  for_each_listed(root, "keys", kKeyLists, [&](size_t list, std::string pattern) {
    key_rules.push_back({std::move(pattern), kKeyRoles[list]});
  });
} catch (const Fault& fault) {
  throw_cannot_run("the framework profile {}: {}", printable(source), fault.what());
}

const Profile* Frameworks::says(Named kind, const Name& name) const {
  for (const Rule& rule : names_[static_cast<size_t>(kind)]) {
    if (name.matches(rule.pattern)) return rule.profile;
  }
  return nullptr;
}

const Profile* Frameworks::says(Named kind, std::string_view path) const {
  return says(kind, Name(name_of(path)));
}

const Profile* Frameworks::says_of_any(Named kind, std::string_view path) const {
  for (const std::string& name : split(path, '/')) {
    if (const Profile* profile = says(kind, Name(name))) return profile;
  }
  return nullptr;
}

std::vector<std::string> Frameworks::patterns(Named kind) const {
  std::vector<std::string> all;
  for (const Rule& rule : names_[static_cast<size_t>(kind)]) all.push_back(rule.pattern);
  return all;
}

bool Frameworks::has_word(WordList kind, const Name& name) const {
  return std::ranges::any_of(words(kind), [&](const auto& word) { return name.has_word(word); });
}

bool Frameworks::matches_word(WordList kind, const Name& name) const {
  return std::ranges::any_of(words(kind), [&](const auto& word) { return name.matches(word); });
}

const Name::Number* Frameworks::number_after(WordList kind, const Name& name) const {
  for (const Name::Number& number : name.numbers()) {
    for (const std::string& word : words(kind)) {
      if (name.precedes(word, number)) return &number;
    }
  }
  return nullptr;
}

bool Frameworks::counts_steps(const Name& name) const {
  return std::ranges::none_of(name.text(), is_letter) ||
         number_after(WordList::step, name) != nullptr;
}

bool Frameworks::is_piece(const Name& name) const {
  return says(Named::piece, name) != nullptr || says(Named::sparse_piece, name) != nullptr;
}

bool Frameworks::is_pointer(std::string_view name) const {
  return std::ranges::count(pointers, name, &PointerRule::file) > 0;
}

bool Frameworks::are_of_one_framework(std::string_view pointer, std::string_view other) const {
  return std::ranges::any_of(pointers, [&](const PointerRule& a) {
    return std::ranges::any_of(pointers, [&](const PointerRule& b) {
      return a.file == pointer && b.file == other && a.profile == b.profile;
    });
  });
}

bool Frameworks::is_run_file(std::string_view name) const {
  return std::ranges::count(run_files, name, &RunFile::file) > 0;
}

bool Frameworks::is_manifest(std::string_view name) const {
  return std::ranges::count(manifests, name, &ManifestRule::file) > 0;
}

const Profile* Frameworks::says_training_state(std::string_view path) const {
  const Profile* optimizer = says_of_any(Named::optimizer, path);
  return optimizer != nullptr ? optimizer : says_of_any(Named::training_state, path);
}

std::optional<RankInName> Frameworks::rank_in_key(std::string_view key) const {
  // Few keys have such a word, and a search is far quicker than taking each key apart.
  const auto is_in_key = [&](const std::string& word) { return key.find(word) != key.npos; };
  if (std::ranges::none_of(words(WordList::rank), is_in_key)) return std::nullopt;
  const Name name(key);
  const Name::Number* number = number_after(WordList::rank, name);
  if (number == nullptr || number == number_after(WordList::not_rank, name)) return std::nullopt;
  return rank_at(name.text(), *number, /*offset=*/0);
}

std::optional<RankInName> Frameworks::rank_of_file(std::string_view path) const {
  const Name name(name_of(path));
  if (name.numbers().empty() || says(Named::per_rank, name) == nullptr) return rank_in_key(path);
  return rank_at(std::string(path), name.numbers()[0], path.size() - name.text().size());
}

const Frameworks& frameworks() {
  static const Frameworks all = load_frameworks();
  return all;
}

}  // namespace shardkit
