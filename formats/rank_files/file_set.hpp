/// The files that the ranks of one job saved.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "formats/rank_files/devices.hpp"
#include "formats/rank_files/name_pattern.hpp"
#include "formats/torch_save/flatten.hpp"

namespace shardkit::rank_files {

/// One file from each rank, all saved by the same line of the program.
struct Family {
  enum class Content : std::uint8_t {
    state_dict,   ///< torch.save files, whose values become entries.
    bare_shards,  ///< safetensors files, whose shards only the index of items can place.
    own_state,    ///< Any other files of each rank, which are carried along whole.
  };

  Content content = Content::state_dict;
  std::string stem;
  /// Whether every key starts with the stem. If not, those in `shared_keys` still do.
  bool has_prefix = false;
  std::set<std::string> shared_keys;
  /// By rank. A name is empty where nothing tells what a missing file was called.
  std::vector<std::string> names;
  std::optional<NamePattern> pattern;

  [[nodiscard]] NestingPath prefix() const {
    return has_prefix ? NestingPath{stem} : NestingPath{};
  }

  /// For leaves that were flattened under prefix().
  void set_shared_keys_apart(std::span<torch_save::Leaf> leaves) const {
    if (has_prefix || shared_keys.empty()) return;
    for (torch_save::Leaf& leaf : leaves) {
      if (shared_keys.contains(join_path(leaf.path))) leaf.path.insert(leaf.path.begin(), stem);
    }
  }
};

struct FileSet final : FormatExtras {
  enum class Naming : std::uint8_t { verl, torch_checkpointing, own };

  Naming naming = Naming::own;
  /// It spans the job. It has several axes only where the files' names may hold coordinates.
  Mesh mesh;
  /// Fewer than the job's if only its first replica saved.
  int saving_ranks = 0;
  /// Whether a file whose mesh has another number of ranks is proven to be from another job.
  bool knows_world_size = true;
  std::vector<Family> families;
  /// Files that are named like a family's, for a rank that the job did not have.
  std::vector<std::string> strays;
  /// Names that may be numbered by rank though some ranks lack one, each with how many have one.
  std::vector<std::pair<std::string, size_t>> doubtful_families;
  /// These are known only once the reader has been through the files.
  RankDevices devices;

  [[nodiscard]] int world_size() const { return mesh.world_size(); }
};

}  // namespace shardkit::rank_files
