#include "lib/read/previews.hpp"

#include "lib/base/limits.hpp"
#include "lib/numeric/element_values.hpp"
#include "lib/read/header_batches.hpp"
#include "lib/read/storage_layouts.hpp"

namespace shardkit {
namespace {

bool has_small_value(const StateDict& state_dict, const Entry& entry) {
  constexpr int64_t kSmallRecord = 8 * kKiB;
  if (entry.unusable() || !entry.shape.empty() || entry.chunks().size() != 1) return false;
  const Chunk& chunk = entry.chunks()[0];
  return state_dict.can_read(chunk.record) &&
         (entry.is_tensor || state_dict.stored_bytes(chunk) <= kSmallRecord);
}

std::optional<std::string> preview(BoxReader& reader, const Entry& entry, size_t most_bytes) {
  const ChunkRef chunk{&entry, 0};
  std::optional<std::string> text;
  // A damaged value is simply not shown. It is for validate to say what is wrong.
  refusal_of([&] {
    if (!entry.is_tensor) {
      RecordReader& records = reader.records();
      text = records.parser_of(chunk).value_as_text(*read_whole_record(records, chunk),
                                                    entry.stored_key(), most_bytes);
      return;
    }
    std::string element(element_bytes(entry.dtype), '\0');
    reader.read(chunk, {}, element.data());
    reader.finish();
    text = format_element(entry.dtype, element.data());
  });
  return text;
}

std::optional<std::string> subclass_of(RecordReader& reader, ChunkRef chunk) {
  TensorHeader header;
  // As with a preview, it is for validate to say what is wrong.
  if (refusal_of([&] { header = reader.peek_header(chunk); })) return std::nullopt;
  if (!header.foreign_type.empty()) return std::move(header.foreign_type);
  if (!header.unwrapped) return std::nullopt;
  return header.wrapper_type.empty() ? "wrapper subclass" : header.wrapper_type;
}

}  // namespace

std::vector<std::optional<std::string>> find_subclasses(const StateDict& state_dict,
                                                        const Runtime& runtime) {
  std::vector<std::optional<std::string>> subclasses(state_dict.entries().size());
  if (!state_dict.has_data()) return subclasses;
  std::vector<ChunkRef> chunks;
  for (const Entry& entry : state_dict.entries()) {
    if (const auto chunk = first_stored_chunk(state_dict, entry)) chunks.push_back(*chunk);
  }
  Source source(state_dict, runtime);
  visit_headers(source, chunks, [&](BoxReader& reader, size_t i) {
    subclasses[state_dict.position_of(*chunks[i].entry)] = subclass_of(reader.records(), chunks[i]);
  });
  return subclasses;
}

std::vector<std::optional<std::string>> preview_values(const StateDict& state_dict,
                                                       std::span<const Entry* const> entries,
                                                       size_t most_bytes, const Runtime& runtime) {
  std::vector<std::optional<std::string>> values(entries.size());
  std::vector<size_t> small;
  std::vector<ChunkRef> chunks;
  for (size_t i = 0; i < entries.size(); ++i) {
    if (!has_small_value(state_dict, *entries[i])) continue;
    small.push_back(i);
    chunks.push_back({entries[i], 0});
  }
  if (small.empty()) return values;
  Source source(state_dict, runtime);
  visit_headers(source, chunks, [&](BoxReader& reader, size_t i) {
    values[small[i]] = preview(reader, *chunks[i].entry, most_bytes);
  });
  return values;
}

std::optional<std::string> value_as_text(const StateDict& state_dict, std::string_view key,
                                         const Runtime& runtime) {
  constexpr size_t kMostBytes = 64;
  const Entry* entry = state_dict.find(key);
  if (entry == nullptr) return std::nullopt;
  return preview_values(state_dict, {&entry, 1}, kMostBytes, runtime)[0];
}

}  // namespace shardkit
