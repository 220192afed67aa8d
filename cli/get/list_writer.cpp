#include "cli/get/list_writer.hpp"

#include "cli/json_output.hpp"
#include "lib/numeric/decode.hpp"
#include "lib/support/json.hpp"
#include "lib/text/format.hpp"

namespace shardkit::cli {

ListWriter::ListWriter(DType dtype, Shape shape, bool json)
    : dtype_(dtype), shape_(std::move(shape)), json_(json) {}

std::string ListWriter::add(std::string_view elements) {
  std::string out;
  for (size_t at = 0; at < elements.size(); at += element_bytes(dtype_)) {
    if (written_ > 0) {
      out += json_ ? "," : depth_ == shape_.size() ? ", " : ",\n" + std::string(depth_, ' ');
    }
    out.append(shape_.size() - depth_, '[')
        .append(json_ ? element_json(&elements[at]) : format_element(dtype_, &elements[at]));
    ++written_;
    depth_ = shape_.size();
    for (int64_t run = 1; depth_ > 0 && written_ % (run *= shape_[depth_ - 1]) == 0; --depth_) {
      out += ']';
    }
  }
  return out;
}

std::string ListWriter::element_json(const char* element) {
  if (!is_floating(dtype_)) return lower_case(format_element(dtype_, element));
  decode_numbers(dtype_, {element, static_cast<size_t>(element_bytes(dtype_))}, numbers_);
  return dump_json(numbers_.size() == 1
                       ? number_json(numbers_[0])
                       : Json::array({number_json(numbers_[0]), number_json(numbers_[1])}));
}

}  // namespace shardkit::cli
