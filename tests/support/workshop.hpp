/// Random stored and computed tensors in memory, each with a plain model of its elements.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <numeric>
#include <random>

#include "lib/geometry/strided.hpp"
#include "lib/numeric/cast.hpp"
#include "lib/numeric/element_values.hpp"
#include "lib/transform/computed.hpp"
#include "tests/support/helpers.hpp"

namespace shardkit::testing {

inline constexpr std::array kWideFloats{DType::bfloat16, DType::float16, DType::float32,
                                        DType::float64};
inline constexpr std::array kSignedFloat8s{DType::float8_e4m3fn, DType::float8_e5m2,
                                           DType::float8_e4m3fnuz, DType::float8_e5m2fnuz};

class MeteredFile final : public Readable {
 public:
  explicit MeteredFile(std::string content) : bytes(std::move(content)) {}
  [[nodiscard]] int64_t size() const override { return std::ssize(bytes); }

  std::string bytes;
  mutable std::atomic<int64_t> read_bytes = 0;
  mutable std::atomic<int64_t> requests = 0;

 private:
  void read_within(int64_t offset, std::span<char> into) const override {
    bytes.copy(into.data(), into.size(), offset);
    read_bytes += std::ssize(into);
    ++requests;
  }
};

/// An entry, and the elements that it should have, row by row.
struct Modelled {
  Entry entry;
  std::string elements;

  [[nodiscard]] std::string_view at(const Shape& cell) const {
    const int64_t width = element_bytes(entry.dtype);
    const int64_t index = offset_in(whole_box(entry.shape), row_major_strides(entry.shape), cell);
    return std::string_view(elements).substr(index * width, width);
  }
  [[nodiscard]] double number_at(const Shape& cell) const {
    std::vector<double> numbers;
    decode_numbers(entry.dtype, at(cell), numbers);
    return numbers[0];
  }
  [[nodiscard]] std::string elements_in(BoxView box) const {
    std::string some;
    for_each_cell(box, [&](const Shape& cell) { some += at(cell); });
    return some;
  }
};

inline std::string rounded_to(DType dtype, double number) {
  std::string exact;
  append(exact, number);
  if (dtype == DType::float64) return exact;
  std::string element(element_bytes(dtype), '\0');
  cast_elements(DType::float64, exact, dtype, element.data());
  return element;
}

/// Builds a state dict in memory. Each stored record has a CRC, and is a file named by its number.
class Workshop {
 public:
  explicit Workshop(int seed = 0) : random_(seed) {}

  int64_t below(int64_t limit) { return static_cast<int64_t>(random_() % limit); }

  /// Any bits, but that a float is finite.
  std::string noise(DType dtype, int64_t count) {
    std::string bytes(count * element_bytes(dtype), '\0');
    const uint32_t mask = is_floating(dtype) ? 0xb7 : 0xff;
    for (char& byte : bytes) byte = static_cast<char>(random_() & mask);
    if (is_floating(dtype)) std::ranges::replace(bytes, '\x80', '\1');
    return bytes;
  }

  Chunk chunk_of(std::string bytes, const View& view) {
    const std::string name = std::to_string(files.size());
    const auto file = files.emplace_back(std::make_shared<MeteredFile>(std::move(bytes)));
    return {.record = builder.add_record({.stored = {0, file->size()},
                                          .file = builder.add_file({.name = name, .content = file}),
                                          .crc = crc_of(file->bytes),
                                          .bare = true}),
            .view = builder.add_view(view)};
  }

  /// One row-major chunk.
  Entry stored(const std::string& key, DType dtype, const Shape& shape, std::string elements = {}) {
    if (elements.empty()) elements = noise(dtype, volume(shape));
    Entry entry({.key = key, .dtype = dtype, .shape = shape});
    entry.add_chunk(whole_box(shape),
                    chunk_of(std::move(elements), {.strides = row_major_strides(shape)}));
    return entry;
  }

