/// The mean of several steps.
#pragma once

#include <string>
#include <vector>

#include "shardkit/convert.hpp"

namespace shardkit {

struct AverageOptions {
  /// One for each source, or none for equal weights. They are not negative, and are divided by
  /// their sum.
  std::vector<double> weights;
  /// Each source is opened with these.
  OpenOptions open;
  /// Without a format, the output has that of the last source where it can.
  ConvertOptions write;
};

/// Writes the weighted mean of the sources' floating tensors, which is summed in float64 and
/// rounded once. Integers, scalars, objects, dtypes, side files and the layout are the last
/// source's. The sources must have the same keys and shapes. Of a step, it takes the part that
/// open_weights() gives. The target is treated as by convert().
ConvertReport average(const std::vector<std::string>& sources, const std::string& target,
                      const AverageOptions& options = {}, const Resources& resources = {});

}  // namespace shardkit
