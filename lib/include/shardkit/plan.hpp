/// What a write would do: which rank would write what, and what would become of each file.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shardkit/inspect.hpp"
#include "shardkit/report_file.hpp"

namespace shardkit {

/// The largest world size.
inline constexpr int kMostRanks = 1 << 20;

/// Which of the ranks that hold a copy of an item writes it.
enum class Dedup : std::uint8_t { balanced, lowest };

struct MeshAxis {
  std::string name;
  int size = 1;
};

/// Set at most one of `world_size`, `layout_file`, `like`, `plan_file` and `mesh`. With none, the
/// checkpoint's own layout is kept. docs/layouts.md has the rules.
struct LayoutOptions {
  int world_size = 0;
  /// With `world_size`: split every tensor on this dim, or on its largest.
  std::optional<std::int64_t> shard_dim;
  bool shard_largest_dim = false;

  std::string layout_file;
  std::string like;  ///< The path of a checkpoint whose boxes and owners are to be taken.
  std::string plan_file;

  Dedup dedup = Dedup::balanced;

  /// The new job's mesh, outermost axis first.
  std::vector<MeshAxis> mesh;
};

/// Whether the options ask for any layout but the checkpoint's own.
[[nodiscard]] bool names_a_layout(const LayoutOptions& options);

/// Whether a job gives its experts an optimizer of their own.
enum class Experts : std::uint8_t { together, apart };

/// What the job that is to resume needs of a distributed optimizer. It is an Error if one of these
/// is set, and the source has no optimizer that it applies to.
struct OptimizerOptions {
  std::optional<Experts> experts;  ///< As saved, if this is absent.
  /// Write a form that only older versions of its framework load in today's form.
  bool upgrade = false;

  [[nodiscard]] bool any() const { return experts || upgrade; }
  /// The flag of the command line that is set, for messages.
  [[nodiscard]] const char* flag() const { return upgrade ? "--upgrade-optimizer" : "--experts"; }
};

struct WriteOptions {
  /// For convert() and average(): the name of a target in list_formats().
  std::string format;
  /// A layout applies only to a format that has ranks.
  LayoutOptions layout;
  /// Casts among float64, float32, float16 and bfloat16, rounding as PyTorch does. Scalars stay.
  std::optional<DType> dtype;
  std::optional<int> zstd_level;
  /// For a format that fills one file after another: the most tensor data in a file of several
  /// tensors.
  std::optional<std::int64_t> max_shard_bytes;

  /// Plan the output and check the target, but write nothing.
  bool dry_run = false;
  /// Replace a checkpoint at the target, once the new one is complete.
  bool force = false;

  /// Called with each warning as soon as it is known. Most are known before the copy starts.
  std::function<void(const Finding&)> on_warning;
  /// If a team is set, its members share the work, and the leader's report is the whole one.
  Team* team = nullptr;

  /// Rules of the form GLOB=JSON, which give a new value to objects or scalar tensors, which keep
  /// their types. It is an Error if the glob matches no key that is written, or the value is of
  /// another kind.
  std::vector<std::string> set = {};
  /// For reshard(): copy weights that have no ranks, instead of converting them to the default
  /// format.
  bool keep_format = false;
  /// The codes of the losses that are accepted, each of which is then a warning. Any other loss
  /// throws LossError.
  std::vector<std::string> allow = {};
  OptimizerOptions optimizer = {};
};

/// Whether the options accept the loss that has this code.
[[nodiscard]] bool allows(const WriteOptions& options, std::string_view code);

/// What a write does with one file of its source, or why its output has a file that is new.
struct FileAction {
  enum class Kind : std::uint8_t { rewrite, copy, leave_out, create };

