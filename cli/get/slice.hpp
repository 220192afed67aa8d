#pragma once

#include <string>
#include <vector>

#include "shardkit/types.hpp"

namespace shardkit::cli {

/// A box, and the dims of it that remain once those picked by a single index are dropped.
struct Selection {
  Box box;
  std::vector<size_t> dims;

  [[nodiscard]] Shape shape() const {
    Shape sizes;
    for (const size_t dim : dims) sizes.push_back(box.sizes[dim]);
    return sizes;
  }
};

/// As in Python, without steps: ranges are clipped, and negative numbers count from the end.
[[nodiscard]] Selection parse_slice(std::string text, const Shape& shape);

}  // namespace shardkit::cli
