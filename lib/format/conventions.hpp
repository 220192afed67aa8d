/// What training frameworks call things, whichever format they save in.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "lib/state_dict/entry.hpp"

namespace shardkit {

/// State that no resharding can fit to another job.
struct ResumeBlocker {
  bool (*matches)(const Entry& entry) = nullptr;
  Code code = Code::per_rank_state;
  std::string_view message;
};

/// The names of the files or folders that each hold a piece of one model.
struct PiecePattern {
  std::string_view glob;
  /// Its numbers are ranks, so none may be left out.
  bool counts_ranks = true;
};

/// A file that is of no use without another in the same folder.
struct Companion {
  std::string_view file;
  std::string_view needs;
};

/// The globs here match one name in a path, with `#` in the place of each number.
struct Conventions {
  /// The files in a run's folder that hold the tag of its newest step, in order of precedence.
  std::vector<std::string_view> pointer_files;
  /// A step that has such a file is loaded from its run's folder, by the run's pointer.
  std::vector<std::string_view> loaded_through_pointer;
  /// The names that the folder of the step with this tag may have.
  std::vector<std::string> (*step_folders)(const std::string& tag) = nullptr;
  /// In a name, the number after one of these counts steps.
  std::vector<std::string_view> step_words;
  /// A step may be one file of such a name, although no format claims it.
  std::vector<std::string_view> step_files;
  /// The numbers in these names count something else.
  std::vector<std::string_view> never_steps;

  std::vector<PiecePattern> pieces;
  /// Parts that hold something other than the model's weights.
  std::vector<std::string_view> training_state;
  /// Parts that are numbered because a job may save several models.
  std::vector<std::string_view> numbered_models;
  /// Files that are no part, and that show by being there that the save has finished.
  std::vector<std::string_view> last_written_files;
  /// A model's library builds the model from the first of these that lies beside the weights.
  std::vector<std::string_view> model_configs;
  /// A folder with such a file holds a model in each subfolder that has a config.
  std::vector<std::string_view> pipeline_indexes;
  /// The last number in these names is how many such files there are.
  std::vector<std::string_view> counted_files;
  std::vector<Companion> companions;
  /// Files that hold weights in a form that no format here takes by its name.
  std::vector<std::string_view> other_weights;
  /// A suffix that is added to a file's own name when it is packed, set aside or half copied.
  std::vector<std::string_view> added_suffixes;

  /// In a key or a file's name, the number after one of these is a rank.
  std::vector<std::string_view> rank_words;
  /// Other files that belong to one rank, with `#` for its number.
  std::vector<std::string_view> per_rank_files;
  std::vector<ResumeBlocker> resume_blockers;
};

}  // namespace shardkit
