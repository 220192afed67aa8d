#pragma once

#include <string>
#include <vector>

#include "shardkit/types.hpp"

namespace shardkit::cli {

/// The elements that --slice selects.
struct Selection {
  Box box;
  /// The dims that the result keeps. A dim that a single index picks from is dropped.
  std::vector<size_t> dims;

  [[nodiscard]] Shape shape() const {
    Shape sizes;
    for (const size_t dim : dims) sizes.push_back(box.sizes[dim]);
    return sizes;
  }
};

/// Parses a slice as Python does, but without steps: ranges are clipped, and negative numbers count
/// from the end.
[[nodiscard]] Selection parse_slice(std::string text, const Shape& shape);

}  // namespace shardkit::cli
