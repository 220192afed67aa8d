#include "lib/transform/computed.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

#include "lib/base/bytes.hpp"
#include "lib/base/limits.hpp"
#include "lib/base/text.hpp"
#include "lib/numeric/cast.hpp"
#include "lib/numeric/dequantize.hpp"
#include "lib/numeric/element_values.hpp"

namespace shardkit {
namespace {

/// The record has the shape of its input. Only the view of it has another.
class SameElements final : public Computation {
 public:
  void fill(const Grid& wanted, const ReadInput& read, std::span<char> /*scratch*/,
            char* out) const override {
    read(0, wanted, out);
  }
};

class WiderElements final : public Computation {
 public:
  WiderElements(DType from, DType to) : from_(from), to_(to) {}

  [[nodiscard]] int64_t scratch_bytes(const Grid& wanted) const override {
    return volume(wanted.sizes) * element_bytes(from_);
  }

  void fill(const Grid& wanted, const ReadInput& read, std::span<char> scratch,
            char* out) const override {
    read(0, wanted, scratch.data());
    cast_elements(from_, view_of(scratch.first(scratch_bytes(wanted))), to_, out);
  }

 private:
  DType from_;
  DType to_;
};

class ZeroElements final : public Computation {
 public:
  explicit ZeroElements(DType dtype) : dtype_(dtype) {}

  void fill(const Grid& wanted, const ReadInput& /*read*/, std::span<char> /*scratch*/,
            char* out) const override {
    std::memset(out, 0, volume(wanted.sizes) * element_bytes(dtype_));
  }

 private:
  DType dtype_;
};

/// Where `size` neighbours on a dim share one index of an input: makes the grid cover those.
void coarsen(Grid& grid, size_t dim, int64_t size) {
  const int64_t first = grid.offsets[dim] / size;
  grid.sizes[dim] = grid.last(dim) / size + 1 - first;
  grid.offsets[dim] = first;
  grid.steps[dim] = 1;
}

/// The inputs are the weights, whose shape the record has, and the scales.
class ScaledBlocks final : public Computation {
 public:
  struct Types {
    DType weights;
    DType scales;
    DType result;
  };

  ScaledBlocks(Types types, Shape block) : types_(types), block_(std::move(block)) {}

  [[nodiscard]] int64_t scratch_bytes(const Grid& wanted) const override {
    return volume(wanted.sizes) + volume(scales_for(wanted).sizes) * element_bytes(types_.scales);
  }

  void fill(const Grid& wanted, const ReadInput& read, std::span<char> scratch,
            char* out) const override {
    const Grid scales = scales_for(wanted);
    const int64_t count = volume(wanted.sizes);
    read(0, wanted, scratch.data());
    read(1, scales, scratch.data() + count);
    const std::string_view weight_bytes = view_of(scratch.first(count));
    const std::string_view scale_bytes = view_of(scratch.subspan(count));

    const size_t rows = wanted.ndim() - 2;
    const size_t columns = wanted.ndim() - 1;
    const int64_t length = wanted.sizes[columns];
    const int64_t width = element_bytes(types_.result);
    const int64_t scale_row_bytes = scales.sizes[columns] * element_bytes(types_.scales);
    const Float8Scaler scaler(types_.weights, types_.result);
    std::vector<double> factors;
    int64_t decoded_row = -1;
    // `row` counts through the rows of all matrices, one matrix after another.
    for (int64_t row = 0; row < count / length; ++row) {
      const int64_t matrix = row / wanted.sizes[rows];
      const int64_t block_row = wanted.index(rows, row % wanted.sizes[rows]) / block_[0];
      const int64_t scale_row = matrix * scales.sizes[rows] + block_row - scales.offsets[rows];
      if (std::exchange(decoded_row, scale_row) != scale_row) {
        decode_numbers(types_.scales,
                       scale_bytes.substr(scale_row * scale_row_bytes, scale_row_bytes), factors);
      }
      const Float8Scaler::Row elements{.elements = weight_bytes.substr(row * length, length),
                                       .factors = factors.data(),
                                       .block_size = block_[1],
                                       .first = wanted.offsets[columns] % block_[1],
                                       .step = wanted.steps[columns]};
      if (scaler.scale(elements, out + row * length * width)) note_overflow();
    }
  }

 private:
  [[nodiscard]] Grid scales_for(Grid grid) const {
    coarsen(grid, grid.ndim() - 2, block_[0]);
    coarsen(grid, grid.ndim() - 1, block_[1]);
    return grid;
  }

