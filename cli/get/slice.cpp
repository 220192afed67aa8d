#include "cli/get/slice.hpp"

#include <algorithm>

#include "cli/flags.hpp"
#include "lib/base/text.hpp"

namespace shardkit::cli {

Selection parse_slice(std::string text, const Shape& shape) {
  const std::string typed = quote(text);
  std::erase_if(text, [](char letter) { return letter == ' ' || letter == '[' || letter == ']'; });
  std::vector<std::string> ranges = text.empty() ? std::vector<std::string>() : split(text, ',');
  if (ranges.size() > shape.size()) {
    throw_usage_error("--slice {} has more dims than the shape {}", typed, format_shape(shape));
  }
  ranges.resize(shape.size(), ":");
  Selection selection{.box = {.offsets = Shape(shape.size()), .sizes = shape}};
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    const std::vector<std::string> bounds = split(ranges[dim], ':');
    const auto parse_bound = [&](const std::string& bound, std::optional<int64_t> fallback) {
      const std::optional<int64_t> number = bound.empty() ? fallback : parse_integer(bound);
      if (!number || bounds.size() > 2) {
        throw_usage_error("--slice {} is not like 0:2,:,5; steps are not supported", typed);
      }
      return *number < 0 ? *number + shape[dim] : *number;
    };
    if (bounds.size() == 1) {
      selection.box.offsets[dim] = parse_bound(bounds[0], std::nullopt);
      selection.box.sizes[dim] = 1;
      if (selection.box.offsets[dim] < 0 || selection.box.offsets[dim] >= shape[dim]) {
        throw_usage_error("--slice {}: dim {} of the shape {} has no index {}", typed, dim,
                          format_shape(shape), bounds[0]);
      }
      continue;
    }
    const int64_t begin = std::clamp<int64_t>(parse_bound(bounds[0], 0), 0, shape[dim]);
    selection.box.offsets[dim] = begin;
    selection.box.sizes[dim] =
        std::clamp(parse_bound(bounds[1], shape[dim]), begin, shape[dim]) - begin;
    selection.dims.push_back(dim);
  }
  return selection;
}

}  // namespace shardkit::cli
