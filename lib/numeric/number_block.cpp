#include "lib/numeric/number_block.hpp"

#include "lib/numeric/cast.hpp"
#include "lib/numeric/element_values.hpp"

namespace shardkit {

bool NumberBlock::fits_floats(DType dtype) {
  const DType component = traits_of(dtype).component;
  return is_castable(component) && component != DType::float64;
}

void NumberBlock::decode(DType dtype, std::string_view elements, bool needs_doubles) {
  const DType component = traits_of(dtype).component;
  has_floats_ = !needs_doubles && fits_floats(dtype);
  if (component == (has_floats_ ? DType::float32 : DType::float64)) {
    bytes_ = elements;
  } else if (has_floats_) {
    const std::span<char> room = floats_.get(std::ssize(elements) / element_bytes(component) *
                                             element_bytes(DType::float32));
    cast_elements(component, elements, DType::float32, room.data());
    bytes_ = view_of(room);
  } else {
    decode_numbers(dtype, elements, doubles_);
    bytes_ = {reinterpret_cast<const char*>(doubles_.data()), doubles_.size() * sizeof(double)};
  }
}

}  // namespace shardkit
