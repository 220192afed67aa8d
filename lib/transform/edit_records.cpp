#include "lib/transform/edit_records.hpp"

#include <algorithm>

#include "lib/base/text.hpp"
#include "lib/format/wrappers.hpp"
#include "lib/numeric/dtype.hpp"
#include "lib/read/record_reader.hpp"
#include "lib/state_dict/builder.hpp"

namespace shardkit {
namespace {

std::shared_ptr<const Readable> edited_record(RecordReader& reader, ChunkRef chunk,
                                              const EditRecord& edit) {
  const Source& source = reader.source();
  const bool is_compressed = source.state_dict().record(chunk.chunk().record).codec != Codec::none;
  const Budget& budget = source.budget();
  const std::shared_ptr<const Readable> record =
      reader.plain(chunk, is_compressed ? budget.band_bytes : budget.request_bytes / 16);
  std::shared_ptr<const Readable> edited = edit(*chunk.entry, reader.parser_of(chunk), record);
  // A record that was unpacked into scratch space would not outlive the reader.
  if (edited && is_compressed && record->memory() == nullptr) {
    throw_cannot_run(
        "the key flags change the record of {}, which is compressed and too large to hold; write "
        "an uncompressed copy first, and give them for that",
        quote(chunk.entry->key));
  }
  reader.drop_scratch();
  return edited;
}

}  // namespace

std::optional<StateDict> edit_records(Source& source, std::span<const Entry* const> entries,
                                      const EditRecord& edit) {
  const StateDict& state_dict = source.state_dict();
  std::vector<ChunkRef> chunks;
  for (const Entry* entry : entries) {
    for_each_copy(*entry, [&](ChunkRef chunk) {
      const uint32_t record = chunk.chunk().record;
      if (!entry->unusable() && state_dict.can_read(record) && !state_dict.record(record).bare) {
        chunks.push_back(chunk);
      }
    });
  }
  std::vector<std::shared_ptr<const Readable>> edited(chunks.size());
  PerWorker<RecordReader> readers(source.budget().workers);
  parallel_for(chunks.size(), source.budget().workers, [&](int worker, size_t i) {
    source.runtime().check_cancelled();
    edited[i] = with_file_context(state_dict, chunks[i], [&] {
      return edited_record(readers.get(worker, source), chunks[i], edit);
    });
  });
  if (std::ranges::all_of(edited, [](const auto& record) { return !record; })) return std::nullopt;

  StateDictBuilder builder = StateDictBuilder::sharing_storage_of(state_dict);
  builder.keep_findings_of(state_dict);
  std::vector<Entry> all(state_dict.entries().begin(), state_dict.entries().end());
  for (size_t i = 0; i < chunks.size(); ++i) {
    if (!edited[i]) continue;
    Chunk chunk = chunks[i].chunk();
    const DataFile& old = state_dict.file_of(chunk);
    const uint32_t file =
        builder.add_file({.name = old.name, .content = edited[i], .synthetic = true}, old.origin);
    chunk.record = builder.add_record({.stored = {0, edited[i]->size()}, .file = file});
    all[state_dict.position_of(*chunks[i].entry)].place_copy(chunks[i].copy, chunk);
  }
  builder.add_entries(std::move(all));
  return std::move(builder).finish();
}

std::optional<StateDict> blank_unviewed(Source& source) {
  std::vector<const Entry*> whole;
  for (const Entry& entry : source.state_dict().entries()) {
    if (!entry.is_tensor || is_quantized(entry.dtype) || needs_its_records(source, entry)) {
      whole.push_back(&entry);
    }
  }
  return edit_records(source, whole, [](const Entry&, RecordParser& parser, const auto& record) {
    return parser.with_unviewed_blanked(record);
  });
}

}  // namespace shardkit
