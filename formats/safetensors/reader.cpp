#include "formats/safetensors/reader.hpp"

#include <algorithm>
#include <map>

#include "formats/common/index_file.hpp"
#include "lib/model/assembler.hpp"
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
};

std::optional<int> rank_of_shard(const std::string& name) {
  const std::vector<int64_t> numbers = match_numbers("shard-#-model-#-of-#.safetensors", name);
  if (numbers.empty() || numbers[0] < 1 || numbers[0] > limits::kRanks) return std::nullopt;
  return static_cast<int>(numbers[0] - 1);
}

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

/// Shard files do not record a tensor's whole shape: it is as far as its pieces reach.
void assemble(Checkpoint& checkpoint, const std::vector<Piece>& pieces) {
  std::unordered_map<std::string_view, Shape> shapes;
  for (const Piece& piece : pieces) {
    Shape& shape = shapes.try_emplace(piece.tensor.key, piece.offsets.size()).first->second;
    for (size_t dim = 0; shape.size() == piece.offsets.size() && dim < shape.size(); ++dim) {
      shape[dim] = std::max(shape[dim], piece.offsets[dim] + piece.tensor.shape[dim]);
    }
  }
  EntryAssembler entries(checkpoint);
  for (const Piece& piece : pieces) {
    EntryInfo info = piece.tensor;
    if (const Shape& whole = shapes[info.key]; whole.size() == info.shape.size()) {
      info.shape = whole;
    }
    entries.add_chunk(
        entries.declare(make_entry(std::move(info)), checkpoint.files[piece.file].name),
        Box{piece.offsets, piece.tensor.shape},
        {.rank = piece.rank,
         .record = checkpoint.add_record(
             {.stored = piece.tensor.bytes, .file = piece.file, .bare = true}),
         .view = checkpoint.add_view({.strides = row_major_strides(piece.tensor.shape)})});
  }
}

}  // namespace

void read_files(Checkpoint& checkpoint, const std::vector<std::string>& names) {
  checkpoint.format = "safetensors";
  checkpoint.likely_writer = "safetensors";
  checkpoint.world_size = 1;
  auto carried = std::make_shared<CarriedMetadata>();
  std::vector<Piece> pieces;
  for (const std::string& name : names) {
    const int rank = rank_of_shard(name).value_or(0);
    checkpoint.world_size = std::max(*checkpoint.world_size, rank + 1);
    read_index_file(
        checkpoint, name, Code::missing_file, [&](const std::shared_ptr<const Readable>& content) {
          Header header = read_header(*content, 0);
          if (header.end < content->size()) {
            throw_damage(Code::bad_record, "{} follow its last tensor",
                         count_of(content->size() - header.end, "byte"));
          }
          if (header.metadata.contains(kShardingInfo)) {
            checkpoint.likely_writer = "PyTorch's HuggingFaceStorageWriter";
          }
          carried->metadata.insert(header.metadata.begin(), header.metadata.end());
          std::vector<Piece> some = read_pieces(
              std::move(header), checkpoint.add_file({.name = name, .content = content}), rank);
          pieces.insert(pieces.end(), std::make_move_iterator(some.begin()),
                        std::make_move_iterator(some.end()));
        });
  }
  assemble(checkpoint, pieces);
  std::erase_if(carried->metadata, [](const auto& item) { return item.first.starts_with("DCP_"); });
  checkpoint.carried = std::move(carried);
}

std::vector<std::string> files_without_index(const Folder& folder) {
  std::vector<std::string> names;
  for (const FileInfo& file : folder.listing()) {
    if (!file.is_folder && file.name.ends_with(".safetensors")) names.push_back(file.name);
  }
  if (std::all_of(names.begin(), names.end(), rank_of_shard)) return names;

  constexpr std::string_view kNumbering = "-00001-of-00002.safetensors";
  const size_t stem_bytes = names[0].size() - std::min(names[0].size(), kNumbering.size());
  const std::vector<int64_t> numbers =
      match_numbers("-#-of-#.safetensors", names[0].substr(stem_bytes));
  std::vector<std::string> series;
  for (int64_t part = 1; !numbers.empty() && part <= std::min<int64_t>(numbers[1], 99999); ++part) {
    series.push_back(fmt::format("{}-{:05}-of-{:05}.safetensors", names[0].substr(0, stem_bytes),
                                 part, numbers[1]));
  }
  if (std::includes(series.begin(), series.end(), names.begin(), names.end())) return series;
  if (names.size() == 1) return names;
  throw_cannot_run("{} holds several safetensors files and no index; name one of {}",
                   printable(folder.path()), summarize_keys(names));
}

}  // namespace shardkit::safetensors
