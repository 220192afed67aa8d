#include <algorithm>
#include <map>
#include <numeric>
#include <unordered_map>
#include <unordered_set>

#include "formats/safetensors/safetensors.hpp"
#include "lib/base/huge_pages.hpp"
#include "lib/base/json.hpp"
#include "lib/base/keys.hpp"
#include "lib/base/limits.hpp"
#include "lib/base/text.hpp"

namespace shardkit::safetensors {
namespace {

constexpr const char* kShardingInfo = "DCP_SHARDING_INFO";

/// What one file holds of one tensor: all of it, or one of DCP's shards.
struct StoredChunk {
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

std::vector<StoredChunk> read_chunks(Header header, int rank) {
  const std::map<std::string, Shape> saved_offsets = read_saved_offsets(header.metadata);
  std::vector<StoredChunk> chunks;
  chunks.reserve(header.tensors.size());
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
    chunks.push_back({.tensor = std::move(tensor), .offsets = std::move(offsets), .rank = rank});
  }
  return chunks;
}

void mark_listed(std::vector<StoredChunk>& chunks, const IndexFile& file) {
  const std::vector<std::string>& keys = file.listed_keys;
  PositionIndex listed(keys.size());
  for (size_t i = 0; i < keys.size(); ++i) {
    listed.find_or_add(hash_text(keys[i]), i, [&](size_t other) { return keys[other] == keys[i]; });
  }
  for (StoredChunk& stored : chunks) {
    const std::string& key = stored.tensor.key;
    stored.is_listed =
        listed.find(hash_text(key), [&](size_t other) { return keys[other] == key; }).has_value();
  }
}

/// What one file holds, or why that is not known.
struct ParsedFile {
  Metadata metadata;
  std::vector<StoredChunk> chunks;
  std::map<std::string, std::string> broken;  ///< As in Header.
  std::exception_ptr failure;
};

ParsedFile parse_file(const Readable& content, const IndexFile& file) {
  Header header = read_header(content, 0);
  if (header.end < content.size()) {
    throw_damage(Code::bad_record, "{} follow its last tensor",
                 count_of(content.size() - header.end, "byte"));
  }
  ParsedFile parsed{.metadata = header.metadata, .broken = std::move(header.broken)};
  parsed.chunks = read_chunks(std::move(header), rank_of_shard(file.name).value_or(0));
  mark_listed(parsed.chunks, file);
  return parsed;
}

/// Failures are kept for later, so that findings come in the order of the files.
std::vector<ParsedFile> parse_files(const Folder& folder, std::span<const IndexFile> files,
                                    int threads) {
  std::vector<ParsedFile> parsed(files.size());
  parallel_for(files.size(), std::max(threads, folder.requests().in_flight), [&](int, size_t i) {
    try {
      const auto content = is_safe_path(files[i].name) ? folder.open(files[i].name) : nullptr;
      // read_files() reports a missing file itself, and sees this only if it then finds one.
      if (!content) throw_cannot_run("{} has appeared meanwhile", printable(files[i].name));
      parsed[i] = parse_file(*content, files[i]);
    } catch (const Error&) {
      parsed[i].failure = std::current_exception();
    }
  });
  return parsed;
}

/// Leaves out each tensor that is also in the file that an index names for it. The other chunks of
/// a tensor that DCP has sharded stay.
void drop_overruled(StateDictBuilder& builder, std::vector<StoredChunk>& chunks) {
  const auto is_listed = [](const StoredChunk& stored) { return stored.is_listed; };
  if (std::all_of(chunks.begin(), chunks.end(), is_listed)) return;
  const auto starts_tensor = [](const StoredChunk& stored) {
    return stored.offsets == Shape(stored.offsets.size());
  };
  std::unordered_set<std::string> found_as_listed;
  for (const StoredChunk& stored : chunks) {
    if (stored.is_listed && starts_tensor(stored)) found_as_listed.insert(stored.tensor.key);
  }
  const auto is_overruled = [&](const StoredChunk& stored) {
    return !stored.is_listed && found_as_listed.contains(stored.tensor.key) &&
           starts_tensor(stored);
  };
  std::map<uint32_t, std::vector<std::string>> keys_by_file;
  for (const StoredChunk& stored : chunks) {
    if (is_overruled(stored)) keys_by_file[stored.file].push_back(stored.tensor.key);
  }
  std::erase_if(chunks, is_overruled);
  for (const auto& [file, keys] : keys_by_file) {
    report_overruled(builder, builder.so_far().file(file).name, keys);
  }
}

/// For each chunk, the position of the first chunk that has the same key.
std::vector<size_t> find_first_chunks(const std::vector<StoredChunk>& chunks) {
  std::vector<size_t> firsts(chunks.size());
  std::iota(firsts.begin(), firsts.end(), 0);
  // An index lists no key twice.
  if (std::ranges::all_of(chunks, &StoredChunk::is_listed)) return firsts;
  PositionIndex by_key(chunks.size());
  for (size_t i = 0; i < chunks.size(); ++i) {
    const std::string& key = chunks[i].tensor.key;
    const auto has_its_key = [&](size_t other) { return chunks[other].tensor.key == key; };
    firsts[i] = by_key.find_or_add(hash_text(key), i, has_its_key);
  }
  return firsts;
}

/// Shard files do not record a tensor's whole shape: it is as far as its chunks reach.
void extend_to(Shape& shape, const StoredChunk& stored) {
  for (size_t dim = 0; shape.size() == stored.offsets.size() && dim < shape.size(); ++dim) {
    shape[dim] = std::max(shape[dim], stored.offsets[dim] + stored.tensor.shape[dim]);
  }
}

void assemble(StateDictBuilder& builder, std::vector<StoredChunk> chunks) {
  const std::vector<size_t> firsts = find_first_chunks(chunks);
  // A tensor of several chunks has its whole shape here, under the position of its first chunk.
  std::unordered_map<size_t, Shape> shapes_of_sharded;
  for (size_t i = 0; i < chunks.size(); ++i) {
    if (firsts[i] == i) continue;
    const StoredChunk& first = chunks[firsts[i]];
    Shape& shape = shapes_of_sharded.try_emplace(firsts[i], first.offsets.size()).first->second;
    extend_to(shape, first);
    extend_to(shape, chunks[i]);
  }

  builder.reserve_entries(builder.so_far().entries().size() + chunks.size());
  builder.reserve_records(chunks.size());
  Box box;
  uint32_t view = kNone;
  for (size_t i = 0; i < chunks.size(); ++i) {
    StoredChunk stored = std::move(chunks[i]);
    if (view == kNone || box.sizes != stored.tensor.shape) {
      view = builder.add_view({.strides = row_major_strides(stored.tensor.shape)});
    }
    box.offsets = stored.offsets;
    box.sizes = stored.tensor.shape;
    const Chunk chunk{.rank = stored.rank,
                      .record = builder.add_record(
                          {.stored = stored.tensor.bytes, .file = stored.file, .bare = true}),
                      .view = view};
    const auto sharded = shapes_of_sharded.find(firsts[i]);
    if (sharded == shapes_of_sharded.end()) {
      extend_to(stored.tensor.shape, stored);
      Entry entry(std::move(stored.tensor));
      entry.add_chunk(box, chunk);
      builder.add_entry(std::move(entry));
      continue;
    }
    if (sharded->second.size() == box.sizes.size()) stored.tensor.shape = sharded->second;
    const std::string& file = builder.so_far().file(stored.file).name;
    builder.add_chunk(builder.declare(Entry(std::move(stored.tensor)), file), box, chunk);
  }
}

/// Gives a key whose dtype is unknown an entry, so that a selection can leave it out by its name.
void add_unusable(StateDictBuilder& builder, const std::string& key) {
  if (builder.so_far().find(key) != nullptr) return;
  Entry entry({.key = key, .dtype = DType::uint8, .shape = {0}});
  entry.mark_unusable();
  builder.add_entry(std::move(entry));
}

}  // namespace

std::optional<int> rank_of_shard(const std::string& name) {
  const std::vector<int64_t> numbers = match_numbers("shard-#-model-#-of-#.safetensors", name);
  if (numbers.empty() || numbers[0] < 1 || numbers[0] > limits::kRanks) return std::nullopt;
  return static_cast<int>(numbers[0] - 1);
}

void report_overruled(StateDictBuilder& builder, const std::string& file,
                      const std::vector<std::string>& keys) {
  const std::string message =
      "the index names another file for these keys, so this file's copies are not read: " +
      summarize_keys(keys);
  builder.report(make_finding(Code::unread, {.file = file, .message = message}), {.keys = keys});
}

std::vector<const IndexFile*> read_files(StateDictBuilder& builder,
                                         std::span<const IndexFile> files, int threads) {
  Origin& origin = builder.origin();
  origin.format = kFormatName;
  origin.likely_writer = "safetensors";
  origin.world_size = 1;
  auto extras = std::make_shared<MetadataExtras>();
  std::vector<StoredChunk> chunks;
  std::vector<const IndexFile*> lacking;
  std::vector<std::string> broken_keys;
  std::vector<ParsedFile> parsed_files = parse_files(origin.folder, files, threads);
  size_t chunk_count = 0;
  for (const ParsedFile& parsed : parsed_files) chunk_count += parsed.chunks.size();
  reserve_huge(chunks, chunk_count);
  for (size_t i = 0; i < files.size(); ++i) {
    const IndexFile& file = files[i];
    origin.world_size = std::max(*origin.world_size, rank_of_shard(file.name).value_or(0) + 1);
    read_index_file(builder, file, [&](const std::shared_ptr<const Readable>& content) {
      ParsedFile parsed = std::move(parsed_files[i]);
      if (parsed.failure) std::rethrow_exception(parsed.failure);
      if (parsed.metadata.contains(kShardingInfo)) {
        origin.likely_writer = "PyTorch's HuggingFaceStorageWriter";
        origin.has_inferred_shapes = true;
      }
      extras->metadata.merge(parsed.metadata);
      const uint32_t number = builder.add_file({.name = file.name, .content = content});
      if (std::ranges::count_if(parsed.chunks, &StoredChunk::is_listed) <
          std::ssize(file.listed_keys)) {
        lacking.push_back(&file);
      }
      for (const auto& [key, message] : parsed.broken) {
        builder.report(
            make_finding(Code::bad_metadata, {.key = key, .file = file.name, .message = message}));
        broken_keys.push_back(key);
      }
      for (StoredChunk& stored : parsed.chunks) {
        stored.file = number;
        chunks.push_back(std::move(stored));
      }
    });
  }
  drop_overruled(builder, chunks);
  assemble(builder, std::move(chunks));
  for (const std::string& key : broken_keys) add_unusable(builder, key);
  std::erase_if(extras->metadata, [](const auto& item) { return item.first.starts_with("DCP_"); });
  origin.extras = std::move(extras);
  return lacking;
}

}  // namespace shardkit::safetensors
