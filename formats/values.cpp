#include "formats/values.hpp"

#include <array>

#include "formats/torch_save/records.hpp"
#include "lib/numeric/decode.hpp"
#include "lib/read/box_reader.hpp"
#include "lib/read/region.hpp"
#include "lib/support/limits.hpp"
#include "lib/text/format.hpp"

namespace shardkit {
namespace {

constexpr int64_t kSmallRecord = 8 * kKiB;

std::optional<std::string> preview(BoxReader& reader, const Entry& entry, size_t most_bytes) {
  const ChunkRef chunk{&entry, 0};
  try {
    if (!entry.is_tensor) {
      return torch_save::object_repr(*read_whole_record(reader.records(), chunk), most_bytes);
    }
    std::array<char, 16> element{};
    reader.read(chunk, {}, element.data());
    reader.finish();
    return format_element(entry.dtype, element.data());
  } catch (const Error&) {
    // A preview is a courtesy; validate is the one to say what is wrong.
    return std::nullopt;
  }
}

}  // namespace

std::vector<std::optional<std::string>> preview_values(const Checkpoint& checkpoint,
                                                       size_t most_bytes, const Runtime& runtime) {
  std::vector<std::optional<std::string>> values(checkpoint.entries.size());
  std::vector<size_t> small;
  for (size_t i = 0; i < values.size(); ++i) {
    const Entry& entry = checkpoint.entries[i];
    if (entry.unusable || !entry.shape.empty() || entry.chunks.size() != 1 ||
        !checkpoint.can_read(entry.chunks[0].record)) {
      continue;
    }
    if (checkpoint.stored_bytes(entry.chunks[0]) <= kSmallRecord || entry.is_tensor) {
      small.push_back(i);
    }
  }
  if (small.empty()) return values;
  Source source(checkpoint, runtime);
  PerWorker<BoxReader> readers(source.budget().workers);
  parallel_for(small.size(), source.budget().workers, [&](int worker, size_t task) {
    values[small[task]] =
        preview(readers.get(worker, source), checkpoint.entries[small[task]], most_bytes);
  });
  return values;
}

std::string read_object_json(const Checkpoint& checkpoint, const Entry& entry,
                             const Runtime& runtime) {
  const Checkpoint alone = isolate(checkpoint, entry);
  Source source(alone, runtime);
  RecordReader reader(source);
  const std::unique_ptr<Readable> record = read_whole_record(reader, {alone.entries.data(), 0});
  try {
    return torch_save::object_json(*record);
  } catch (const Fault& fault) {
    throw_cannot_run("{} cannot be shown as JSON: {}", quote(entry.key), fault.what());
  }
}

}  // namespace shardkit
