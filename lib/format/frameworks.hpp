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
  step,            ///< A step's folder.
  step_file,       ///< A file that can be a step, though no format knows its suffix.
  never_step,      ///< A name whose number counts something other than steps.
  unfinished,      ///< A step that gets another name once its save has ended.
  optimizer,       ///< An optimizer's state.
  whole_state,     ///< Weights together with training state.
  training_state,  ///< A scheduler, random states, a data loader or the like.
  state_file,      ///< A file in no checkpoint's format that can hold training state, unlike a log.
  model_file,      ///< A file beside its config that a model needs, such as its tokenizer.
  numbered_model,  ///< One of several models in a step, numbered from 0.
  piece,           ///< A model-parallel piece, numbered from 0 without gaps.
  sparse_piece,    ///< A model-parallel piece whose numbers may have gaps.
  per_rank,        ///< One rank's file. The first number in its name is the rank.
  not_per_rank,    ///< A numbered file whose number is no rank, even if each rank has one.
  counted,         ///< A file whose last number says how many such files there are.
  marker,          ///< A file that is written last, and so shows that the save ended.
  unfinished_mark,     ///< A file that lies in a step until its save has ended.
  by_product,          ///< What another job makes of a step, such as an export or test results.
  config,              ///< The config that a model needs in order to load.
  pipeline_index,      ///< The list of the models in a pipeline's subfolders.
  torch_save,          ///< An archive of PyTorch's, under a suffix that does not say so.
  other_weights,       ///< A file that may hold weights in a format that is not read.
  added_suffix,        ///< A name with a second suffix, such as that of a compressor.
  model_folder,        ///< A subfolder that holds a model's config and tokenizer.
  inner_part,          ///< A part that a framework saves inside a step, below the model's config.
  shows_training,      ///< A file that shows its folder to be training state.
  rest_of_state_dict,  ///< A file whose keys a job merges with those of the shards beside it.
  needed_by_shards,    ///< A file without which a job does not load the shards beside it.
  exported,            ///< One of the files that a model is made of, which an export brings.
  exported_folder,     ///< A subfolder of a model, even if it has no config.
  log,                 ///< A log, or a folder of them.
  data_set,            ///< A folder of training data.
  content_store,       ///< A folder in which a cache keeps files under their digests.
  job_settings,        ///< A file that only serves to resume, and that no export brings.
};

/// The lists under a profile's "words".
enum class WordList : std::uint8_t {
  step,            ///< A word that the number of a step follows.
  rank,            ///< A word that the number of a rank follows.
  sure_rank,       ///< A word that shows a rank even if no other rank has such a key.
  not_rank,        ///< A word that ends like a rank's, but means something else.
  counted_rank,    ///< A word that a rank follows, and then "of" and the number of ranks.
  sparse_rank,     ///< A word that ends like those, though not every rank has such a file.
  piece_rank,      ///< A word that the rank of a piece follows, in each kind of file that it saves.
  step_key,        ///< The key under which a job saves the number of its step.
  unfinished,      ///< A word that may mark the temporary name of a step.
  kept_copy,       ///< A word that marks a copy beside the steps, such as the best.
  weights,         ///< A word that suggests that a file holds the weights.
  optimizer,       ///< A word that suggests that a file holds an optimizer's state.
  adapter,         ///< A name in a key that shows an adapter, beside which the rest is frozen.
  starts_at_zero,  ///< A name in the key of a matrix that training may start at zero.
  vocabulary,      ///< A name in the key of a matrix whose last rows may be padding.
  plain_wrapper,   ///< A glob of the wrapper subclasses whose value is just the tensor in them.
  number_counter,  ///< The name of a Counter whose keys are numbers.
  module_wrapper,  ///< A name that a wrapper, such as DDP, puts before those of its parameters.
  weight_copy,     ///< A pattern of a name in the key of an optimizer's own copy of a weight.
  step_suffix,     ///< A suffix after a step's number that leaves it in its series.
  unfinished_marker,  ///< The suffix of a file that marks the step beside it unfinished.
  counter,            ///< The whole last name of a key that counts the job's steps.
  own_counters,       ///< A word earlier in a key, under which each rank may count for itself.
  progress,           ///< A pattern of the last name of a number that a job keeps, such as a loss.
  codes,              ///< A pattern of the last name of a weight that may be packed into integers.
  scale,              ///< A word in the name of a scale that lies beside quantized codes.
  own_run,            ///< A word whose number tells runs apart, and not steps.
  rank_count,         ///< A word in a file's name that the number of ranks follows.
  rank_note,          ///< A word in the name of what a rank only notes down, such as its loss.
  rank_local,         ///< A word in the key of a parameter of which each rank may have its own.
  secret,             ///< A pattern of the name of a token, a password or the like.
  holds_words,        ///< A pattern of a name beneath which the names are a vocabulary's words.
  state_key,          ///< A pattern of a name in the key of training state.
  random,             ///< A word in the name of a random stream.
  data_position,      ///< A word in the name of a rank's place in its data.
  parameter,          ///< The whole last name of a key that is a parameter's.
  nonzero_state,      ///< The whole last name of an optimizer's state that does not start at zero.
};

