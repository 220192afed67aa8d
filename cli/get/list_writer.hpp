#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "shardkit/types.hpp"

namespace shardkit::cli {

/// Turns a stream of a tensor's elements into the text of nested lists, such as "[[1, 2], [3, 4]]".
class ListWriter {
 public:
  ListWriter(DType dtype, Shape shape, bool json);

  /// Returns the text of these elements, which continues the text that the last call returned.
  [[nodiscard]] std::string add(std::span<const std::byte> elements);
  [[nodiscard]] std::string finish() const { return written_ == 0 ? "[]" : ""; }

 private:
  [[nodiscard]] std::string separator() const;
  /// How many lists stay open after the elements so far.
  [[nodiscard]] size_t unfinished_lists() const;
  std::string element_json(std::span<const std::byte> element);

  DType dtype_;
  Shape shape_;
  bool json_;
  int64_t written_ = 0;
  size_t depth_ = 0;  ///< The lists that are open.
  std::vector<double> numbers_;
};

}  // namespace shardkit::cli
