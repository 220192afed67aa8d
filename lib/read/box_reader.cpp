#include "lib/read/box_reader.hpp"

#include "lib/geometry/strided.hpp"
#include "lib/numeric/decode.hpp"
#include "lib/text/format.hpp"

namespace shardkit {

/// A part of one chunk on its way into a box.
struct BoxReader::Gather {
  OpenTensor& tensor;
  uint32_t record;
  View view;
  DType dtype;
  Shape sizes;  ///< Of what is left to do; halved and restored as the work divides.
  Shape to_strides;
  bool checks_crc;
};

namespace {

bool holds_last_element(BoxView box, BoxView chunk) {
  for (size_t dim = 0; dim < box.ndim(); ++dim) {
    if (box.end(dim) < chunk.end(dim)) return false;
  }
  return true;
}

int64_t count_contiguous_runs(Dims sizes, Dims strides) {
  int64_t run = 1;
  for (const size_t dim : dims_by_stride(strides)) {
    if (strides[dim] == run) run *= sizes[dim];
  }
  return volume(sizes) / run;
}

}  // namespace

std::vector<uint32_t> BoxReader::chunks_crossing(const Entry& entry, BoxView box) {
  if (indexed_entry_ != &entry) {
    index_.emplace(entry.boxes());
    indexed_entry_ = &entry;
  }
  std::vector<uint32_t> chunks = index_->find(box);
  // The search also finds an empty chunk that lies inside the box, and that may have no record.
  std::erase_if(chunks, [&](uint32_t chunk) { return entry.boxes()[chunk].empty(); });
  return chunks;
}

void BoxReader::list_small_records(const Entry& entry, BoxView box,
                                   std::vector<uint32_t>& records) {
  const int64_t small_bytes = 2 * source_.budget().request_bytes;
  for (const uint32_t index : chunks_crossing(entry, box)) {
    const Chunk& chunk = entry.chunks()[index];
    if (source_.checkpoint().stored_bytes(chunk) <= small_bytes &&
        contains(box, entry.boxes()[index])) {
      records.push_back(chunk.record);
    }
  }
}

void BoxReader::read(const Entry& entry, BoxView box, char* out) {
  for (const uint32_t index : chunks_crossing(entry, box)) read({&entry, index}, box, out);
}

BoxReader::Open& BoxReader::open(ChunkRef chunk) {
  // A quarter of the memory for streams stays free, for unpacking the records that find no room.
  const int64_t room = source_.budget().stream_bytes * 3 / 4 - open_bytes_;
  const auto [found, is_new] = open_.try_emplace(chunk.chunk().record, records_, chunk, room);
  if (is_new) open_bytes_ += found->second.charged_bytes;
  if (const std::string& type = found->second.tensor.header().foreign_type; !type.empty()) {
    throw_cannot_run("the values of {} cannot be read: it is a {}", quote(chunk.entry->key),
                     printable(type));
  }
  return found->second;
}

void BoxReader::read(ChunkRef chunk, BoxView box, char* out) {
  Box part = intersection(chunk.box(), box);
  if (BoxView(part).empty()) return;
  blaming(source_.checkpoint(), chunk, [&] {
    Open& record = open(chunk);
    const Chunk& where = chunk.chunk();
    const DType dtype = chunk.entry->dtype;
    Gather job{.tensor = record.tensor,
               .record = where.record,
               .view = source_.checkpoint().view_of(where, record.tensor.header()),
               .dtype = dtype,
               .sizes = std::move(part.sizes),
               .to_strides = row_major_strides(box.sizes())};
    if (chunk.has_own_view()) {
      require_view_fits(job.view, chunk.box().sizes(), dtype,
                        record.tensor.header().data.bytes.length);
    }
    job.checks_crc = record.tensor.checked_by_caller() && !source_.is_shared(where.record) &&
                     is_dense(chunk.box().sizes(), job.view.strides);
    gather(job, job.view.offset + offset_in(chunk.box(), job.view.strides, part.offsets),
           out + offset_in(box, job.to_strides, part.offsets) * element_bytes(dtype));

    if (!source_.is_shared(where.record) && holds_last_element(box, chunk.box())) {
      record.tensor.finish();
      open_bytes_ -= record.charged_bytes;
      open_.erase(where.record);
    }
  });
}

void BoxReader::gather(Gather& job, int64_t from_element, char* to) {
  const Shape& strides = job.view.strides;
  const int64_t width = element_bytes(job.dtype);
  const int64_t count = volume(job.sizes);
  if (is_row_major(job.sizes, strides) && is_row_major(job.sizes, job.to_strides)) {
    fetch(job, from_element, {to, static_cast<size_t>(count * width)},
          {.exact = true, .in_place = true});
    return;
  }

  // Reading through a short gap is cheaper than making another request.
  const Budget& budget = source_.budget();
  const int64_t span = strided_span(job.sizes, strides).value();
  const int64_t gap_bytes = (span - count) * width;
  if (span * width <= budget.tile_bytes / 2 &&
      (gap_bytes <= 0 ||
       gap_bytes / count_contiguous_runs(job.sizes, strides) <= budget.request_bytes / 16)) {
    const std::span<char> staged = strided_.get(budget.tile_bytes / 2).first(span * width);
    fetch(job, from_element, staged, {.exact = span == count});
    copy_strided(to, job.to_strides, staged.data(), strides, job.sizes, width);
    return;
  }

  // Halve the dim with the largest stride, and gather each half by itself.
  size_t dim = 0;
  for (size_t other = 1; other < strides.size(); ++other) {
    if (job.sizes[other] > 1 && (job.sizes[dim] == 1 || strides[other] > strides[dim])) dim = other;
  }
  const int64_t size = job.sizes[dim];
  job.sizes[dim] = size / 2;
  gather(job, from_element, to);
  job.sizes[dim] = size - size / 2;
  gather(job, from_element + size / 2 * strides[dim], to + size / 2 * job.to_strides[dim] * width);
  job.sizes[dim] = size;
}

void BoxReader::fetch(Gather& job, int64_t from_element, std::span<char> into,
                      FetchOptions options) {
  const int64_t offset = from_element * element_bytes(job.dtype);
  const bool flips_signs = job.view.conjugate || job.view.negate;
  job.tensor.read(offset, into);
  if (job.checks_crc && options.exact) {
    const uint32_t crc =
        options.in_place && !flips_signs ? known_crcs_.learn(view_of(into)) : crc_of(view_of(into));
    source_.note_read(job.record, job.tensor.header().data, {offset, std::ssize(into)}, crc);
  }
  if (flips_signs) apply_signs(job.dtype, into, job.view.conjugate, job.view.negate);
}

void BoxReader::finish() {
  for (auto& item : open_) {
    blaming(source_.checkpoint(), item.second.chunk, [&] { item.second.tensor.finish(); });
  }
  open_.clear();
  open_bytes_ = 0;
  records_.drop_scratch();
}

}  // namespace shardkit
