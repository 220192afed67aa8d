/// What a checkpoint holds: its keys, chunks and files, and digests and statistics of its tensors.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "shardkit/checkpoint.hpp"
#include "shardkit/shard_map.hpp"

namespace shardkit {

struct CheckpointInfo {
  std::string path;  ///< Where it was found, which may be beneath the path that was opened.
  /// A FormatInfo::name. A folder of files in another format goes by the name of that format.
  std::string format;
  std::optional<std::string> likely_writer;
  std::optional<int> world_size;
  std::int64_t key_count = 0;
  bool has_data = true;  ///< A plan has boxes and owners but no values.
  bool is_remote = false;
  bool is_compressed = false;
  /// What every job's user should know, such as a glob that matched no key. The reports of
  /// validate(), reshard() and convert() repeat these.
  std::vector<Finding> warnings;
  /// For people: the model family and the framework that its keys fit, if they fit any.
  std::optional<std::string> likely_family = {};
};

/// Reads nothing, and works on a damaged checkpoint too.
[[nodiscard]] CheckpointInfo describe(const Checkpoint& checkpoint);

struct EntryDetails;

/// Each option fills the fields of the result that name it.
struct InspectOptions {
  bool chunks = false;
  bool files = false;
  bool sharding = false;
  bool maps = false;
  /// If not 0, scalars and small objects are read, and shown in at most this many bytes.
  std::size_t preview_bytes = 0;
  /// These two read every byte, and check it.
  bool digests = false;
  bool statistics = false;
  /// Reads one header of each tensor.
  bool subclasses = false;
  /// If it is set, it gets each entry in turn, and Inspection::entries stays empty. That saves much
  /// memory where there are many keys.
  std::function<void(EntryDetails)> take_entry = {};
};

/// One stored copy of one box of an entry.
struct ChunkInfo {
  Box box;
  int rank = 0;
  bool is_replica = false;
  /// Nothing in a plan, where the index has lost the chunk, and where its values are computed.
  std::optional<std::string> file;
  /// Of the chunk's record, which other chunks may share. It has no offset if it is not one range
  /// of the file.
  std::optional<std::int64_t> record_offset;
  std::int64_t record_bytes = 0;
};

/// Over the numbers of a tensor, of which a complex element has two. The first four leave NaN and
/// infinity out, and are absent if too few numbers remain.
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
  std::int64_t bytes = 0;         ///< Of a tensor's elements, or of an object's record.
  std::int64_t chunk_count = 0;   ///< Without replicas.
  std::vector<ChunkInfo> chunks;  ///< With `chunks`. Replicas come last.
  /// With `sharding`, for people: "whole", "dim 0 in 4", "damaged".
  std::string sharding;
  std::optional<ShardMap> map;         ///< With `maps`, for a tensor that has dims and elements.
  std::optional<std::string> preview;  ///< With `preview_bytes`, much as Python would print it.
  /// With `digests`: of the tensor's row-major bytes, so the same in every layout and format.
  std::optional<std::string> sha256;
  std::optional<Statistics> statistics;  ///< With `statistics`.
  /// With `subclasses`, for a tensor that is not a plain one: its class, or else its kind in words.
  std::optional<std::string> subclass;
};

struct FileUse {
  std::string name;
  std::optional<std::int64_t> bytes;  ///< Nothing if it is missing.
  std::int64_t chunks = 0;
};

struct RankLoad {
  std::int64_t bytes = 0;  ///< Of tensor data.
  std::int64_t items = 0;
};

struct Inspection {
  std::vector<EntryDetails> entries;  ///< In the checkpoint's own order.
  std::vector<FileUse> files;         ///< With `files`: the data files, in natural order.
  std::vector<RankLoad> ranks;        ///< With `sharding`: what each stores, replicas included.
  std::vector<Finding> errors;        ///< The damage that the index shows.
  std::vector<Finding> warnings;
};

/// Shows a damaged checkpoint as far as it can. Throws DamagedError if no key could be read, or if
/// digests or statistics are asked of it.
[[nodiscard]] Inspection inspect(const Checkpoint& checkpoint, const InspectOptions& options = {},
                                 const Resources& resources = {});

}  // namespace shardkit
