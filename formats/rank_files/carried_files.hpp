#pragma once

#include "formats/rank_files/file_set.hpp"
#include "lib/format/write_job.hpp"

namespace shardkit::rank_files {

/// What the family's files are called in a job with that mesh, by rank. Throws Error if the old
/// names do not tell.
[[nodiscard]] std::vector<std::string> names_in_new_job(const Family& family, const Mesh& mesh);

/// The files that hold no entries: each rank's own state for every new rank, and the side files.
/// Warns of those that will not fit the new job.
[[nodiscard]] std::vector<DataFile> carry_files(const WriteJob& job, const FileSet& set,
                                                const Mesh& mesh);

}  // namespace shardkit::rank_files
