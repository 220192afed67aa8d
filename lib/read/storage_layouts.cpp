#include "lib/read/storage_layouts.hpp"

#include "lib/base/limits.hpp"
#include "lib/base/text.hpp"
#include "lib/geometry/strided.hpp"
#include "lib/read/computed_reader.hpp"
#include "lib/read/header_batches.hpp"

namespace shardkit {
namespace {

StorageLayout layout_of_chunk(RecordReader& reader, ChunkRef chunk) {
  const StateDict& state_dict = reader.source().state_dict();
  const TensorHeader header =
      with_file_context(state_dict, chunk, [&] { return reader.peek_header(chunk); });
  StorageLayout layout{.strides = state_dict.view_of(chunk.chunk(), header).strides,
                       .quantization = header.quantization,
                       .wrapper_type = header.wrapper_type,
                       .foreign_type = header.foreign_type};
  const ComputedRecord* computed = state_dict.computed(chunk.chunk().record);
  if (computed == nullptr || chunk.box().empty()) return layout;
  const StorageLayout of_record = layout_of_computed(reader, *computed);
  if (layout.wrapper_type.empty()) layout.wrapper_type = of_record.wrapper_type;
  for (int64_t& stride : layout.strides) {
    stride = stored_distance(stride, computed->shape, of_record.strides);
  }
  return layout;
}

/// A chunk of the input whose order the reads are to follow. Blocks suit both a transposed input
/// and the others, so such a one is preferred.
std::optional<ChunkRef> leading_chunk(RecordReader& reader, const ComputedRecord& computed) {
  const StateDict& state_dict = reader.source().state_dict();
  for (const Entry& input : computed.inputs) {
    if (computed.inputs.size() < 2 || input.shape.size() < 2 || input.shape != computed.shape) {
      continue;
    }
    const std::optional<ChunkRef> chunk = first_stored_chunk(state_dict, input);
    if (chunk && is_transposed(chunk->box().sizes(), layout_of_chunk(reader, *chunk).strides)) {
      return chunk;
    }
  }
  return first_stored_chunk(state_dict, computed.inputs[0]);
}

}  // namespace

std::optional<ChunkRef> first_stored_chunk(const StateDict& state_dict, const Entry& entry) {
  if (!entry.is_tensor || entry.unusable() || entry.chunks().empty()) return std::nullopt;
  ChunkRef first{&entry, 0};
  while (first.box().empty() && first.copy + 1 < entry.chunks().size()) ++first.copy;
  if (!state_dict.can_read(first.chunk().record)) return std::nullopt;
  return first;
}

StorageLayout layout_of_computed(RecordReader& reader, const ComputedRecord& computed) {
  StorageLayout layout{.strides = row_major_strides(computed.shape)};
  if (computed.inputs.empty()) return layout;
  const std::optional<ChunkRef> first = leading_chunk(reader, computed);
  if (!first) return layout;
  StorageLayout of_input = layout_of_chunk(reader, *first);
  layout.wrapper_type = of_input.wrapper_type;
  const Dims sizes = first->box().sizes();
  if (sizes.size() != layout.strides.size() || sizes.size() != of_input.strides.size()) {
    return layout;
  }

  // Where the chunk has one index, its stride means nothing, and the next lies in another chunk.
  constexpr int64_t kAnotherChunk = limits::kTensorBytes;
  layout.strides = std::move(of_input.strides);
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    if (sizes[dim] == 1) layout.strides[dim] = kAnotherChunk + std::ssize(sizes.subspan(dim));
  }
  return layout;
}

void read_storage_layouts(Source& source, const std::set<const Entry*>& skipped) {
  const StateDict& state_dict = source.state_dict();
  std::vector<ChunkRef> chunks;
  for (const Entry& entry : state_dict.entries()) {
    const std::optional<ChunkRef> stored = first_stored_chunk(state_dict, entry);
    if (stored && !skipped.contains(&entry)) chunks.push_back(*stored);
  }
  std::vector<std::unique_ptr<StorageLayout>> layouts(state_dict.entries().size());
  visit_headers(source, chunks, [&](BoxReader& reader, size_t i) {
    layouts[state_dict.position_of(*chunks[i].entry)] =
        std::make_unique<StorageLayout>(layout_of_chunk(reader.records(), chunks[i]));
  });
  source.set_storage_layouts(std::move(layouts));
}

Finding unreadable_warning(const Source& source, const Entry& entry) {
  return make_finding(
      Code::unreadable,
      {.key = entry.key,
       .message = fmt::format("it is a {}, so its values were not looked at",
                              printable(source.storage_layout_of(entry).foreign_type))});
}

}  // namespace shardkit
