#include "cli/get/list_writer.hpp"

#include "cli/json_output.hpp"
#include "lib/base/json.hpp"
#include "lib/base/text.hpp"

namespace shardkit::cli {

ListWriter::ListWriter(DType dtype, Shape shape, bool json)
    : dtype_(dtype), shape_(std::move(shape)), json_(json) {}

std::string ListWriter::add(std::span<const std::byte> elements) {
  const auto width = static_cast<size_t>(element_bytes(dtype_));
  std::string out;
  for (size_t at = 0; at < elements.size(); at += width) {
    const std::span<const std::byte> element = elements.subspan(at, width);
    if (written_ > 0) out += separator();
    out.append(shape_.size() - depth_, '[');
    out += json_ ? element_json(element) : element_text(dtype_, element);
    ++written_;
    depth_ = unfinished_lists();
    out.append(shape_.size() - depth_, ']');
  }
  return out;
}

std::string ListWriter::separator() const {
  if (json_) return ",";
  const bool is_within_row = depth_ == shape_.size();
  return is_within_row ? ", " : ",\n" + std::string(depth_, ' ');
}

size_t ListWriter::unfinished_lists() const {
  int64_t elements_in_list = 1;
  for (size_t depth = shape_.size(); depth > 0; --depth) {
    elements_in_list *= shape_[depth - 1];
    if (written_ % elements_in_list != 0) return depth;
  }
  return 0;
}

std::string ListWriter::element_json(std::span<const std::byte> element) {
  // Lower case turns Python's True and False into JSON's.
  if (!is_floating(dtype_)) return lower_case(element_text(dtype_, element));
  decode_elements(dtype_, element, numbers_);
  return dump_json(numbers_.size() == 1
                       ? number_json(numbers_[0])
                       : Json::array({number_json(numbers_[0]), number_json(numbers_[1])}));
}

}  // namespace shardkit::cli
