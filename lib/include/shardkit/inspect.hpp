/// What a checkpoint holds: its keys, chunks and files, and digests and statistics of its tensors.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shardkit/checkpoint.hpp"

namespace shardkit {

struct PartInfo {
  /// The name of its folder or its one file in the step; "." for the part in the step's own folder.
  std::string name;
  std::string path;
  std::string format;
  std::int64_t bytes = 0;  ///< The size of its files.
  bool holds_weights = false;
  /// True if the part is one of several model-parallel pieces.
  bool is_piece = false;
};

/// The fields from `format` to `likely_family` describe one part. That is the part with the
/// weights, unless describe() was given a key. If no single part has the weights, `format` is
/// "step".
struct CheckpointInfo {
  /// The path of that part, which may lie beneath the path that was opened. If no part is
  /// described, it is the path of the step.
  std::string path;
  /// A FormatInfo::name. A model folder is reported under the format of the files that hold its
  /// weights.
  std::string format;
  std::optional<std::string> likely_writer;
  std::optional<int> world_size;
  std::int64_t key_count = 0;
  bool has_data = true;  ///< A plan has boxes and owners but no values.
  bool is_remote = false;
  bool is_compressed = false;
  /// What every job's user should know, such as a glob that matched no key. The reports of
  /// validate() and of the writers repeat these.
  std::vector<Finding> warnings;
  /// For people: the model family and the framework that its keys fit, if they fit any.
  std::optional<std::string> likely_family = {};

  std::vector<PartInfo> parts = {};
  /// An `unread` warning for each file that may hold weights and is in no part.
  std::vector<Finding> unread = {};
  /// The name of the framework whose profile recognises the step, if one does.
  std::optional<std::string> framework = {};
};

/// Reads no tensor data, and works on a damaged checkpoint too. Given a key, it describes the part
/// that read_box() would read it from.
[[nodiscard]] CheckpointInfo describe(const Checkpoint& checkpoint,
                                      const std::optional<std::string>& key = std::nullopt);

/// Which rank holds which region of a tensor. It works on a tensor whose chunks leave gaps or
/// overlap too. Copies are cheap, and none needs the checkpoint to stay open.
class ShardMap {
 public:
  /// Throws Error if `key` is no tensor, or its index is too damaged to tell its boxes.
  ShardMap(const Checkpoint& checkpoint, const std::string& key);

  /// A move is a copy too, so no map is ever empty.
  ShardMap(const ShardMap&) = default;
  ShardMap& operator=(const ShardMap&) = default;
  ~ShardMap() = default;

  /// The dims on which the tensor is cut, ascending.
  [[nodiscard]] const std::vector<std::size_t>& split_dims() const;

  /// Where chunks begin or end on `dim`, ascending, from 0 to the dim's size.
  [[nodiscard]] std::vector<std::int64_t> edges(std::size_t dim) const;

  /// The regions that no chunk holds, and those that two hold.
  [[nodiscard]] const std::vector<Box>& gaps() const;
  [[nodiscard]] const std::vector<Box>& overlaps() const;

  /// The rank of each chunk that holds the element, replicas aside. A sound tensor gives one.
  [[nodiscard]] std::vector<int> ranks_at(const Shape& element) const;

