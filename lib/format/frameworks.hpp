/// What training frameworks call things, whichever format they save in. It all comes from their
/// profiles, which docs/frameworks.md describes.
#pragma once

#include <array>
#include <deque>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "lib/base/codes.hpp"
#include "lib/base/name.hpp"

namespace shardkit {

/// The lists under a profile's "names": what a file or folder of some name is.
enum class Named : std::uint8_t {
  step,
  step_file,
  never_step,
  unfinished,
  optimizer,
  whole_state,
  training_state,
  numbered_model,
  piece,
  sparse_piece,
  per_rank,
  counted,
  marker,
  config,
  pipeline_index,
  torch_save,
  other_weights,
  added_suffix,
  model_folder,
  shows_training,
  job_settings,
};

/// The lists under a profile's "words".
enum class WordList : std::uint8_t {
  step,
  rank,
  sure_rank,
  not_rank,
  unfinished,
  kept_copy,
  weights,
  optimizer,
  step_suffix,
  unfinished_marker,
};

struct Profile {
  std::string name;
  std::vector<std::string> recognized_by;
  std::vector<std::string> needs;
};

struct PointerRule {
  std::string file;
  /// The name of a step that the file gives only the number of, with a `#` for each digit.
  std::string step;
  const Profile* profile = nullptr;
};

struct RunFile {
  std::string file;
  std::string copy_of;  ///< The file of the newest step that it is a copy of, if there is one.
};

/// A file that is of no use without another in the same folder.
struct Companion {
  std::string file;
  std::string needs;
};

/// State that no resharding can fit to another job.
struct ResumeBlocker {
  std::string glob;
  bool is_only_tensors = false;
  Finding warning;
};

/// A pattern of the names between a key's dots, and the role that such a key has.
struct KeyRule {
  std::string pattern;
  EntryRole role = EntryRole::unknown;
};

/// A key, or the name of a file, that belongs to one rank.
struct RankInName {
  std::string series;  ///< The name with `*` for the rank.
  int64_t rank = 0;
};

/// The rules of all profiles together.
class Frameworks {
 public:
  /// Throws an Error that names `source` if the text is no profile.
  void add_profile(const std::string& source, std::string_view text);

  /// The first profile that says so of the name; null if none does.
  [[nodiscard]] const Profile* says(Named kind, const Name& name) const;
  /// The same for the last name in a path.
  [[nodiscard]] const Profile* says(Named kind, std::string_view path) const;
  /// The same for any name in a path.
  [[nodiscard]] const Profile* says_of_any(Named kind, std::string_view path) const;
  [[nodiscard]] std::vector<std::string> patterns(Named kind) const;

  [[nodiscard]] std::span<const std::string> words(WordList kind) const {
    return words_[static_cast<size_t>(kind)];
  }
  [[nodiscard]] bool has_word(WordList kind, const Name& name) const;
  /// The first number that follows such a word; null if none does.
  [[nodiscard]] const Name::Number* number_after(WordList kind, const Name& name) const;

  /// Whether a number in the name follows a word such as "step", or the name has no words.
  [[nodiscard]] bool counts_steps(const Name& name) const;
  [[nodiscard]] bool is_piece(const Name& name) const;
  [[nodiscard]] bool is_pointer(std::string_view name) const;
  /// Whether one framework writes both pointers, and so knows which of them counts.
  [[nodiscard]] bool are_of_one_framework(std::string_view pointer, std::string_view other) const;
  [[nodiscard]] bool is_run_file(std::string_view name) const;
  /// The first profile by which a name in the path is an optimizer, a scheduler or the like.
  [[nodiscard]] const Profile* says_training_state(std::string_view path) const;
  [[nodiscard]] std::optional<RankInName> rank_in_key(std::string_view key) const;
  [[nodiscard]] std::optional<RankInName> rank_of_file(std::string_view path) const;

  std::deque<Profile> profiles;
  std::vector<PointerRule> pointers;  ///< In order of precedence.
  std::vector<RunFile> run_files;
  std::vector<Companion> companions;
  std::vector<ResumeBlocker> resume_blockers;
  std::vector<KeyRule> key_rules;

 private:
  struct Rule {
    std::string pattern;
    const Profile* profile = nullptr;
  };
  std::array<std::vector<Rule>, static_cast<size_t>(Named::job_settings) + 1> names_;
  std::array<std::vector<std::string>, static_cast<size_t>(WordList::unfinished_marker) + 1> words_;
};

/// The built-in profiles, and those that SHARDKIT_FRAMEWORKS names.
[[nodiscard]] const Frameworks& frameworks();

/// A data file that the build has made a part of the program.
struct BuiltInFile {
  std::string_view name;  ///< Without its extension.
  std::string_view text;
};

/// The files of formats/frameworks, and those of formats/mappings.
[[nodiscard]] std::span<const BuiltInFile> built_in_profiles();
[[nodiscard]] std::span<const BuiltInFile> built_in_mappings();

}  // namespace shardkit
