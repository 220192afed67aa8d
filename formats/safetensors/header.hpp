#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "lib/io/readable.hpp"

namespace shardkit::safetensors {

/// A file starts with the length of its header, as a little-endian integer of this size.
constexpr int64_t kHeaderLengthBytes = 8;

struct StoredTensor : EntryInfo {
  ByteRange bytes;  ///< In the file.
};

using Metadata = std::map<std::string, std::string>;

struct Header {
  std::vector<StoredTensor> tensors;  ///< In the order of their data.
  Metadata metadata;
  int64_t end = 0;  ///< Where the last tensor's data ends.
};

/// Reads the header of the image that starts at `offset`. The tensors are checked against each
/// other, but not against the file's size. Throws Fault.
[[nodiscard]] Header read_header(const Readable& file, int64_t offset);

/// The length and the padded header of a file whose data is `tensors`, end to end.
[[nodiscard]] std::string encode_header(std::span<const EntryInfo> tensors,
                                        const Metadata& metadata);

/// Why safetensors cannot hold this tensor; empty if it can.
[[nodiscard]] std::string obstacle(const EntryInfo& tensor);

/// Whether a file's first bytes are a header's length and its opening brace.
[[nodiscard]] inline bool starts_like_header(std::string_view head) {
  // The highest byte of any plausible length is zero.
  return std::ssize(head) > kHeaderLengthBytes && head[kHeaderLengthBytes - 1] == '\0' &&
         head[kHeaderLengthBytes] == '{';
}

}  // namespace shardkit::safetensors