  /// Cut at random, each chunk with its dims in any order and perhaps with gaps.
  Modelled sharded(DType dtype, const Shape& shape) {
    Modelled tensor{Entry({.key = "input", .dtype = dtype, .shape = shape}),
                    noise(dtype, volume(shape))};
    for (const Box& box : random_cuts(shape)) {
      const View view{.offset = below(3), .strides = random_strides(box.sizes)};
      const int64_t width = element_bytes(dtype);
      std::string bytes =
          noise(dtype, view.offset + strided_span(box.sizes, view.strides).value_or(0));
      for_each_cell(box, [&](const Shape& cell) {
        const int64_t index = view.offset + offset_in(box, view.strides, cell);
        bytes.replace(index * width, width, tensor.at(cell));
      });
      tensor.entry.add_chunk(box, chunk_of(std::move(bytes), view));
    }
    return tensor;
  }

  /// Another view of the record that `whole` is all of.
  Entry viewed(const Entry& whole, const std::string& key, const Shape& shape, const View& view) {
    Entry entry({.key = key, .dtype = whole.dtype, .shape = shape});
    entry.add_chunk(whole_box(shape),
                    {.record = whole.chunks()[0].record, .view = builder.add_view(view)});
    return entry;
  }

  /// Some chunks that each show any part of the record that `whole` is all of.
  Modelled random_view(const Modelled& whole) {
    const int64_t count = volume(whole.entry.shape);
    const int64_t width = element_bytes(whole.entry.dtype);
    Shape shape(below(4));
    for (int64_t& size : shape) size = 1 + below(shape.size() == 1 ? count : 9);
    Modelled tensor{Entry({.key = "view", .dtype = whole.entry.dtype, .shape = shape}),
                    std::string(volume(shape) * width, '\0')};
    const Shape natural = row_major_strides(whole.entry.shape);
    for (const Box& box : random_cuts(shape)) {
      View view;
      for (size_t dim = 0; dim < shape.size(); ++dim) {
        const int64_t of_a_dim = natural.empty() ? 1 : natural[below(std::ssize(natural))];
        view.strides.push_back(below(4) == 0 ? below(40) : of_a_dim * (1 + below(2)));
      }
      while (strided_span(box.sizes, view.strides) > count) {
        view.strides[below(std::ssize(shape))] /= 2;
      }
      view.offset = below(count + 1 - strided_span(box.sizes, view.strides).value_or(0));
      for_each_cell(box, [&](const Shape& cell) {
        const int64_t to = offset_in(whole_box(shape), row_major_strides(shape), cell);
        const int64_t from = view.offset + offset_in(box, view.strides, cell);
        tensor.elements.replace(to * width, width, whole.elements, from * width, width);
      });
      tensor.entry.add_chunk(
          box, {.record = whole.entry.chunks()[0].record, .view = builder.add_view(view)});
    }
    return tensor;
  }

  Modelled random_reshape(const Modelled& input) {
    Shape shape;
    for (int64_t left = volume(input.entry.shape); left > 1; left /= shape.back()) {
      shape.push_back(shape.size() == 3 ? left : std::gcd(left, 1 + below(24)));
    }
    return {reshaped(builder, input.entry, shape), input.elements};
  }

  Modelled random_blocks() {
    Shape shape(below(2), 1 + below(3));
    const Shape block{1 + below(7), 1 + below(9)};
    Shape counts = shape;
    for (const int64_t size : block) {
      shape.push_back(1 + below(24));
      counts.push_back(ceil_div(shape.back(), size));
    }
    const std::array scale_types{DType::float32, DType::bfloat16, DType::float8_e8m0fnu};
    const Modelled weights = sharded(kSignedFloat8s.at(below(4)), shape);
    const Modelled scales = sharded(scale_types.at(below(3)), counts);
    const DType dtype = kWideFloats.at(below(4));
    Modelled tensor{dequantized_blocks(builder, weights.entry, scales.entry, block, dtype), ""};
    for_each_cell(whole_box(shape), [&](const Shape& cell) {
      Shape of_scale = cell;
      of_scale[cell.size() - 2] /= block[0];
      of_scale[cell.size() - 1] /= block[1];
      tensor.elements += rounded_to(dtype, static_cast<float>(weights.number_at(cell)) *
                                               static_cast<float>(scales.number_at(of_scale)));
    });
    return tensor;
  }

