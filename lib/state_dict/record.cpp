#include "lib/state_dict/record.hpp"

#include "lib/base/text.hpp"
#include "lib/geometry/strided.hpp"

namespace shardkit {

void require_view_fits(const View& view, Dims sizes, DType dtype, int64_t data_bytes) {
  const std::optional<int64_t> count = checked_volume(sizes);
  if (!count || view.strides.size() != sizes.size()) {
    throw_damage("its sizes {} and strides {} make no tensor", format_shape(sizes),
                 format_shape(view.strides));
  }
  if (*count == 0) return;
  const std::optional<int64_t> span = strided_span(sizes, view.strides);
  if (!span || !range_within({view.offset, *span}, data_bytes / element_bytes(dtype))) {
    throw_damage("its sizes {}, strides {} and offset {} reach past its {} bytes of data",
                 format_shape(sizes), format_shape(view.strides), view.offset, data_bytes);
  }
}

}  // namespace shardkit
