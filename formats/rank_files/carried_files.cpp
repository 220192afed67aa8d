#include "formats/rank_files/carried_files.hpp"

#include <algorithm>
#include <map>

#include "formats/rank_files/names.hpp"
#include "lib/base/json.hpp"
#include "lib/base/text.hpp"
#include "lib/read/side_files.hpp"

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

void warn_of_own_state(const WriteJob& job, const FileSet& set, const Family& family) {
  const int old_ranks = set.saving_ranks;
  if (job.layout.world_size == old_ranks) return;
  const bool grows = job.layout.world_size > old_ranks;
  std::string message;
  if (family.stem == kExtraKind) {
    message = fmt::format("rank R gets the extra state of old rank R mod {}, so {}", old_ranks,
                          grows ? "random streams repeat between ranks; seed them anew"
                                : "the random streams of the other ranks end here");
  } else {
    message = fmt::format("rank R gets the file {} of old rank R mod {}, so {}",
                          quote(family.pattern.value().skeleton()), old_ranks,
                          grows ? "any random stream or data position in it repeats between ranks"
                                : "the files of the other ranks are left out");
  }
  job.warnings.add(make_finding(Code::per_rank_state, {.message = std::move(message)}));
}

}  // namespace

std::vector<std::string> names_in_new_job(const Family& family, const Mesh& mesh) {
  std::vector<std::string> names;
  if (family.pattern) names = family.pattern->spell_all(mesh);
  if (names.empty()) {
    throw_cannot_run(
        "names such as {} do not follow from their ranks, so those of a new job are unknown; "
        "rename the files to hold their ranks, or use `shardkit convert --to dcp`",
        quote(family.names[0]));
  }
  return names;
}

std::vector<DataFile> carry_files(const WriteJob& job, const FileSet& set, const Mesh& mesh) {
  std::map<std::string, DataFile> side_files;
  for (DataFile& file : list_side_files(job.state_dict())) side_files[file.name] = file;

  std::vector<DataFile> files;
  for (const Family& family : set.families) {
    if (family.content != Family::Content::own_state) continue;
    const std::vector<std::string> names = names_in_new_job(family, mesh);
    for (size_t rank = 0; rank < names.size(); ++rank) {
      const auto old = side_files.find(family.names[rank % family.names.size()]);
      if (old != side_files.end()) {
        files.push_back({.name = names[rank], .content = old->second.content});
      }
    }
    for (const std::string& name : family.names) side_files.erase(name);
    warn_of_own_state(job, set, family);
  }

  std::vector<std::string> of_one_rank;
  for (auto& [name, file] : side_files) {
    if (name == kConfigFile) file.content = config_for(file, job.layout.world_size);
    const auto counts_ranks = [](const NameField& field) {
      return field.follows_rank_word() || field.before.ends_with("rng_state_") ||
             field.before.ends_with("random_states_");
    };
    if (std::ranges::any_of(NamePattern::of(name).fields, counts_ranks)) {
      of_one_rank.push_back(name);
    }
    files.push_back(std::move(file));
  }
  if (job.layout.world_size != set.world_size()) {
    job.warnings.warn_of_keys(Code::per_rank_state,
                              "files that belong to one rank are kept as they are, and a job with "
                              "other ranks cannot use them",
                              of_one_rank);
  }
  job.warnings.warn_of_keys(Code::dropped, "files of ranks that the job did not have are left out",
                            set.strays);
  return files;
}

}  // namespace shardkit::rank_files
