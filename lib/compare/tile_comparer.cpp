#include "lib/compare/tile_comparer.hpp"

#include <algorithm>
#include <cmath>

#include "lib/numeric/decode.hpp"
#include "lib/read/walk.hpp"

namespace shardkit {
namespace {

/// Two 64-bit integers can differ and still round to one double, so they are subtracted first.
double integer_distance(const EntryPair& pair, const char* a, const char* b) {
  const auto exact = [](DType dtype, const char* element) -> long double {
    const int64_t value = decode_integer(dtype, element);
    return dtype == DType::uint64 ? static_cast<long double>(static_cast<std::uint64_t>(value))
                                  : static_cast<long double>(value);
  };
  static_assert(std::numeric_limits<long double>::digits >= 64);
  return static_cast<double>(std::abs(exact(pair.a->dtype, a) - exact(pair.b->dtype, b)));
}

/// |a - b|, except that a NaN equals another NaN and is infinitely far from any number.
double number_distance(double a, double b) {
  if (a == b || (std::isnan(a) && std::isnan(b))) return 0;
  return std::isnan(a - b) ? std::numeric_limits<double>::infinity() : std::abs(a - b);
}

}  // namespace

ValueErrors TileComparer::compare(const EntryPair& pair, const Tile& tile,
                                  std::vector<uint32_t>& changed) {
  const std::span<char> other =
      buffer_.get(b_.budget().band_bytes).first(pair.b->box_bytes(tile.box));
  naming_checkpoint(b_.checkpoint(), [&] {
    reader_.announce(*pair.b, tile.box);
    reader_.read_ahead();
    reader_.known_crcs().clear();
    reader_.read(*pair.b, tile.box, other.data());
  });
  ValueErrors errors;
  if (pair.a->dtype == pair.b->dtype && tile.elements == view_of(other)) return errors;

  const Shape tile_strides = row_major_strides(tile.box.sizes());
  for (const uint32_t chunk : reader_.chunks_crossing(*pair.b, tile.box)) {
    const Box part = intersection(pair.b->boxes()[chunk], tile.box);
    const int64_t before = errors.differing;
    const int64_t run = run_length(part, tile.box);
    for (int64_t done = 0, count = volume(part.sizes); done < count; done += run) {
      const int64_t first = offset_in(tile.box, tile_strides, position_in(part, done));
      for (int64_t at = first; at < first + run; at += kDecodeBlock) {
        compare_block(pair, tile, other.data(), {at, std::min(kDecodeBlock, first + run - at)},
                      errors);
      }
    }
    if (errors.differing > before) changed.push_back(chunk);
  }
  // Turn positions within the tile into positions within the tensor.
  for (WorstElement* error : {&errors.absolute, &errors.relative}) {
    error->position = offset_in(whole_box(pair.a->shape), row_major_strides(pair.a->shape),
                                position_in(tile.box, error->position));
  }
  return errors;
}

void TileComparer::finish_task() {
  naming_checkpoint(b_.checkpoint(), [&] { reader_.finish(); });
}

void TileComparer::compare_block(const EntryPair& pair, const Tile& tile, const char* other,
                                 Interval elements, ValueErrors& errors) {
  const DTypeTraits& traits = traits_of(pair.a->dtype);
  const int64_t b_width = element_bytes(pair.b->dtype);
  const std::string_view a_bytes =
      tile.elements.substr(elements.begin * traits.bytes, elements.size * traits.bytes);
  const std::string_view b_bytes(other + elements.begin * b_width, elements.size * b_width);
  const bool same_dtype = pair.a->dtype == pair.b->dtype;
  if (same_dtype && a_bytes == b_bytes) return;
  decode_numbers(pair.a->dtype, a_bytes, a_numbers_);
  decode_numbers(pair.b->dtype, b_bytes, b_numbers_);
  const bool integers = !is_floating(pair.a->dtype) && !is_floating(pair.b->dtype);
  for (int64_t i = 0; i < elements.size; ++i) {
    if (same_dtype && std::memcmp(&a_bytes[i * b_width], &b_bytes[i * b_width], b_width) == 0) {
      continue;
    }
    const auto [distance, size] = measure(i, traits.components);
    const double error =
        integers ? integer_distance(pair, &a_bytes[i * traits.bytes], &b_bytes[i * b_width])
                 : distance;
    if (tolerance_ && std::isfinite(error) &&
        error <= tolerance_->absolute + tolerance_->relative * size) {
      continue;
    }
    ++errors.differing;
    errors.absolute.consider({error, elements.begin + i});
    errors.relative.consider({error == 0 ? 0 : error / size, elements.begin + i});
  }
}

TileComparer::Measure TileComparer::measure(int64_t element, int components) const {
  Measure result;
  for (int64_t i = element * components; i < (element + 1) * components; ++i) {
    const double a = a_numbers_[i];
    const double b = b_numbers_[i];
    const double distance = number_distance(a, b);
    const double size = std::isfinite(b) ? std::abs(b) : 0;
    if (components == 1) return {distance, size};
    result = {std::hypot(result.distance, distance), std::hypot(result.size, size)};
  }
  return result;
}

}  // namespace shardkit
