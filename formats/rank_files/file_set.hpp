/// The files that the ranks of one job saved: what the reader learns of them for the writer.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "formats/rank_files/devices.hpp"
#include "formats/rank_files/name_pattern.hpp"
#include "formats/torch_save/nesting.hpp"
#include "lib/format/format.hpp"
#include "lib/state_dict/builder.hpp"

namespace shardkit::rank_files {

/// A series has one file from each rank, all saved by the same line of the program.
struct FileSeries {
  enum class Content : std::uint8_t {
    state_dict,      ///< torch.save files, whose values become entries.
    bare_shards,     ///< safetensors files, whose shards only the index of items can place.
    per_rank_state,  ///< Any other files of each rank, which are carried along whole.
  };

  Content content = Content::state_dict;
  std::string stem;  ///< What the files are called, their ranks aside, such as "model".
  /// Whether every key starts with the stem. If not, those in `shared_keys` still do.
  bool has_prefix = false;
  std::set<std::string> shared_keys;
  /// Each rank's file. A name is empty where nothing tells what a missing file was called.
  std::vector<std::string> names;
  std::optional<NamePattern> pattern;  ///< Unset if the names do not follow from the ranks.

  [[nodiscard]] NestingPath prefix() const {
    return has_prefix ? NestingPath{stem} : NestingPath{};
  }

  /// Puts the stem before the paths of the shared keys. The leaves were flattened under prefix().
  void set_shared_keys_apart(std::span<torch_save::Leaf> leaves) const {
    if (has_prefix || shared_keys.empty()) return;
    for (torch_save::Leaf& leaf : leaves) {
      if (shared_keys.contains(join_path(leaf.path))) leaf.path.insert(leaf.path.begin(), stem);
    }
  }
};

struct FileSet final : FormatExtras {
  enum class Naming : std::uint8_t { verl, torch_checkpointing, custom };

  Naming naming = Naming::custom;
  /// The mesh of all ranks. It has several axes only where the names may hold coordinates.
  Mesh mesh;
  /// How many ranks have files: fewer than the job's if only its first replica saved.
  int saving_ranks = 0;
  /// Whether a file whose mesh has another number of ranks is proven to be from another job.
  bool knows_world_size = true;
  std::vector<FileSeries> series;
  /// Files that are named like those of a series, for a rank that the job did not have.
  std::vector<std::string> strays;
  /// Files of other saves in the same folder, when the user has named a file of this one.
  std::vector<std::string> other_saves;
  /// The skeletons of names that may be numbered by rank although some ranks have no such file,
  /// each with the number of ranks that have one.
  std::vector<std::pair<std::string, size_t>> series_with_gaps;
  /// The devices are known only once the reader has been through the files.
  RankDevices devices;
  /// The "@R.KEY" of each value that a rank has for itself, with its KEY.
  std::map<std::string, std::string> per_rank_keys;
  /// False once something shows that FSDP1 did not save the files, and so will not load them.
  bool may_be_of_fsdp1 = true;

  [[nodiscard]] int world_size() const { return mesh.world_size(); }
};

/// Reads the rank files in the origin's folder, and leaves their FileSet as its extras. See
/// discover_files() for `named_file`.
void read_folder(StateDictBuilder& builder, const std::string& named_file, int threads);

/// These are Format::plan_write() and Format::plan_boxes(). The source must be rank files too.
[[nodiscard]] CopyPlan plan_rank_files(const WriteJob& job);
[[nodiscard]] SavePlan plan_rank_boxes(const WriteJob& job);

}  // namespace shardkit::rank_files
