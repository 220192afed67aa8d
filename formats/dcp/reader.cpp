#include "formats/dcp/reader.hpp"

#include <algorithm>
#include <set>

#include "formats/common/index_file.hpp"
#include "formats/dcp/frameworks.hpp"
#include "formats/dcp/index.hpp"
#include "formats/dcp/safetensors_images.hpp"
#include "lib/model/assembler.hpp"
#include "lib/model/findings.hpp"
#include "lib/support/bytes.hpp"
#include "lib/support/huge_pages.hpp"
#include "lib/support/limits.hpp"
#include "lib/text/keys.hpp"

namespace shardkit::dcp {
namespace {

std::optional<int> rank_of_index(std::string_view name) {
  const std::vector<int64_t> numbers = match_numbers("__#.metadata", name);
  if (numbers.empty() || numbers[0] >= limits::kRanks) return std::nullopt;
  return static_cast<int>(numbers[0]);
}

std::optional<Index> read_index(Checkpoint& checkpoint, FileTable& files, const std::string& name) {
  std::optional<Index> index;
  const bool found =
      read_index_file(checkpoint, name, Code::missing_metadata, [&](const auto& content) {
        require_size_within(*content, limits::kIndexBytes);
        Buffer buffer;
        const std::span<char> bytes = buffer.get(content->size());
        prefer_huge_pages(bytes.data(), bytes.size());
        constexpr int64_t kPartBytes = 16 * kMiB;
        parallel_for(ceil_div(content->size(), kPartBytes), checkpoint.index_threads,
                     [&](int, size_t part) {
                       const std::span<char> rest = bytes.subspan(part * kPartBytes);
                       content->read(static_cast<int64_t>(part) * kPartBytes,
                                     rest.first(std::min(kPartBytes, std::ssize(rest))));
                     });
        index = parse_index(view_of(bytes), name, checkpoint, files);
      });
  if (!found && !checkpoint.folder.has_file(name) && checkpoint.folder.has_file(name + ".tmp")) {
    checkpoint.findings.back().finding.message = fmt::format(
        "there is only {}.tmp: the save is still running, or died before its last step", name);
  }
  return index;
}

/// With use_collectives=False each rank describes its own chunks, copies of shared items included.
IndexExtras read_rank_indexes(Checkpoint& checkpoint, FileTable& files,
                              const std::set<int>& ranks) {
  EntryAssembler entries(checkpoint);
  std::optional<IndexExtras> extras;
  for (int rank = 0, missing = 0; rank <= *ranks.rbegin() && missing < kListedPerCode; ++rank) {
    const std::string name = fmt::format("__{}.metadata", rank);
    std::optional<Index> index = read_index(checkpoint, files, name);
    missing += index ? 0 : 1;
    if (!index) continue;
    for (const Entry& entry : index->entries) {
      const size_t merged = entries.declare(entry, name);
      for (size_t i = 0; i < entry.chunks.size(); ++i) {
        entries.add_chunk(merged, entry.boxes[i], entry.chunks[i]);
      }
    }
    if (!extras) extras = std::move(index->extras);
  }
  return extras.value_or(IndexExtras());
}

}  // namespace

bool is_own_file(const std::string& name) {
  const std::string_view stem =
      std::string_view(name).substr(0, name.size() - (name.ends_with(".tmp") ? 4 : 0));
  return stem == ".metadata" || rank_of_index(stem) || rank_of_data_file(name);
}

void read(Checkpoint& checkpoint) {
  checkpoint.format = "dcp";
  std::set<int> ranks;
  bool has_rank_indexes = false;
  for (const FileInfo& file : checkpoint.folder.listing()) {
    has_rank_indexes = has_rank_indexes || rank_of_index(file.name);
    for (const std::optional<int> rank : {rank_of_index(file.name), rank_of_data_file(file.name)}) {
      if (rank) ranks.insert(*rank);
    }
  }

  FileTable files(checkpoint);
  auto extras = std::make_shared<IndexExtras>();
  const bool per_rank = has_rank_indexes && !checkpoint.folder.has_file(".metadata");
  if (per_rank) {
    *extras = read_rank_indexes(checkpoint, files, ranks);
  } else if (std::optional<Index> index = read_index(checkpoint, files, ".metadata")) {
    checkpoint.entries.reserve(index->entries.size());
    for (Entry& entry : index->entries) checkpoint.add_entry(std::move(entry));
    *extras = std::move(index->extras);
  }
  if (holds_safetensors_images(checkpoint)) locate_in_safetensors_images(checkpoint);

  std::set<std::string> data_files;
  for (const DataFile& file : checkpoint.files) {
    data_files.insert(file.name);
    if (const std::optional<int> rank = rank_of_data_file(name_of(file.name))) ranks.insert(*rank);
  }
  if (!ranks.empty()) checkpoint.world_size = *ranks.rbegin() + 1;
  checkpoint.is_side_file = [data_files = std::move(data_files)](const std::string& name) {
    return !is_own_file(name) && !data_files.contains(name) && name != kChecksumManifest;
  };
  checkpoint.likely_writer =
      guess_writer(checkpoint, *extras) + (per_rank ? ", an index for each rank" : "");
  report_compatibility(checkpoint, *extras);
  checkpoint.carried = std::move(extras);
}

}  // namespace shardkit::dcp
