#include "shardkit/elements.hpp"

#include "lib/numeric/decode.hpp"

namespace shardkit {

void decode_elements(DType dtype, std::span<const std::byte> elements,
                     std::vector<double>& numbers) {
  if (std::ssize(elements) % element_bytes(dtype) != 0) {
    throw_cannot_run("{} bytes are no whole number of {} elements", elements.size(),
                     dtype_name(dtype));
  }
  decode_numbers(dtype, {reinterpret_cast<const char*>(elements.data()), elements.size()}, numbers);
}

std::string element_text(DType dtype, std::span<const std::byte> element) {
  if (std::ssize(element) != element_bytes(dtype)) {
    throw_cannot_run("{} bytes are not one {} element", element.size(), dtype_name(dtype));
  }
  return format_element(dtype, reinterpret_cast<const char*>(element.data()));
}

}  // namespace shardkit