/// The rules of a profile that apply only to the steps of its own framework.
struct Profile {
  std::string name;
  std::vector<std::string> recognized_by;  ///< Patterns of the files that show the framework.
  std::vector<std::string> needs;  ///< Patterns of the files that it needs in order to resume.
};

/// A file or link in a run that names the newest step.
struct PointerRule {
  std::string file;
  /// If the file holds only a number: the name of the step, with a `#` for each digit.
  std::string step;
  const Profile* profile = nullptr;
  /// If the file is a checkpoint and no text: the key of that number, and that of a flag which, if
  /// it is true, is the step's name.
  std::string key = {};
  std::string flag = {};
};

/// A file beside a run's steps that a resharded run needs too.
struct RunFile {
  std::string file;
  std::string copy_of;  ///< The file of the newest step that it is a copy of, if there is one.
};

/// A file that is of no use without another in the same folder.
struct Companion {
  std::string file;
  std::string needs;
};

/// A file that a framework always saves along with some others, and needs in order to resume.
struct Requirement {
  std::vector<std::string> any_of;  ///< Patterns of the file or folder; the first is for messages.
  std::vector<std::string> beside;  ///< Patterns of what lies in the same folder, all of it.
  const Profile* profile = nullptr;
};

/// A JSON file in which a framework lists what it saved in the file's folder.
struct ManifestRule {
  std::string file;
  std::string member;  ///< The name of the object that is the list.
  /// The object gives each file's SHA-256 under its name. Otherwise each of its values has a
  /// "path".
  bool has_digests = false;
};

/// State that no resharding can fit to another job.
struct ResumeBlocker {
  std::string glob;
  Finding warning;
};

/// A pattern of the names between a key's dots, and the role that such a key has.
struct KeyRule {
  std::string pattern;
  EntryRole role = EntryRole::unknown;
};

/// Where a framework's one-file checkpoint has the weights that its sharded one has elsewhere.
struct OneFileRule {
  std::string beside;   ///< A top-level key that shows the framework.
  std::string from;     ///< The top-level dict in which the sharded checkpoint shows the weights.
  std::string to;       ///< The top-level dict in which the one file has them.
  std::string without;  ///< A prefix of their names that the one file does not have.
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

  /// The first profile whose list `kind` matches the name; null if none does.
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
  /// For a list of patterns: whether one of them matches the whole name.
  [[nodiscard]] bool matches_word(WordList kind, const Name& name) const;
  /// The first number in the name that follows a word of the list `kind`; null if none does.
  [[nodiscard]] const Name::Number* number_after(WordList kind, const Name& name) const;

  /// Whether a number in the name follows a word such as "step", or the name has no words.
  [[nodiscard]] bool counts_steps(const Name& name) const;
  [[nodiscard]] bool is_piece(const Name& name) const;
  [[nodiscard]] bool is_pointer(std::string_view name) const;
  /// Whether one framework writes both pointers, and so knows which of them counts.
  [[nodiscard]] bool are_of_one_framework(std::string_view pointer, std::string_view other) const;
  [[nodiscard]] bool is_run_file(std::string_view name) const;
  [[nodiscard]] bool is_manifest(std::string_view name) const;
  /// The first profile by which a name in the path is an optimizer, a scheduler or the like.
  [[nodiscard]] const Profile* says_training_state(std::string_view path) const;
  [[nodiscard]] std::optional<RankInName> rank_in_key(std::string_view key) const;
  [[nodiscard]] std::optional<RankInName> rank_of_file(std::string_view path) const;

  std::deque<Profile> profiles;
  std::vector<PointerRule> pointers;  ///< In order of precedence.
  std::vector<RunFile> run_files;
  std::vector<Companion> companions;
  std::vector<Requirement> requirements;
  std::vector<ManifestRule> manifests;
  std::vector<OneFileRule> one_file_rules;
  std::vector<ResumeBlocker> resume_blockers;
  std::vector<KeyRule> key_rules;

 private:
  struct Rule {
    std::string pattern;
    const Profile* profile = nullptr;
  };
  std::array<std::vector<Rule>, static_cast<size_t>(Named::job_settings) + 1> names_;
  std::array<std::vector<std::string>, static_cast<size_t>(WordList::nonzero_state) + 1> words_;
};

/// The built-in profiles, and those that SHARDKIT_FRAMEWORKS names.
[[nodiscard]] const Frameworks& frameworks();

/// A data file that the build has compiled into the program.
struct BuiltInFile {
  std::string_view name;  ///< Without its extension.
  std::string_view text;
};

/// The files of formats/frameworks, those of formats/mappings, and those of formats/transformers.
[[nodiscard]] std::span<const BuiltInFile> built_in_profiles();
[[nodiscard]] std::span<const BuiltInFile> built_in_mappings();
[[nodiscard]] std::span<const BuiltInFile> built_in_transformers_data();

}  // namespace shardkit
