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

void warn_of_per_rank_state(const WriteJob& job, const FileSet& set, const FileSeries& series) {
  const int old_ranks = set.saving_ranks;
  if (job.layout.world_size == old_ranks) return;
  const bool grows = job.layout.world_size > old_ranks;
  std::string message;
  if (series.stem == kVerlExtraState) {
    message = fmt::format("rank R gets the extra state of old rank R mod {}, so {}", old_ranks,
                          grows ? "random streams repeat between ranks; seed them anew"
                                : "the random streams of the other ranks end here");
  } else {
    message = fmt::format("rank R gets the file {} of old rank R mod {}, so {}",
                          quote(series.pattern.value().skeleton()), old_ranks,
                          grows ? "any random stream or data position in it repeats between ranks"
                                : "the files of the other ranks are left out");
  }
  job.warnings.add(make_finding(Code::per_rank_state, {.message = std::move(message)}));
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
    warn_of_per_rank_state(job, set, series);
  }
  if (folder.has_file(kVerlConfigFile)) {
    const DataFile config{kVerlConfigFile, folder.open_existing(kVerlConfigFile)};
    files.push_back({config.name, config_for(config, job.layout.world_size)});
  }
  job.warnings.warn_of_keys(Code::dropped, "files of ranks that the job did not have are left out",
                            set.strays);
  return files;
}

}  // namespace shardkit::rank_files
