/// FSDP1's flat parameters: the parameters of a unit, end to end in one 1-D tensor.
#pragma once

#include <string>
#include <vector>

#include "lib/layout/mesh.hpp"

namespace shardkit {

struct FlatParam {
  std::string name;
  Shape shape;
  int64_t offset = 0;  ///< Counts elements from the start of the unit.
  bool channels_last = false;

  /// The dims from the outermost in memory to the innermost.
  [[nodiscard]] std::vector<size_t> memory_order() const;
  [[nodiscard]] Shape strides() const;
};

struct FlatUnit {
  std::string name;             ///< The unit's key in a local state dict.
  int64_t optimizer_index = 0;  ///< The unit's number in the optimizer's state.
  std::vector<FlatParam> params;
  /// Tied parameters: each further name, with the name that it is stored under.
  std::vector<std::pair<std::string, std::string>> shared;
  /// Under FSDP's use_orig_params, parameters are aligned, and the padding for the world size is
  /// part of the unit.
  bool use_orig_params = false;
  /// The unit's length in the job that the --flat-params file describes.
  int64_t described_elements = 0;

  /// The number of elements up to the end of the last parameter.
  [[nodiscard]] int64_t used_elements() const;
  /// The length of the flat parameter in a job of `world_size`; padded() gives that of its
  /// optimizer state.
  [[nodiscard]] int64_t elements(int world_size) const;
  [[nodiscard]] int64_t padded(int world_size) const;
};

/// Sets the parameters' offsets as FSDP1 does. `compute_dtype` is that of mixed precision, else the
/// parameters' own; under use_orig_params each starts at a multiple of 16 bytes of it.
/// Throws Fault on what FSDP1 refuses: a scalar, an integer type, no elements at all.
void assign_offsets(FlatUnit& unit, DType compute_dtype);

struct FlatShard {
  struct Part {
    size_t param = 0;
    Interval elements;  ///< The parameter's elements, in its memory order.
    int64_t offset_in_shard = 0;
  };

  std::vector<Part> parts;
  int64_t padding = 0;  ///< Elements that lie beyond FlatUnit::elements().
};

[[nodiscard]] FlatShard shard_of(const FlatUnit& unit, int world_size, int rank);

/// Reads a --flat-params file; docs/formats.md describes it. Throws an Error that names the file.
[[nodiscard]] std::vector<FlatUnit> parse_flat_params(const std::string& name,
                                                      std::string_view text);

}  // namespace shardkit
