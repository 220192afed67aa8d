#pragma once

#include <map>
#include <set>
#include <unordered_map>

#include "formats/rank_files/file_set.hpp"
#include "formats/rank_files/retarget.hpp"
#include "lib/format/write_job.hpp"

namespace shardkit::rank_files {

/// Where a DTensor lies in the new job.
struct NewDistribution {
  const NewMesh* mesh = nullptr;
  std::vector<Placement> placements;
};

/// Makes the file of any new rank, with rank 0's file of the same family as the pattern.
class Rewriter {
 public:
  /// Throws Error if an entry or the layout does not fit the source's files.
  Rewriter(const WriteJob& job, const FileSet& set);
  Rewriter(const Rewriter&) = delete;
  Rewriter& operator=(const Rewriter&) = delete;

  /// Those of state dicts that have a selected entry.
  [[nodiscard]] const std::vector<const Family*>& families() const { return families_; }
  [[nodiscard]] Mesh job_mesh() const { return meshes_.job_mesh(); }
  /// Null if it is not selected.
  [[nodiscard]] const Entry* entry_stored_as(const std::string& key) const;
  /// Null unless the entry is a DTensor.
  [[nodiscard]] const NewDistribution* distribution_of(const Entry& entry) const;

  /// Any thread may call it, and the same arguments give the same bytes.
  void add_file(torch_save::ArchiveSet& archives, const Family& family, int rank,
                const std::string& name) const;

 private:
  [[nodiscard]] std::shared_ptr<const Readable> open_pattern(const Family& family) const;
  /// The entries that --copy made of the leaf.
  [[nodiscard]] std::vector<const Entry*> copies_of(const torch_save::Leaf& leaf) const;
  void account_for_unplaced(const std::set<const Entry*>& placed) const;
  /// The entry of the value that `old_rank` had of its own at this leaf. Null if it had none.
  [[nodiscard]] const Entry* own_value_at(const torch_save::Leaf& leaf, int old_rank) const;
  void require_retargetable(const Entry& entry, pickle::Value value,
                            torch_save::Archive& archive) const;
  pickle::Value value_for(const Entry& entry, pickle::Value old, int rank,
                          torch_save::Archive& archive, torch_save::ArchiveSet& archives,
                          Retargeter& retargeter) const;

  const WriteJob& job_;
  const FileSet& set_;
  MeshChanges meshes_;
  std::vector<const Family*> families_;
  std::unordered_map<std::string_view, const Entry*> by_stored_key_;
  std::map<std::string, std::vector<const Entry*>> copies_;  ///< By their originals' stored keys.
  std::map<const Entry*, NewDistribution> distributions_;
};

}  // namespace shardkit::rank_files
