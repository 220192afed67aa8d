#include <algorithm>
#include <map>
#include <set>

#include "formats/common/index_file.hpp"
#include "formats/dcp/dcp.hpp"
#include "formats/dcp/index.hpp"
#include "formats/megatron/optimizer.hpp"
#include "formats/safetensors/safetensors.hpp"
#include "formats/torch_save/records.hpp"
#include "lib/base/keys.hpp"
#include "lib/base/limits.hpp"
#include "lib/base/text.hpp"

namespace shardkit::dcp {
namespace {

/// With serialization_format=SAFETENSORS each data file holds an image of a safetensors file. The
/// index does not record that. The only sign is that each tensor's record has exactly the length of
/// its data, which leaves no room for a zip.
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

  /// Returns a copy of the entry whose chunks point at their data in the image.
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

/// If the origin's tensors lie in safetensors images, makes each chunk's bare data its record.
void locate_tensors_in_images(StateDictBuilder& builder) {
  if (!holds_safetensors_images(builder)) return;
  ImageReader images(builder);
  for (const Entry& entry : builder.entries_of_origin()) {
    if (entry.is_tensor && !entry.unusable()) builder.replace_entry(images.relocate(entry));
  }
}

std::optional<int> rank_of_index(std::string_view name) {
  const std::vector<int64_t> numbers = match_numbers("__#.metadata", name);
  if (numbers.empty() || numbers[0] >= limits::kRanks) return std::nullopt;
  return static_cast<int>(numbers[0]);
}

class IndexReader {
 public:
  IndexReader(StateDictBuilder& builder, int threads)
      : builder_(builder), files_(builder), threads_(threads) {}

  [[nodiscard]] const FileTable& files() const { return files_; }

  IndexExtras read_one_index() {
    std::optional<Index> index = read_index(kIndexName);
    if (!index) return {};
    builder_.add_entries(std::move(index->entries));
    return std::move(index->extras);
  }

  /// With use_collectives=False each rank describes its own chunks, copies of shared items
  /// included.
  IndexExtras read_rank_indexes(int world_size) {
    std::optional<IndexExtras> first_extras;
    int unreadable = 0;
    for (int rank = 0; rank < world_size && unreadable < kListedPerCode; ++rank) {
      const std::string name = fmt::format("__{}.metadata", rank);
      std::optional<Index> index = read_index(name);
      if (!index) {
        ++unreadable;
        continue;
      }
      for (const Entry& entry : index->entries) {
        const size_t position = builder_.declare(entry, name);
        for_each_copy(entry, [&](ChunkRef chunk) {
          builder_.add_chunk(position, chunk.box(), chunk.chunk());
        });
      }
      if (!first_extras) first_extras = std::move(index->extras);
    }
    return first_extras.value_or(IndexExtras());
  }

 private:
  std::optional<Index> read_index(const std::string& name) {
    const Folder& folder = builder_.origin().folder;
    if (!folder.has_file(name) && folder.has_file(name + ".tmp")) {
      builder_.report(make_finding(
          Code::missing_metadata,
          {.file = name,
           .message = fmt::format(
               "there is only {}.tmp: the save is still running, or died before its last step",
               name)}));
      builder_.mark_incomplete();
      return std::nullopt;
    }
    std::optional<Index> index;
    const IndexFile file{.name = name, .missing_code = Code::missing_metadata};
    read_index_file(builder_, file, [&](const std::shared_ptr<const Readable>& content) {
      require_size_within(*content, limits::kIndexBytes);
      index = parse_index(*content, file, builder_, files_, threads_);
    });
    return index;
  }

  StateDictBuilder& builder_;
  FileTable files_;
  int threads_;
};

/// One more than the highest rank in the name of an index or a data file; nothing if none has one.
std::optional<int> world_size_by_names(const Folder& folder,
                                       const std::deque<std::string>& named_by_index) {
  std::optional<int> highest;
  for (const FileInfo& file : folder.listing()) {
    highest = std::max({highest, rank_of_index(file.name), rank_of_data_file(file.name)});
  }
  for (const std::string& name : named_by_index) {
    highest = std::max(highest, rank_of_data_file(name_of(name)));
  }
  return highest ? std::optional(*highest + 1) : std::nullopt;
}

}  // namespace

bool is_own_file(const std::string& name) {
  constexpr std::string_view kUnfinished = ".tmp";
  std::string_view finished = name;
  if (finished.ends_with(kUnfinished)) finished.remove_suffix(kUnfinished.size());
  return finished == kIndexName || rank_of_index(finished) || rank_of_data_file(name);
}

void read_folder(StateDictBuilder& builder, int threads) {
  Origin& origin = builder.origin();
  const bool has_one_index = origin.folder.has_file(kIndexName);
  const bool per_rank =
      !has_one_index && has_file_where(origin.folder, [](const std::string& name) {
        return rank_of_index(name).has_value();
      });
  IndexReader reader(builder, threads);
  auto extras = std::make_shared<IndexExtras>(
      per_rank ? reader.read_rank_indexes(world_size_by_names(origin.folder, {}).value())
               : reader.read_one_index());
  locate_tensors_in_images(builder);
  report_compatibility(builder, *extras);

  const std::deque<std::string>& data_files = reader.files().names();
  origin.world_size = world_size_by_names(origin.folder, data_files);
  origin.likely_writer = guess_writer(builder, *extras);
  if (per_rank) {
    origin.likely_writer = origin.likely_writer.value_or("unknown") + ", an index for each rank";
  }
  origin.make_parser = torch_save::make_record_parser;
  origin.extras = std::move(extras);
  origin.loads_in_any_layout = has_one_index;
  origin.has_only_text_keys = true;
  megatron::read_optimizer(builder, threads);
}

}  // namespace shardkit::dcp
