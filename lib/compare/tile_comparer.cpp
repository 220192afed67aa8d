#include "lib/compare/tile_comparer.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "lib/numeric/element_values.hpp"
#include "lib/numeric/statistics.hpp"

namespace shardkit {
namespace {

/// Two 64-bit integers can differ and still round to one double, so they are subtracted first.
double integer_distance(DType a_dtype, const char* a, DType b_dtype, const char* b) {
  const auto exact = [](DType dtype, const char* element) -> long double {
    const int64_t value = decode_integer(dtype, element);
    return dtype == DType::uint64 ? static_cast<long double>(static_cast<std::uint64_t>(value))
                                  : static_cast<long double>(value);
  };
  static_assert(std::numeric_limits<long double>::digits >= 64);
  return static_cast<double>(std::abs(exact(a_dtype, a) - exact(b_dtype, b)));
}

/// |a - b|, except that a NaN equals another NaN and is infinitely far from any number.
double number_distance(double a, double b) {
  if (a == b || (std::isnan(a) && std::isnan(b))) return 0;
  return std::isnan(a - b) ? std::numeric_limits<double>::infinity() : std::abs(a - b);
}

void count_if_not_finite(double number, NonFiniteCount& count) {
  count.nans += std::isnan(number) ? 1 : 0;
  count.infinities += std::isinf(number) ? 1 : 0;
}

}  // namespace

void ValueErrors::merge(const ValueErrors& other) {
  differing += other.differing;
  absolute.consider(other.absolute);
  relative.consider(other.relative);
  change += other.change;
  in_a = {in_a.nans + other.in_a.nans, in_a.infinities + other.in_a.infinities};
  in_b = {in_b.nans + other.in_b.nans, in_b.infinities + other.in_b.infinities};
}

void TileComparer::read_ahead(std::span<const EntryPair> pairs, std::span<const Region> tiles) {
  with_path_context(b_.state_dict(), [&] {
    for (const Region& tile : tiles) reader_.announce(*pairs[tile.item].b, tile.box);
    reader_.read_ahead();
  });
}

ValueErrors TileComparer::compare(const EntryPair& pair, const Tile& tile,
                                  std::vector<uint32_t>& changed) {
  const std::span<char> other =
      buffer_.get(b_.budget().band_bytes).first(pair.b->box_bytes(tile.box));
  with_path_context(b_.state_dict(), [&] {
    reader_.known_crcs().clear();
    reader_.read(*pair.b, tile.box, other.data());
  });
  ValueErrors errors;
  const int64_t count = volume(tile.box.sizes());
  const int64_t a_width = element_bytes(pair.a->dtype);
  const int64_t b_width = element_bytes(pair.b->dtype);
  marks_.reset(count);
  for (int64_t at = 0; at < count; at += kDecodeBlock) {
    const int64_t size = std::min(kDecodeBlock, count - at);
    compare_block({.a_dtype = pair.a->dtype,
                   .b_dtype = pair.b->dtype,
                   .a = tile.elements.substr(at * a_width, size * a_width),
                   .b = view_of(other.subspan(at * b_width, size * b_width)),
                   .elements = {at, size}},
                  errors);
  }
  if (errors.differing == 0) return errors;

  for (const uint32_t chunk : reader_.chunks_crossing(*pair.b, tile.box)) {
    if (differs_within(intersection(pair.b->boxes()[chunk], tile.box), tile.box)) {
      changed.push_back(chunk);
    }
  }
  // Turn positions within the tile into positions within the tensor.
  for (WorstElement* error : {&errors.absolute, &errors.relative}) {
    error->position = offset_in(whole_box(pair.a->shape), row_major_strides(pair.a->shape),
                                position_in(tile.box, error->position));
  }
  return errors;
}

void TileComparer::finish_task() {
  with_path_context(b_.state_dict(), [&] { reader_.finish(); });
}

bool TileComparer::differs_within(BoxView part, BoxView tile) const {
  const Shape strides = row_major_strides(tile.sizes());
  const int64_t run = run_length(part, tile);
  for (int64_t done = 0, count = volume(part.sizes()); done < count; done += run) {
    const int64_t first = offset_in(tile, strides, position_in(part, done));
    if (marks_.has_any(first, run)) return true;
  }
  return false;
}

void TileComparer::compare_block(const Block& block, ValueErrors& errors) {
  const bool is_same = block.a_dtype == block.b_dtype && block.a == block.b;
  const bool needs_doubles =
      !NumberBlock::fits_floats(block.a_dtype) || !NumberBlock::fits_floats(block.b_dtype);
  a_numbers_.decode(block.a_dtype, block.a, needs_doubles);
  if (is_same) {
    const double squares = sum_of_squares(a_numbers_);
    if (std::isfinite(squares)) {
      errors.change += {.a_squares = squares, .b_squares = squares, .products = squares};
      return;
    }
  }
  b_numbers_.decode(block.b_dtype, block.b, needs_doubles);
  const Change change = change_between(a_numbers_, b_numbers_);
  const bool are_finite = std::isfinite(change.a_squares + change.b_squares);
  if (are_finite) {
    errors.change += change;
  } else {
    add_up_one_by_one(errors);
  }
  if (is_same) return;

  if (are_finite && is_floating(block.a_dtype) && std::ssize(a_numbers_) == block.elements.size) {
    measure_distances(a_numbers_, b_numbers_, tolerance_, block.elements.begin, errors, marks_);
  } else {
    compare_one_by_one(block, errors);
  }
}

void TileComparer::add_up_one_by_one(ValueErrors& errors) const {
  for (size_t i = 0; i < a_numbers_.size(); ++i) {
    const double a = a_numbers_[i];
    const double b = b_numbers_[i];
    if (std::isfinite(a) && std::isfinite(b)) {
      errors.change += {a * a, b * b, (b - a) * (b - a), a * b};
      continue;
    }
    count_if_not_finite(a, errors.in_a);
    count_if_not_finite(b, errors.in_b);
    if (number_distance(a, b) != 0) ++errors.change.non_finite;
  }
}

void TileComparer::compare_one_by_one(const Block& block, ValueErrors& errors) {
  const DTypeTraits& traits = traits_of(block.a_dtype);
  const int64_t b_width = element_bytes(block.b_dtype);
  const bool integers = !is_floating(block.a_dtype) && !is_floating(block.b_dtype);
  for (int64_t i = 0; i < block.elements.size; ++i) {
    const char* a = &block.a[i * traits.bytes];
    const char* b = &block.b[i * b_width];
    if (block.a_dtype == block.b_dtype && std::memcmp(a, b, b_width) == 0) continue;
    const auto [distance, size] = measure(i, traits.components);
    const double error = integers ? integer_distance(block.a_dtype, a, block.b_dtype, b) : distance;
    if (tolerance_ && std::isfinite(error) &&
        error <= tolerance_->absolute + tolerance_->relative * size) {
      continue;
    }
    const int64_t position = block.elements.begin + i;
    ++errors.differing;
    marks_.mark(position);
    errors.consider(error, size, position);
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
