/// Makes the files of a job with other ranks from the files of the job that saved.
#pragma once

#include <map>
#include <mutex>
#include <set>
#include <unordered_map>

#include "formats/rank_files/retarget.hpp"
#include "lib/format/format.hpp"

namespace shardkit::rank_files {

/// Where a DTensor lies in the new job.
struct NewDistribution {
  const NewMesh* mesh = nullptr;
  std::vector<Placement> placements;

  friend bool operator==(const NewDistribution&, const NewDistribution&) = default;
};

/// Makes the file of any new rank, with rank 0's file of the same series as the template.
class Rewriter {
 public:
  /// Throws Error if an entry or the layout does not fit the source's files.
  Rewriter(const WriteJob& job, const FileSet& set);
  ~Rewriter();
  Rewriter(const Rewriter&) = delete;
  Rewriter& operator=(const Rewriter&) = delete;

  /// The series of state dicts that hold a selected entry.
  [[nodiscard]] const std::vector<const FileSeries*>& written_series() const {
    return written_series_;
  }
  [[nodiscard]] const Store& source_store() const { return folder_.store(); }
  [[nodiscard]] Mesh job_mesh() const { return meshes_.job_mesh(); }
  /// Returns null if the key is not selected.
  [[nodiscard]] const Entry* entry_stored_as(const std::string& key) const;
  /// Returns null unless the entry is a DTensor.
  [[nodiscard]] const NewDistribution* distribution_of(const Entry& entry) const;

  /// The box of the entry that a new rank stores, which may be empty.
  [[nodiscard]] Box box_on_rank(const Entry& entry, int rank) const;
  /// Whether each new rank stores all of the entry.
  [[nodiscard]] bool is_stored_whole(const Entry& entry) const;

  /// Tells what becomes of the values that the ranks have for themselves among their shards.
  void report_per_rank_values() const;

  /// Adds the file of `rank` to `archives`. Any thread may call it, and the same arguments give the
  /// same bytes.
  void add_file(torch_save::ArchiveSet& archives, const FileSeries& series, int rank,
                const std::string& name) const;

 private:
  struct Template;

  /// A template that no other thread is using, as make_template() left it.
  [[nodiscard]] std::unique_ptr<Template> borrow_template(const FileSeries& series) const;
  [[nodiscard]] std::unique_ptr<Template> make_template(const FileSeries& series) const;
  /// Returns nothing unless `value` is a DTensor.
  [[nodiscard]] std::optional<DTensorFrame> frame_for(const Entry& entry, pickle::Value value,
                                                      pickle::Document& document) const;
  void distribute(const Entry& entry, const torch_save::DTensorFields& parts);
  /// The entries that --copy made of the leaf.
  [[nodiscard]] std::vector<const Entry*> copies_of(const torch_save::Leaf& leaf) const;
  void check_entries_without_place(const std::set<const Entry*>& placed) const;
  /// The entry of the value that `old_rank` had at this leaf; null if that equals rank 0's.
  [[nodiscard]] const Entry* per_rank_value_at(const torch_save::Leaf& leaf, int old_rank) const;
  /// Takes a value that is no DTensor, and throws Error if it cannot be cut for the new job.
  void note_other_value(const Entry& entry, pickle::Value value, torch_save::Archive& archive);
  pickle::Value value_for(const Entry& entry, pickle::Value old, int rank,
                          torch_save::Archive& archive, torch_save::ArchiveSet& archives,
                          Retargeter& retargeter) const;

  const WriteJob& job_;
  const FileSet& set_;
  const Folder& folder_;
  MeshChanges meshes_;
  std::vector<const FileSeries*> written_series_;
  std::unordered_map<std::string_view, const Entry*> by_stored_key_;
  std::map<std::string, std::vector<const Entry*>> copies_;  ///< By their originals' stored keys.
  std::map<const Entry*, NewDistribution> distributions_;
  std::set<const Entry*> sharded_tensors_;
  mutable std::mutex mutex_;
  mutable std::vector<std::unique_ptr<Template>> idle_templates_;
};

/// The source's index of items, as the new job would have saved it. Where it differs from what a
/// job expects, torch_checkpointing reshards as it loads and then skips all values but tensors.
[[nodiscard]] std::string item_index_for(const WriteJob& job, const Rewriter& rewriter);

/// What the files of the series are called in a job with that mesh, by rank. Throws Error if the
/// old names do not tell.
[[nodiscard]] std::vector<std::string> names_in_new_job(const FileSeries& series, const Mesh& mesh);

/// The files that hold no entries: the per-rank state of every new rank, and the side files.
/// Warns of those that will not fit the new job.
[[nodiscard]] std::vector<DataFile> carry_files(const WriteJob& job, const FileSet& set,
                                                const Mesh& mesh);

}  // namespace shardkit::rank_files
