#include "formats/dcp/safetensors_images.hpp"

#include <map>

#include "formats/safetensors/header.hpp"
#include "lib/text/format.hpp"

namespace shardkit::dcp {

/// Nothing marks serialization_format=SAFETENSORS but that records are no longer than their data.
bool holds_safetensors_images(const Checkpoint& checkpoint) {
  bool any = false;
  for (const Entry& entry : checkpoint.entries) {
    for (size_t i = 0; entry.is_tensor && i < entry.chunks.size(); ++i) {
      if (entry.chunks[i].record == kNone) continue;
      const Record& record = checkpoint.records[entry.chunks[i].record];
      if (record.codec != Codec::none || record.stored.length != entry.box_bytes(entry.boxes[i])) {
        return false;
      }
      any = true;
    }
  }
  return any;
}

/// Each tensor's record names only the start of its file's image, whose header tells the rest.
void locate_in_safetensors_images(Checkpoint& checkpoint) {
  std::map<std::pair<uint32_t, int64_t>, std::map<std::string, safetensors::StoredTensor>> images;
  const auto locate = [&](const Entry& entry, Chunk& chunk, BoxView box) {
    if (chunk.record == kNone) return;
    Record& record = checkpoint.records[chunk.record];
    const DataFile& file = checkpoint.files[record.file];
    if (!file.content || record.bare) return;
    const auto [image, is_new] = images.try_emplace({record.file, record.stored.offset});
    if (is_new) {
      for (auto& tensor : safetensors::read_header(*file.content, record.stored.offset).tensors) {
        image->second.emplace(tensor.key, tensor);
      }
    }
    const auto stored = image->second.find(entry.key);
    if (stored == image->second.end()) {
      throw_damage("the safetensors image of {} does not hold it", printable(file.name));
    }
    if (stored->second.dtype != entry.dtype || !same_dims(stored->second.shape, box.sizes())) {
      throw_damage(Code::record_mismatch, "{} holds {}, not chunk {}", printable(file.name),
                   describe_entry(stored->second), to_string(box));
    }
    record = {.stored = stored->second.bytes, .file = record.file, .bare = true};
    chunk.view = checkpoint.add_view({.strides = row_major_strides(box.sizes())});
  };
  for (Entry& entry : checkpoint.entries) {
    if (!entry.is_tensor || entry.unusable) continue;
    const Chunk* current = nullptr;
    try {
      for (size_t i = 0; i < entry.chunks.size(); ++i) {
        current = &entry.chunks[i];
        locate(entry, entry.chunks[i], entry.boxes[i]);
      }
      for (Replica& replica : entry.replicas) {
        current = &replica.chunk;
        locate(entry, replica.chunk, entry.boxes[replica.of]);
      }
    } catch (const Fault& fault) {
      entry.unusable = true;
      checkpoint.report(make_finding(
          fault.code_or(Code::bad_record),
          {.key = entry.key, .file = checkpoint.file_of(*current).name, .message = fault.what()}));
    }
  }
}

}  // namespace shardkit::dcp