 private:
  struct State;
  std::shared_ptr<const State> state_;
};

struct EntryDetails;

/// Each option fills the fields of the result that name it.
struct InspectOptions {
  bool chunks = false;
  bool files = false;
  bool sharding = false;
  bool maps = false;
  /// If not 0, scalars and small objects are read, and shown in at most this many bytes.
  std::size_t preview_bytes = 0;
  /// Digests and statistics each read every byte, and check it.
  bool digests = false;
  bool statistics = false;
  /// Reads one header of each tensor.
  bool subclasses = false;
  /// If this callback is set, it gets each entry in turn, and Inspection::entries stays empty. That
  /// saves much memory where there are many keys.
  std::function<void(EntryDetails)> take_entry = {};
  /// With `digests`: digest all else that the path holds too, which is what compare() needs of a
  /// saved document. No single part then has to hold the weights.
  bool digests_of_everything = false;
};

/// One stored copy of one box of an entry.
struct ChunkInfo {
  Box box;
  int rank = 0;
  bool is_replica = false;
  /// The file is absent in a plan, if the index has lost the chunk, or if its values are computed.
  std::optional<std::string> file;
  /// Where the chunk's record lies; other chunks may share it. A record that is not one range of
  /// the file has no offset.
  std::optional<std::int64_t> record_offset;
  std::int64_t record_bytes = 0;
};

/// Statistics over the numbers of a tensor, of which a complex element has two. The first four
/// leave NaN and infinity out, and are absent if too few numbers remain.
struct Statistics {
  std::optional<double> min;
  std::optional<double> max;
  std::optional<double> mean;
  std::optional<double> standard_deviation;  ///< With Bessel's correction, as torch.std.
  std::int64_t nans = 0;
  std::int64_t infinities = 0;
  std::int64_t zeros = 0;
  double l2 = 0;  ///< The norm of the finite numbers.
};

struct EntryDetails : EntryInfo {
  EntryRole role = EntryRole::unknown;
  std::int64_t bytes = 0;         ///< The size of a tensor's elements, or an object's record.
  std::int64_t chunk_count = 0;   ///< Without replicas.
  std::vector<ChunkInfo> chunks;  ///< With `chunks`. Replicas come last.
  /// With `sharding`, for people: "whole", "dim 0 in 4", "damaged".
  std::string sharding;
  std::optional<ShardMap> map;         ///< With `maps`, for a tensor that has dims and elements.
  std::optional<std::string> preview;  ///< With `preview_bytes`, much as Python would print it.
  /// With `digests`: the digest of the tensor's row-major bytes, so the same in every layout and
  /// format. With `digests_of_everything`, an object has the digest of its value.
  std::optional<std::string> sha256;
  std::optional<Statistics> statistics;  ///< With `statistics`.
  /// With `subclasses`, for a tensor that is not a plain one: its class, or else its kind in words.
  std::optional<std::string> subclass;
  /// With `digests_of_everything`, the digests of what `sha256` does not cover, where there is any:
  /// the "scales" of a quantized tensor, the "records" of a tensor whose elements cannot be read,
  /// and the "replicas" that differ from the copy that is read.
  std::map<std::string, std::string> further_sha256 = {};
  /// With `digests_of_everything`, for an object that another format would keep as several entries:
  /// the keys, dtypes, shapes and digests of those. Each key is what follows the object's own.
  std::optional<std::vector<EntryDetails>> items = {};
};

enum class KeylessKind : std::uint8_t {
  state,       ///< A job loads it, as it does a loss scaler.
  setting,     ///< A job has it from its config anyway.
  copy,        ///< A rank's copy of an entry, which differs from that entry.
  attributes,  ///< The Python attributes of a tensor.
  /// An entry without what only describes the layout. With no digest, that is all of the entry.
  without_layout,
};

/// The enumerator's own name, such as "state".
[[nodiscard]] std::string_view to_string(KeylessKind kind);

/// A value that a part's file holds and that no entry shows. Where every rank has such a value, a
/// later rank's is listed only if it differs from the first.
struct KeylessValue {
  std::string key = {};  ///< The entry that it belongs to, or else a name by which globs select it.
  KeylessKind kind = KeylessKind::state;
  int rank = 0;
  std::string file = {};  ///< Relative to the part.
  std::string sha256 = {};
};

struct PartDigests {
  std::string
      prefix;  ///< What the names of its files start with: nothing, or a folder and a slash.
  std::optional<int> world_size;
  /// Absent for the part with the weights, whose entries are the inspection's own; for a part that
  /// cannot be read; and for every part if the checkpoint is seen as a model.
  std::optional<std::vector<EntryDetails>> entries;
  std::vector<KeylessValue> keyless = {};
};

enum class OtherFileRole : std::uint8_t {
  side,          ///< A config, a tokenizer or the like.
  unread,        ///< It may hold values that have no key.
  per_rank,      ///< One rank's own state, which a part carries.
  second_copy,   ///< It holds tensors besides the entries, in a form that depends on the ranks.
  working_copy,  ///< It holds the weights once more, rounded, and alike for any number of ranks.
  part,          ///< A part of one file, which another step may hold as one rank's own state.
};

/// The enumerator's own name, such as "side".
[[nodiscard]] std::string_view to_string(OtherFileRole role);

/// A file that the entries of the parts do not cover.
struct OtherFile {
  std::string name = {};  ///< Relative to the step.
  OtherFileRole role = OtherFileRole::side;
  std::string part = {};    ///< The PartInfo::name of its part; empty if it is in none.
  std::string reason = {};  ///< For people: why it has its role.
  std::string path = {};
  std::int64_t bytes = 0;
  std::string sha256 =
      {};  ///< The digest of its bytes, or of the tensors in a second or working copy.
};

struct FileUse {
  std::string name;
  std::optional<std::int64_t> bytes;  ///< Absent if the file is missing.
  std::int64_t chunks = 0;
};

struct RankLoad {
  std::int64_t bytes = 0;  ///< Only tensor data counts.
  std::int64_t items = 0;
};

struct Inspection {
  std::vector<EntryDetails> entries;  ///< In the checkpoint's own order.
  std::vector<FileUse> files;         ///< With `files`: the data files, in natural order.
  std::vector<RankLoad> ranks;        ///< With `sharding`: what each stores, replicas included.
  std::vector<Finding> errors;        ///< The damage that the index shows.
  std::vector<Finding> warnings;
  /// With `digests_of_everything`: the parts, in the order of CheckpointInfo::parts, and the files.
  std::vector<PartDigests> parts = {};
  std::vector<OtherFile> other_files = {};
};

/// Shows the part with the weights, or as much of it as damage allows. Throws DamagedError if no
/// key could be read, or if digests or statistics are asked of a damaged part.
[[nodiscard]] Inspection inspect(const Checkpoint& checkpoint, const InspectOptions& options = {},
                                 const Resources& resources = {});

}  // namespace shardkit
