#include "formats/rank_files/rewriter.hpp"

#include "lib/base/json.hpp"
#include "lib/base/text.hpp"

namespace shardkit::rank_files {
namespace {

std::shared_ptr<const Readable> config_for(const DataFile& file, int world_size) {
  try {
    Json config = parse_json(read_all(*file.content, kMiB));
    static_cast<void>(json_object(config, "it"));  // Throws unless it is an object.
    config["world_size"] = world_size;
    return std::make_shared<MemoryBytes>(dump_json(config, /*indent=*/4));
  } catch (const Fault& fault) {
    throw DamagedError(
        {make_finding(Code::bad_metadata, {.file = file.name, .message = fault.what()})});
  }
}

void report_repeated_files(const WriteJob& job, const FileSet& set, const FileSeries& series) {
  if (job.layout.world_size == set.saving_ranks) return;
  const Folder& folder = job.state_dict().origin().folder;
  const std::string skeleton = series.pattern.value().skeleton();
  const RankDifferences differences = compare_ranks(set.saving_ranks, skeleton, [&](int rank) {
    job.source.runtime().check_cancelled();
    const std::string& name = series.names.at(rank);
    return name.empty() ? OwnValues() : read_own_values(folder.open_existing(name));
  });
  report_rank_differences(differences,
                          fmt::format("rank R gets the file {} of old rank R mod {}",
                                      quote(skeleton), set.saving_ranks),
                          job.warnings);
}

}  // namespace

std::vector<std::string> names_in_new_job(const FileSeries& series, const Mesh& mesh) {
  std::vector<std::string> names;
  if (series.pattern) names = series.pattern->spell_all(mesh);
  if (names.empty()) {
    throw_cannot_run(
        "names such as {} do not follow from their ranks, so those of a new job are unknown; "
        "rename the files to hold their ranks, or use `shardkit convert --to dcp`",
        quote(series.names[0]));
  }
  return names;
}

std::vector<DataFile> carry_files(const WriteJob& job, const FileSet& set, const Mesh& mesh) {
  const Folder& folder = job.state_dict().origin().folder;
  std::vector<DataFile> files;
  for (const FileSeries& series : set.series) {
    if (series.content != FileSeries::Content::per_rank_state) continue;
    const std::vector<std::string> names = names_in_new_job(series, mesh);
    for (size_t rank = 0; rank < names.size(); ++rank) {
      const std::string& old = series.names[rank % series.names.size()];
      if (!old.empty()) files.push_back({names[rank], folder.open_existing(old)});
    }
    report_repeated_files(job, set, series);
  }
  if (folder.has_file(kVerlConfigFile)) {
    const DataFile config{kVerlConfigFile, folder.open_existing(kVerlConfigFile)};
    files.push_back({config.name, config_for(config, job.layout.world_size)});
  }
  return files;
}

}  // namespace shardkit::rank_files
