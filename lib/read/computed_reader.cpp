#include "lib/read/computed_reader.hpp"

#include "lib/geometry/strided.hpp"
#include "lib/numeric/decode.hpp"
#include "lib/read/stored_forms.hpp"

namespace shardkit {

void ComputedReader::read(ChunkRef chunk, const StridedCopy& copy, char* out) {
  const uint32_t record = chunk.chunk().record;
  const ComputedRecord& computed = *records_.source().state_dict().computed(record);
  if (record != latest_record_) {
    stored_strides_ = form_of_computed(records_, computed).strides;
    latest_record_ = record;
  }
  const int64_t most_scratch = most_scratch_for(volume(copy.sizes) * element_bytes(computed.dtype));
  for_each_view_piece(copy, computed.shape, stored_strides_, [&](const ViewPiece& piece) {
    if (!is_worth_making(record, piece, most_scratch)) return false;
    make(chunk, piece, out);
    return true;
  });
}

/// A tile is sized to stay in the cache, and so should the scratch that it is made from. A larger
/// band was chosen to make the reads long, which cutting it up would undo.
int64_t ComputedReader::most_scratch_for(int64_t wanted_bytes) const {
  const int64_t tile_bytes = records_.source().budget().tile_bytes;
  return wanted_bytes > tile_bytes ? buffer_bytes() : std::min(2 * tile_bytes, buffer_bytes());
}

/// Whether the piece's grid fits the buffers, and has no long gaps that the piece does not use.
bool ComputedReader::is_worth_making(uint32_t record, const ViewPiece& piece,
                                     int64_t most_scratch) const {
  if (piece.copy.sizes.empty()) return true;
  const Source& source = records_.source();
  const ComputedRecord& computed = *source.state_dict().computed(record);
  const int64_t width = element_bytes(computed.dtype);
  const int64_t grid_bytes = volume(piece.grid.sizes) * width;
  const int64_t gap_bytes = grid_bytes - volume(piece.copy.sizes) * width;
  return grid_bytes <= buffer_bytes() &&
         computed.computation->scratch_bytes(piece.grid) <= most_scratch &&
         gap_bytes <=
             count_gaps(piece.copy.sizes, piece.strides_in_grid) * source.short_gap_bytes(record);
}

void ComputedReader::make(ChunkRef chunk, const ViewPiece& piece, char* out) {
  const StateDict& state_dict = records_.source().state_dict();
  const ComputedRecord& computed = *state_dict.computed(chunk.chunk().record);
  const StridedCopy& copy = piece.copy;
  const int64_t width = element_bytes(computed.dtype);
  const int64_t count = volume(piece.grid.sizes);
  // Each buffer is always asked for whole, so that it is allocated once.
  const auto room_in = [&](Buffer& buffer, int64_t bytes) {
    return buffer.get(std::max(bytes, buffer_bytes())).first(bytes);
  };

  char* const to = out + copy.to_offset * width;
  const bool in_place = count == volume(copy.sizes) && piece.strides_in_grid == copy.to_strides;
  const std::span<char> made =
      in_place ? std::span(to, count * width) : room_in(staged_, count * width);
  const auto read_input = [&](size_t input, const Grid& wanted, char* into) {
    read_entry_(computed.inputs.at(input), wanted, into);
  };
  const Computation& computation = *computed.computation;
  computation.fill(piece.grid, read_input, room_in(scratch_, computation.scratch_bytes(piece.grid)),
                   made.data());

  const View& view = state_dict.own_view(chunk.chunk());
  if (view.conjugate || view.negate) apply_signs(computed.dtype, made, view.conjugate, view.negate);
  if (!in_place) {
    copy_strided(to, copy.to_strides, made.data(), piece.strides_in_grid, copy.sizes, width);
  }
}

}  // namespace shardkit
