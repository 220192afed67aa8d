#include "formats/safetensors/reader.hpp"

#include <algorithm>
#include <map>
#include <unordered_set>

#include "lib/support/json.hpp"
#include "lib/support/limits.hpp"
#include "lib/text/format.hpp"
#include "lib/text/keys.hpp"

namespace shardkit::safetensors {
namespace {

constexpr const char* kShardingInfo = "DCP_SHARDING_INFO";

struct Piece {
  StoredTensor tensor;
  Shape offsets;
  uint32_t file = 0;
  int rank = 0;
  bool is_listed = false;  ///< An index names this file for the key.
};

std::map<std::string, Shape> read_saved_offsets(const Metadata& metadata) {
  std::map<std::string, Shape> offsets;
  const auto text = metadata.find(kShardingInfo);
  if (text == metadata.end()) return offsets;
  const Json info = parse_json(text->second);
  for (const auto& [key, fields] : json_object(info, kShardingInfo)) {
    offsets[key] = json_counts(json_member(fields, "saved_offsets"), "saved_offsets");
  }
  return offsets;
}

std::vector<Piece> read_pieces(Header header, uint32_t file, int rank) {
  const std::map<std::string, Shape> saved_offsets = read_saved_offsets(header.metadata);
  std::vector<Piece> pieces;
  for (StoredTensor& tensor : header.tensors) {
    const auto saved = saved_offsets.find(tensor.key);
    Shape offsets = saved != saved_offsets.end() ? saved->second : Shape(tensor.shape.size());
    if (offsets.size() != tensor.shape.size() ||
        std::any_of(offsets.begin(), offsets.end(),
                    [](int64_t offset) { return offset > limits::kTensorBytes; }) ||
        std::any_of(tensor.shape.begin(), tensor.shape.end(),
                    [](int64_t size) { return size > limits::kTensorBytes; })) {
      throw_damage("{} is {} at the offsets {}", quote(tensor.key), describe_entry(tensor),
                   format_shape(offsets));
    }
    pieces.push_back({std::move(tensor), std::move(offsets), file, rank});
  }
  return pieces;
}

void mark_listed(std::vector<Piece>& pieces, const IndexFile& file) {
  const std::unordered_set<std::string_view> listed(file.listed_keys.begin(),
                                                    file.listed_keys.end());
  for (Piece& piece : pieces) piece.is_listed = listed.contains(piece.tensor.key);
}

/// Leaves out each tensor that is also in the file that an index names for it. The other pieces of
/// a tensor that DCP has sharded stay.
void drop_overruled(CheckpointBuilder& builder, std::vector<Piece>& pieces) {
  const auto is_listed = [](const Piece& piece) { return piece.is_listed; };
  if (std::all_of(pieces.begin(), pieces.end(), is_listed)) return;
  const auto starts_tensor = [](const Piece& piece) {
    return piece.offsets == Shape(piece.offsets.size());
  };
  std::unordered_set<std::string> found_as_listed;
  for (const Piece& piece : pieces) {
    if (piece.is_listed && starts_tensor(piece)) found_as_listed.insert(piece.tensor.key);
  }
  const auto is_overruled = [&](const Piece& piece) {
    return !piece.is_listed && found_as_listed.contains(piece.tensor.key) && starts_tensor(piece);
  };
  std::map<uint32_t, std::vector<std::string>> keys_by_file;
  for (const Piece& piece : pieces) {
    if (is_overruled(piece)) keys_by_file[piece.file].push_back(piece.tensor.key);
  }
  std::erase_if(pieces, is_overruled);
  for (const auto& [file, keys] : keys_by_file) {
    report_overruled(builder, builder.so_far().file(file).name, keys);
  }
}

/// Shard files do not record a tensor's whole shape: it is as far as its pieces reach.
void assemble(CheckpointBuilder& builder, const std::vector<Piece>& pieces) {
  std::unordered_map<std::string_view, Shape> shapes;
  for (const Piece& piece : pieces) {
    Shape& shape = shapes.try_emplace(piece.tensor.key, piece.offsets.size()).first->second;
    for (size_t dim = 0; shape.size() == piece.offsets.size() && dim < shape.size(); ++dim) {
      shape[dim] = std::max(shape[dim], piece.offsets[dim] + piece.tensor.shape[dim]);
    }
  }

  for (const Piece& piece : pieces) {
    EntryInfo info = piece.tensor;
    if (const Shape& whole = shapes[info.key]; whole.size() == info.shape.size()) {
      info.shape = whole;
    }
    const size_t position =
        builder.declare(Entry(std::move(info)), builder.so_far().file(piece.file).name);
    const Chunk chunk{.rank = piece.rank,
                      .record = builder.add_record(
                          {.stored = piece.tensor.bytes, .file = piece.file, .bare = true}),
                      .view = builder.add_view({.strides = row_major_strides(piece.tensor.shape)})};
    builder.add_chunk(position, Box{piece.offsets, piece.tensor.shape}, chunk);
  }
}

}  // namespace

std::optional<int> rank_of_shard(const std::string& name) {
  const std::vector<int64_t> numbers = match_numbers("shard-#-model-#-of-#.safetensors", name);
  if (numbers.empty() || numbers[0] < 1 || numbers[0] > limits::kRanks) return std::nullopt;
  return static_cast<int>(numbers[0] - 1);
}

void report_overruled(CheckpointBuilder& builder, const std::string& file,
                      const std::vector<std::string>& keys) {
  const std::string message =
      "the index names another file for these keys, so this file's copies are not read: " +
      summarize_keys(keys);
  builder.report(make_finding(Code::unread, {.file = file, .message = message}), {.keys = keys});
}

std::vector<const IndexFile*> read_files(CheckpointBuilder& builder,
                                         std::span<const IndexFile> files) {
  Origin& origin = builder.origin();
  origin.format = kFormatName;
  origin.likely_writer = "safetensors";
  origin.world_size = 1;
  auto extras = std::make_shared<MetadataExtras>();
  std::vector<Piece> pieces;
  std::vector<const IndexFile*> readable;
  for (const IndexFile& file : files) {
    const int rank = rank_of_shard(file.name).value_or(0);
    origin.world_size = std::max(*origin.world_size, rank + 1);
    read_index_file(builder, file, [&](const std::shared_ptr<const Readable>& content) {
      Header header = read_header(*content, 0);
      if (header.end < content->size()) {
        throw_damage(Code::bad_record, "{} follow its last tensor",
                     count_of(content->size() - header.end, "byte"));
      }
      if (header.metadata.contains(kShardingInfo)) {
        origin.likely_writer = "PyTorch's HuggingFaceStorageWriter";
      }
      extras->metadata.insert(header.metadata.begin(), header.metadata.end());
      const uint32_t number = builder.add_file({.name = file.name, .content = content});
      std::vector<Piece> in_file = read_pieces(std::move(header), number, rank);
      mark_listed(in_file, file);
      for (Piece& piece : in_file) pieces.push_back(std::move(piece));
      readable.push_back(&file);
    });
  }
  drop_overruled(builder, pieces);
  assemble(builder, pieces);
  std::erase_if(extras->metadata, [](const auto& item) { return item.first.starts_with("DCP_"); });
  origin.extras = std::move(extras);
  return readable;
}

}  // namespace shardkit::safetensors