  Modelled random_mxfp4() {
    constexpr std::array kMagnitudes{0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0};
    Shape shape(1 + below(3));
    for (int64_t& size : shape) size = 1 + below(4);
    const Modelled scales = sharded(DType::uint8, shape);
    shape.push_back(16);
    const Modelled blocks = sharded(DType::uint8, shape);
    const DType dtype = kWideFloats.at(below(4));
    Modelled tensor{dequantized_mxfp4(builder, blocks.entry, scales.entry, dtype), ""};
    for (size_t i = 0; i < 2 * blocks.elements.size(); ++i) {
      const int code = static_cast<std::uint8_t>(blocks.elements[i / 2]) >> (i % 2 * 4) & 15;
      const int scale = static_cast<std::uint8_t>(scales.elements[i / 32]);
      const double magnitude = std::ldexp(kMagnitudes.at(code % 8), scale - 127);
      tensor.elements += rounded_to(dtype, code < 8 ? magnitude : -magnitude);
    }
    return tensor;
  }

  /// Adds a computed tensor, nested up to three deep, and two views of it.
  std::vector<Modelled> add_random_tensors() {
    const int64_t kind = below(3);
    Modelled whole = kind == 0   ? random_blocks()
                     : kind == 1 ? random_mxfp4()
                                 : random_reshape(sharded(DType::int16, {3, 1 + below(9), 8, 2}));
    for (int64_t level = below(3); level > 0; --level) whole = random_reshape(random_view(whole));
    std::vector<Modelled> tensors{whole, random_view(whole), random_view(whole)};
    for (size_t i = 0; i < tensors.size(); ++i) {
      tensors[i].entry.rename("t" + std::to_string(i), {});
      builder.add_entry(tensors[i].entry);
    }
    return tensors;
  }

  [[nodiscard]] StateDict with(const std::vector<Entry>& entries = {}) const {
    StateDictBuilder copy = builder;
    for (const Entry& entry : entries) copy.add_entry(entry);
    return std::move(copy).finish();
  }

  /// What has been read since the last call, in passes over all files.
  double take_passes() {
    int64_t read_bytes = 0;
    int64_t stored_bytes = 0;
    requests = 0;
    for (const std::shared_ptr<MeteredFile>& file : files) {
      read_bytes += file->read_bytes.exchange(0);
      requests += file->requests.exchange(0);
      stored_bytes += file->size();
    }
    return static_cast<double>(read_bytes) / static_cast<double>(stored_bytes);
  }

  StateDictBuilder builder{origin_in_memory()};
  std::vector<std::shared_ptr<MeteredFile>> files;
  int64_t requests = 0;  ///< The requests of the last take_passes().

 private:
  std::vector<Box> random_cuts(const Shape& shape) {
    std::vector<Box> boxes{whole_box(shape)};
    for (int64_t cuts = shape.empty() ? 0 : below(5); cuts > 0; --cuts) {
      Box& box = boxes[below(std::ssize(boxes))];
      const int64_t dim = below(std::ssize(shape));
      if (box.sizes[dim] == 1) continue;
      Box rest = box;
      box.sizes[dim] = 1 + below(box.sizes[dim] - 1);
      rest.offsets[dim] += box.sizes[dim];
      rest.sizes[dim] -= box.sizes[dim];
      boxes.push_back(std::move(rest));
    }
    return boxes;
  }

  Shape random_strides(const Shape& sizes) {
    std::vector<size_t> innermost_first(sizes.size());
    std::iota(innermost_first.rbegin(), innermost_first.rend(), 0);
    if (below(2) == 0) std::shuffle(innermost_first.begin(), innermost_first.end(), random_);
    Shape strides(sizes.size());
    int64_t stride = 1;
    for (const size_t dim : innermost_first) {
      strides[dim] = stride;
      stride = stride * sizes[dim] + (below(4) == 0 ? below(5) : 0);
    }
    return strides;
  }

  std::mt19937 random_;
};

}  // namespace shardkit::testing
