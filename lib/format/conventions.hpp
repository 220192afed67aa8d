/// What training frameworks call things, whichever format they save in.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "lib/model/entry.hpp"

namespace shardkit {

/// State that no resharding can fit to another job.
struct ResumeBlocker {
  bool (*matches)(const Entry& entry) = nullptr;
  Code code = Code::per_rank_state;
  std::string_view message;
};

struct Conventions {
  /// The files in a run's folder that hold the tag of its newest step, in order of precedence.
  std::vector<std::string_view> pointer_files;
  /// The names that the folder of the step with this tag may have.
  std::vector<std::string> (*step_folders)(const std::string& tag) = nullptr;

  /// In a key or a file's name, the number after one of these is a rank.
  std::vector<std::string_view> rank_words;
  /// Other files that belong to one rank, with `#` for its number.
  std::vector<std::string_view> per_rank_files;
  std::vector<ResumeBlocker> resume_blockers;
};

}  // namespace shardkit
