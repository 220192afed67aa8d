/// Records: the byte ranges that hold chunks and objects.
#pragma once

#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "lib/io/readable.hpp"

namespace shardkit {

constexpr uint32_t kNone = std::numeric_limits<uint32_t>::max();

enum class Codec : std::uint8_t { none, zstd, unknown };

struct Record {
  ByteRange stored;  ///< Where the record lies in its file, compressed if it has a codec.
  uint32_t file = 0;
  uint32_t crc = 0;  ///< The CRC of a bare record, or 0 if none was recorded.
  Codec codec = Codec::none;
  /// A bare record is tensor data alone. Any other has headers, which RecordParser reads.
  bool bare = false;
  /// The position of a computed record among the state dict's, or kNone. A computed record is bare,
  /// and its `file` is kNone.
  uint32_t computed = kNone;
};

/// Where a chunk's elements lie in a record's tensor data, counted in elements.
struct View {
  int64_t offset = 0;
  Shape strides;
  bool conjugate = false;
  bool negate = false;
  /// Unless this is 0, the record's own tensor has so many elements, row by row, and `offset`
  /// counts from its first. The index of such a record does not say where in the data that lies.
  int64_t within_tensor_of = 0;

  friend bool operator==(const View&, const View&) = default;
};

struct Quantization {
  double scale = 1;
  int64_t zero_point = 0;

  friend bool operator==(const Quantization&, const Quantization&) = default;
};

/// A range of a record's plain bytes that one CRC covers.
struct Checksummed {
  ByteRange bytes;
  uint32_t crc = 0;  ///< 0 if none was recorded.
};

/// What a record's headers say of the tensor in it.
struct TensorHeader {
  Checksummed data;
  DType dtype = DType::uint8;
  Shape shape;
  View view;
  std::optional<Quantization> quantization;
  /// True if this is the one plain tensor in a wrapper subclass, whose class and attributes a
  /// rewrite loses.
  bool unwrapped = false;
  /// Names a kind of tensor whose values we cannot read. The other fields then mean nothing.
  std::string foreign_type;
  /// The class of the wrapper of an `unwrapped` tensor. It may be unknown.
  std::string wrapper_type;
};

/// Throws a Fault unless all that `view` shows of `sizes` lies within `data_bytes`.
void require_view_fits(const View& view, std::span<const int64_t> sizes, DType dtype,
                       int64_t data_bytes);

}  // namespace shardkit
