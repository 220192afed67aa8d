/// Reading and writing safetensors files: a JSON header, and then the tensors' bytes end to end.
///
/// A model may have very many keys, so a header is read in place by a JsonCursor, with no tree, and
/// each file's header on a thread of its own.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "formats/common/index_file.hpp"
#include "lib/format/format.hpp"
#include "lib/io/readable.hpp"

namespace shardkit::safetensors {

/// A file starts with the length of its header, as a little-endian integer of this size.
constexpr int64_t kHeaderLengthBytes = 8;

struct StoredTensor : EntryInfo {
  ByteRange bytes;  ///< Where the tensor's data lies in the file.
};

using Metadata = std::map<std::string, std::string>;

struct Header {
  std::vector<StoredTensor> tensors;  ///< In the order of their data.
  /// The keys whose entries have no dtype that any library could know, each with a message. They
  /// are damage, and are not among `tensors`.
  std::map<std::string, std::string> broken;
  Metadata metadata;
  int64_t end = 0;  ///< Where the last tensor's data ends.
};

/// Reads the header that starts at `offset`, which is 0 unless DCP has put the image of a
/// safetensors file inside another file. The tensors are checked against each other, but not
/// against the file's size. Throws Fault.
[[nodiscard]] Header read_header(const Readable& file, int64_t offset);

/// The length and the padded header of a file whose data is `tensors`, end to end.
[[nodiscard]] std::string encode_header(std::span<const EntryInfo> tensors,
                                        const Metadata& metadata);

/// Why safetensors cannot hold this tensor; empty if it can.
[[nodiscard]] std::string why_unwritable(const EntryInfo& tensor);

/// Whether a file's first bytes are a header's length and its opening brace.
[[nodiscard]] inline bool starts_like_header(std::string_view head) {
  // The highest byte of any plausible length is zero.
  return std::ssize(head) > kHeaderLengthBytes && head[kHeaderLengthBytes - 1] == '\0' &&
         head[kHeaderLengthBytes] == '{';
}

constexpr std::string_view kFormatName = "safetensors";

/// The `__metadata__` of the source, without what describes its sharding.
struct MetadataExtras final : FormatExtras {
  Metadata metadata;
};

/// The rank that wrote a file, if it is named as one of DCP's shards.
[[nodiscard]] std::optional<int> rank_of_shard(const std::string& name);

/// Warns that `file` holds `keys` too, though an index has them read from another file.
void report_overruled(StateDictBuilder& builder, const std::string& file,
                      const std::vector<std::string>& keys);

/// Reads files that together hold one state dict, in whole tensors or in DCP's shards. A key that
/// several files hold comes from the file that an index lists it for. Returns the files that could
/// be read, but lack some of their listed keys. The others are left without that list, to free its
/// memory.
std::vector<const IndexFile*> read_files(StateDictBuilder& builder, std::span<IndexFile> files,
                                         int threads);

/// What a writer's output is for.
enum class Purpose : std::uint8_t {
  tensors,  ///< It holds all the tensors that were selected.
  model,    ///< A model's library is to load it, so it has no training state and needs all weights.
};

/// The source's tensors that the output holds. Gives each other entry its line in the plan, and
/// adds a loss for the objects that have weights inside. Throws Error if safetensors cannot hold
/// one of the tensors, or there is none.
[[nodiscard]] std::vector<const Entry*> writable_tensors(const WriteJob& job, Purpose purpose);

/// The `__metadata__` that the source had.
[[nodiscard]] Metadata metadata_of(const StateDict& source);

/// The size of the tensor's data in the output.
[[nodiscard]] int64_t written_bytes(const WriteJob& job, const Entry& entry);

/// Adds to `plan` a file of whole tensors.
void add_file(CopyPlan& plan, const WriteJob& job, std::string name,
              std::vector<const Entry*> tensors, Metadata metadata);

}  // namespace shardkit::safetensors
