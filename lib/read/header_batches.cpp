#include "lib/read/header_batches.hpp"

#include <algorithm>
#include <exception>
#include <numeric>

namespace shardkit {

void visit_headers(Source& source, std::span<const ChunkRef> chunks,
                   const std::function<void(BoxReader&, size_t position)>& visit) {
  const StateDict& state_dict = source.state_dict();
  const auto record_at = [&](size_t position) -> const Record& {
    return state_dict.record(chunks[position].chunk().record);
  };
  std::vector<uint32_t> order(chunks.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](uint32_t position) {
    return std::pair(record_at(position).file, record_at(position).stored.offset);
  });
  const auto is_small = [&](const Record& record) {
    return record.computed == kNone && record.stored.length <= source.short_gap_bytes();
  };

  std::vector<size_t> starts;
  int64_t batch_bytes = 0;
  for (size_t i = 0; i < order.size(); ++i) {
    if (i == 0 || batch_bytes > source.budget().tile_bytes - 3 * source.short_gap_bytes()) {
      starts.push_back(i);
      batch_bytes = 0;
    }
    const Record& record = record_at(order[i]);
    batch_bytes += is_small(record) ? record.stored.length : 2 * kRecordEndBytes;
    if (i == 0 || record.file != record_at(order[i - 1]).file) continue;
    const ByteRange before = record_at(order[i - 1]).stored;
    const int64_t gap_bytes = record.stored.offset - before.offset - before.length;
    if (gap_bytes > 0 && gap_bytes <= source.short_gap_bytes()) batch_bytes += gap_bytes;
  }
  starts.push_back(order.size());

  std::mutex mutex;
  std::exception_ptr failure;
  size_t failed_position = chunks.size();
  PerWorker<BoxReader> readers(source.budget().workers);
  parallel_for(starts.size() - 1, source.budget().workers, [&](int worker, size_t task) {
    source.runtime().check_cancelled();
    const auto batch = std::span(order).subspan(starts[task], starts[task + 1] - starts[task]);
    std::vector<uint32_t> small;
    std::vector<uint32_t> large;
    for (const uint32_t position : batch) {
      // A bare record has no header, so only a scalar's is of any use.
      if (record_at(position).bare && !chunks[position].entry->shape.empty()) continue;
      (is_small(record_at(position)) ? small : large).push_back(chunks[position].chunk().record);
    }
    BoxReader& reader = readers.get(worker, source);
    reader.records().read_ahead(small, large);
    for (const uint32_t position : batch) {
      try {
        visit(reader, position);
      } catch (const DamagedError&) {
        // Which damage is reported must not depend on where the batches end.
        const std::lock_guard lock(mutex);
        if (position < failed_position) failure = std::current_exception();
        failed_position = std::min<size_t>(position, failed_position);
      }
    }
  });
  if (failure) std::rethrow_exception(failure);
}

}  // namespace shardkit
