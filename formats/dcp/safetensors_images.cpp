#include "formats/dcp/safetensors_images.hpp"

#include <map>

#include "formats/safetensors/header.hpp"
#include "lib/base/text.hpp"

namespace shardkit::dcp {
namespace {

/// The index does not record serialization_format=SAFETENSORS. The only sign of it is that each
/// tensor's record has exactly the length of its data, which leaves no room for a zip.
bool holds_safetensors_images(const StateDictBuilder& builder) {
  bool any = false;
  for (const Entry& entry : builder.entries_of_origin()) {
    for (size_t i = 0; entry.is_tensor && i < entry.chunks().size(); ++i) {
      if (entry.chunks()[i].record == kNone) continue;
      const Record& record = builder.so_far().record(entry.chunks()[i].record);
      if (record.codec != Codec::none ||
          record.stored.length != entry.box_bytes(entry.boxes()[i])) {
        return false;
      }
      any = true;
    }
  }
  return any;
}

/// The index gives each tensor only the start of its file's image, whose header tells the rest.
class ImageReader {
 public:
  explicit ImageReader(StateDictBuilder& builder) : builder_(builder) {}

  /// The same entry, with its chunks pointing at their data.
  Entry relocate(const Entry& entry) {
    Entry moved = entry;
    for_each_copy(entry, [&](ChunkRef copy) {
      if (moved.unusable() || copy.chunk().record == kNone) return;
      try {
        moved.place_copy(copy.copy, locate_chunk(copy));
      } catch (const Fault& fault) {
        moved.mark_unusable();
        builder_.report(make_finding(fault.code_or(Code::bad_record),
                                     {.key = entry.key,
                                      .file = builder_.so_far().file_of(copy.chunk()).name,
                                      .message = fault.what()}));
      }
    });
    return moved;
  }

 private:
  using Image = std::map<std::string, safetensors::StoredTensor>;

  /// If the header is damaged, the first call throws and the later ones find an empty image.
  const Image& image_at(const Record& start) {
    const auto [image, is_new] = images_.try_emplace({start.file, start.stored.offset});
    if (!is_new) return image->second;
    const Readable& content = *builder_.so_far().file(start.file).content;
    for (const auto& tensor : safetensors::read_header(content, start.stored.offset).tensors) {
      image->second.emplace(tensor.key, tensor);
    }
    return image->second;
  }

  Chunk locate_chunk(ChunkRef copy) {
    const Record start = builder_.so_far().record(copy.chunk().record);
    const DataFile& file = builder_.so_far().file(start.file);
    if (!file.content) return copy.chunk();
    const Image& image = image_at(start);
    const auto found = image.find(copy.entry->key);
    if (found == image.end()) {
      throw_damage("the safetensors image of {} does not hold it", printable(file.name));
    }
    const safetensors::StoredTensor& stored = found->second;
    if (stored.dtype != copy.entry->dtype || !same_dims(stored.shape, copy.box().sizes())) {
      throw_damage(Code::record_mismatch, "{} holds {}, not chunk {}", printable(file.name),
                   describe_entry(stored), to_string(copy.box()));
    }
    return {
        .rank = copy.chunk().rank,
        .record = builder_.add_record({.stored = stored.bytes, .file = start.file, .bare = true}),
        .view = builder_.add_view({.strides = row_major_strides(copy.box().sizes())})};
  }

  StateDictBuilder& builder_;
  std::map<std::pair<uint32_t, int64_t>, Image> images_;  ///< By file and offset.
};

}  // namespace

void look_into_safetensors_images(StateDictBuilder& builder) {
  if (!holds_safetensors_images(builder)) return;
  ImageReader images(builder);
  for (const Entry& entry : builder.entries_of_origin()) {
    if (entry.is_tensor && !entry.unusable()) builder.replace_entry(images.relocate(entry));
  }
}

}  // namespace shardkit::dcp