  Types types_;
  Shape block_;
};

/// The inputs are the blocks and the scales. The record's last dim is one group.
class Mxfp4Groups final : public Computation {
 public:
  explicit Mxfp4Groups(DType dtype) : dtype_(dtype) {}

  [[nodiscard]] int64_t scratch_bytes(const Grid& wanted) const override {
    return volume(bytes_for(wanted).sizes) + volume(scales_for(wanted).sizes);
  }

  void fill(const Grid& wanted, const ReadInput& read, std::span<char> scratch,
            char* out) const override {
    const Grid bytes = bytes_for(wanted);
    const std::span<char> packed = scratch.first(volume(bytes.sizes));
    const std::span<char> scales = scratch.subspan(packed.size());
    read(0, bytes, packed.data());
    read(1, scales_for(wanted), scales.data());
    const Mxfp4Decoder::Codes codes{.first = wanted.offsets.back() % 2,
                                    .count = wanted.sizes.back(),
                                    .step = wanted.steps.back()};
    const Mxfp4Decoder& decoder = Mxfp4Decoder::to(dtype_);
    decoder.decode(view_of(packed), view_of(scales), codes, out);
    if (decoder.has_overflowed(view_of(scales), codes, out)) note_overflow();
  }

 private:
  static Grid bytes_for(Grid grid) {
    coarsen(grid, grid.ndim() - 1, 2);
    return grid;
  }

  static Grid scales_for(Grid grid) {
    for (Shape* numbers : {&grid.offsets, &grid.sizes, &grid.steps}) numbers->pop_back();
    return grid;
  }