  std::string file;  ///< Relative to the source's step; to the target if it is created.
  Kind kind = Kind::copy;
  std::string reason;  ///< For people.
};

/// The enumerator's own name, such as "leave_out".
[[nodiscard]] std::string_view to_string(FileAction::Kind kind);

/// What a write does with some keys of one part, where that is not simply to write their values.
struct KeyAction {
  /// As the source has them, or as the output has them if they are created or copied. A value that
  /// has no key goes by the name that compare() gives it.
  std::vector<std::string> keys;
  /// `copy` means that the keys are spared what the options do to the others, such as a cast.
  FileAction::Kind kind = FileAction::Kind::leave_out;
  std::string reason;     ///< For people.
  std::string part = {};  ///< The PartInfo::name of their part.
};

struct PlannedItem {
  std::string key;
  Box box;                                 ///< Has no dims for a scalar or an object.
  std::optional<std::int64_t> bytes = {};  ///< Absent for an object.
  std::string part = {};                   ///< The PartInfo::name of the entry's part.
};

struct PlannedRead : PlannedItem {
  /// The stored chunk that holds `box`, and its owner.
  Box chunk;
  int from_rank = 0;
};

struct PlanOptions {
  WriteOptions write;
  /// Lists the items and the reads of this rank alone.
  std::optional<int> rank;
  /// Without a `rank`: lists the items of every rank, which takes much memory for a large job.
  bool lists_all_items = true;
};

/// A plan covers all parts that would be written anew.
struct Plan {
  std::vector<std::vector<PlannedItem>> ranks;  ///< What each rank would write, if it is listed.
  std::vector<Finding> warnings;
  std::vector<RankLoad> loads;  ///< How much each rank would write.
  std::vector<FileAction> actions;
  std::vector<KeyAction> key_actions;
  /// What PlanOptions::rank reads from the checkpoint as it is.
  std::vector<PlannedRead> reads;

  /// The bytes that PyTorch reads, over all ranks, to load into the layout. The first is for the
  /// checkpoint as it is, and is absent if PyTorch cannot load it so. The second is after
  /// resharding, and counts only the parts that PyTorch then loads in any layout.
  std::optional<std::int64_t> load_bytes_now;
  std::int64_t load_bytes_after = 0;
  /// Whether resharding spares any rank the reading of elements that it does not need. It is
  /// absent where `load_bytes_now` is.
  std::optional<bool> gains;

  struct Boxes;
  std::shared_ptr<const Boxes> boxes;  ///< What write_plan_file() writes.
};

/// Plans as reshard() does, and refuses what it refuses, but reads no tensor data. So the data
/// files of a checkpoint that has an index need not be there. With no layout, it gives the
/// checkpoint's own.
[[nodiscard]] Plan make_plan(const Checkpoint& checkpoint, const PlanOptions& options,
                             const Resources& resources = {});

[[nodiscard]] inline Plan make_plan(const Checkpoint& checkpoint, const LayoutOptions& layout) {
  return make_plan(checkpoint, PlanOptions{.write = {.layout = layout}});
}

/// Checks that a plan may be written to `path`. Throws Error if another kind of file is there.
[[nodiscard]] ReportFile claim_plan_file(const std::string& path);

/// open_checkpoint() and LayoutOptions::plan_file read what this writes.
void write_plan_file(const Plan& plan, const ReportFile& file);

/// The elements of one parameter, from `begin` up to `end` in its memory order, that a rank holds.
struct FlatPiece {
  std::string name;
  Shape shape;
  Shape strides;
  std::int64_t begin = 0;
  std::int64_t end = 0;
  std::int64_t offset_in_shard = 0;
};

struct FlatRankShard {
  int rank = 0;
  std::vector<FlatPiece> pieces;
  std::int64_t padding = 0;  ///< The elements at the shard's end that lie beyond the unit.
};

struct FlatUnitShards {
  std::string name;
  std::int64_t elements = 0;
  std::int64_t padded_elements = 0;  ///< A multiple of the world size.
  std::vector<FlatRankShard> shards;
};

/// How a job of `world_size` ranks cuts its flat parameters. The file is of the kind that
/// OpenOptions::flat_params takes. With `rank`, only that rank's shards are listed.
[[nodiscard]] std::vector<FlatUnitShards> plan_flat_shards(const std::string& flat_params_file,
                                                           int world_size,
                                                           std::optional<int> rank = std::nullopt);

}  // namespace shardkit
