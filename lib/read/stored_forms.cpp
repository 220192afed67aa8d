#include "lib/read/stored_forms.hpp"

#include "lib/read/record_reader.hpp"
#include "lib/text/format.hpp"

namespace shardkit {

std::optional<ChunkRef> first_stored_chunk(const Checkpoint& checkpoint, const Entry& entry) {
  if (!entry.is_tensor || entry.unusable() || entry.chunks().empty()) return std::nullopt;
  ChunkRef first{&entry, 0};
  while (first.box().empty() && first.copy + 1 < entry.chunks().size()) ++first.copy;
  if (!checkpoint.can_read(first.chunk().record)) return std::nullopt;
  return first;
}

void learn_forms(Source& source, const std::set<const Entry*>& skipped) {
  const Checkpoint& checkpoint = source.checkpoint();
  std::vector<StoredForm> forms(checkpoint.entries().size());
  PerWorker<RecordReader> readers(source.budget().workers);
  parallel_for(forms.size(), source.budget().workers, [&](int worker, size_t index) {
    source.runtime().check_cancelled();
    const Entry& entry = checkpoint.entries()[index];
    const std::optional<ChunkRef> stored = first_stored_chunk(checkpoint, entry);
    if (!stored || skipped.contains(&entry)) return;
    const ChunkRef first = *stored;

    RecordReader& reader = readers.get(worker, source);
    const TensorHeader header =
        blaming(checkpoint, first, [&] { return reader.peek_header(first); });
    forms[index] = {.strides = checkpoint.view_of(first.chunk(), header).strides,
                    .quantization = header.quantization,
                    .unwrapped = header.unwrapped,
                    .foreign_type = header.foreign_type};
  });
  source.set_forms(std::move(forms));
}

Finding unreadable_warning(const Source& source, const Entry& entry) {
  return make_finding(Code::unreadable,
                      {.key = entry.key,
                       .message = fmt::format("it is a {}, so its values were not looked at",
                                              printable(source.form_of(entry).foreign_type))});
}

}  // namespace shardkit