  DType dtype_;
};

/// `action` is what would be done to it, such as "reshaped".
void require_plain_tensor(const EntryInfo& info, std::string_view action) {
  if (!info.is_tensor || is_quantized(info.dtype)) {
    throw_cannot_run("{} cannot be {}: it is {}", quote(info.key), action, describe_entry(info));
  }
  if (info.shape.size() > limits::kDims || !has_sane_size(info)) {
    throw_cannot_run("{} cannot be {}: the shape {} is negative or past the limits",
                     quote(info.key), action, format_shape(info.shape));
  }
}

void require_dequantizable_to(const Entry& input, DType dtype) {
  require_plain_tensor(input, "dequantised");
  if (!is_castable(dtype)) {
    throw_cannot_run(
        "{} cannot be dequantised to {}, but only to float64, float32, float16 or "
        "bfloat16",
        quote(input.key), dtype_name(dtype));
  }
}

/// An entry with no chunks that takes the place of `input`.
Entry successor_of(const Entry& input, DType dtype, Shape shape) {
  TensorTraits traits = input.traits();
  traits.split_dim.reset();
  traits.joined_from_ranks = false;
  Entry entry = input.emptied(std::move(shape), traits);
  entry.dtype = dtype;
  return entry;
}

/// Gives `entry` all of the record as its one chunk.
Entry viewing(StateDictBuilder& builder, Entry entry, ComputedRecord record) {
  require_plain_tensor(entry, "made");
  if (std::ranges::any_of(record.inputs, &Entry::unusable)) entry.mark_unusable();
  entry.add_chunk(whole_box(entry.shape),
                  {.record = builder.add_computed(std::move(record)),
                   .view = builder.add_view({.strides = row_major_strides(entry.shape)})});
  return entry;
}

std::vector<Entry> both_inputs(Entry first, Entry second) {
  std::vector<Entry> inputs;
  inputs.reserve(2);
  inputs.push_back(std::move(first));
  inputs.push_back(std::move(second));
  return inputs;
}

}  // namespace

Entry in_place_of_first_input(StateDictBuilder& builder, ComputedRecord record) {
  Entry entry = successor_of(record.inputs.at(0), record.dtype, record.shape);
  return viewing(builder, std::move(entry), std::move(record));
}

Entry widened(StateDictBuilder& builder, Entry input, DType dtype) {
  ComputedRecord record{.dtype = dtype,
                        .shape = input.shape,
                        .computation = std::make_shared<WiderElements>(input.dtype, dtype)};
  record.inputs.push_back(std::move(input));
  return in_place_of_first_input(builder, std::move(record));
}

Entry reshaped(StateDictBuilder& builder, Entry input, Shape shape) {
  require_plain_tensor(input, "reshaped");
  if (checked_volume(shape) != volume(input.shape)) {
    throw_cannot_run("{} cannot be reshaped from {} to {}", quote(input.key),
                     format_shape(input.shape), format_shape(shape));
  }
  Entry entry = successor_of(input, input.dtype, std::move(shape));
  ComputedRecord record{
      .dtype = input.dtype, .shape = input.shape, .computation = std::make_shared<SameElements>()};
  record.inputs.push_back(std::move(input));
  return viewing(builder, std::move(entry), std::move(record));
}

Entry dequantized_blocks(StateDictBuilder& builder, Entry weights, Entry scales, Shape block,
                         DType dtype) {
  require_dequantizable_to(weights, dtype);
  const size_t ndim = weights.shape.size();
  if (!is_signed_float8(weights.dtype) || ndim < 2) {
    throw_cannot_run("{} cannot be dequantised: it is {}, and not a float8 matrix",
                     quote(weights.key), describe_entry(weights));
  }
  if (block.size() != 2 || block[0] < 1 || block[1] < 1) {
    throw_cannot_run("{} cannot be dequantised in blocks of {}: a block has two positive sizes",
                     quote(weights.key), format_shape(block));
  }
  Shape block_counts = weights.shape;
  block_counts[ndim - 2] = ceil_div(block_counts[ndim - 2], block[0]);
  block_counts[ndim - 1] = ceil_div(block_counts[ndim - 1], block[1]);
  const DType scale_type = scales.dtype == DType::uint8 ? DType::float8_e8m0fnu : scales.dtype;
  const bool is_scale_type = scale_type == DType::float8_e8m0fnu ||
                             (is_castable(scale_type) && scale_type != DType::float64);
  if (!scales.is_tensor || !is_scale_type || scales.shape != block_counts) {
    throw_cannot_run(
        "{} cannot be dequantised: in blocks of {} it needs {} scales of float32, bfloat16, "
        "float16 or float8_e8m0fnu, but {} is {}",
        quote(weights.key), format_shape(block), format_shape(block_counts), quote(scales.key),
        describe_entry(scales));
  }
  Entry entry = successor_of(weights, dtype, weights.shape);
  const ScaledBlocks::Types types{.weights = weights.dtype, .scales = scale_type, .result = dtype};
  ComputedRecord record{.dtype = dtype,
                        .shape = entry.shape,
                        .inputs = both_inputs(std::move(weights), std::move(scales)),
                        .computation = std::make_shared<ScaledBlocks>(types, std::move(block))};
  return viewing(builder, std::move(entry), std::move(record));
}

Entry dequantized_mxfp4(StateDictBuilder& builder, Entry blocks, Entry scales, DType dtype) {
  require_dequantizable_to(blocks, dtype);
  if (blocks.dtype != DType::uint8 || blocks.shape.size() < 2 ||
      blocks.shape.back() != Mxfp4Decoder::kGroupBytes) {
    throw_cannot_run("{} cannot be dequantised: it is {}, and not uint8 in groups of {} bytes",
                     quote(blocks.key), describe_entry(blocks), +Mxfp4Decoder::kGroupBytes);
  }
  const Shape groups(blocks.shape.begin(), blocks.shape.end() - 1);
  if (!scales.is_tensor || scales.dtype != DType::uint8 || scales.shape != groups) {
    throw_cannot_run("{} cannot be dequantised: it needs {} scales of uint8, but {} is {}",
                     quote(blocks.key), format_shape(groups), quote(scales.key),
                     describe_entry(scales));
  }
  Shape shape = groups;
  shape.back() *= Mxfp4Decoder::kGroupElements;
  Entry entry = successor_of(blocks, dtype, std::move(shape));
  ComputedRecord record{.dtype = dtype,
                        .shape = groups,
                        .inputs = both_inputs(std::move(blocks), std::move(scales)),
                        .computation = std::make_shared<Mxfp4Groups>(dtype)};
  record.shape.push_back(Mxfp4Decoder::kGroupElements);
  return viewing(builder, std::move(entry), std::move(record));
}

Entry zeros(StateDictBuilder& builder, EntryInfo info) {
  ComputedRecord record{.dtype = info.dtype,
                        .shape = info.shape,
                        .computation = std::make_shared<ZeroElements>(info.dtype)};
  return viewing(builder, Entry(std::move(info)), std::move(record));
}

}  // namespace shardkit
