#include <algorithm>
#include <map>
#include <unordered_map>
#include <unordered_set>

#include "formats/safetensors/safetensors.hpp"
#include "lib/base/huge_pages.hpp"
#include "lib/base/in_order.hpp"
#include "lib/base/json.hpp"
#include "lib/base/keys.hpp"
#include "lib/base/limits.hpp"
#include "lib/base/text.hpp"

namespace shardkit::safetensors {
namespace {

constexpr const char* kShardingInfo = "DCP_SHARDING_INFO";

/// What files hold of tensors: each all of one, or one of DCP's shards. Each is an entry of one
/// chunk, whose shape reaches as far as that chunk, so that a whole tensor needs no further work.
struct StoredChunks {
  std::vector<Entry> entries;
  std::vector<bool> is_listed;  ///< Whether an index names the chunk's file for its key.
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

/// Shard files do not record a tensor's whole shape: it is as far as its chunks reach.
void extend_to(Shape& shape, BoxView box) {
  for (size_t dim = 0; shape.size() == box.ndim() && dim < shape.size(); ++dim) {
    shape[dim] = std::max(shape[dim], box.end(dim));
  }
}

/// The entries take over the tensors' keys and shapes. Their chunks have no records yet.
std::vector<Entry> read_chunks(Header& header, int rank) {
  const std::map<std::string, Shape> saved_offsets = read_saved_offsets(header.metadata);
  const auto is_too_large = [](int64_t number) { return number > limits::kTensorBytes; };
  std::vector<Entry> entries;
  entries.reserve(header.tensors.size());
  SharedVector<Chunk> chunks;
  chunks.push_back({.rank = rank});
  BoxListPool pool;
  Shape offsets;
  for (StoredTensor& tensor : header.tensors) {
    offsets.assign(tensor.shape.size(), 0);
    const auto saved = saved_offsets.find(tensor.key);
    if (saved != saved_offsets.end()) offsets = saved->second;
    if (offsets.size() != tensor.shape.size() || std::ranges::any_of(offsets, is_too_large) ||
        std::ranges::any_of(tensor.shape, is_too_large)) {
      throw_damage("{} is {} at the offsets {}", quote(tensor.key), describe_entry(tensor),
                   format_shape(offsets));
    }
    BoxList boxes(offsets.size());
    boxes.push_back({offsets.data(), tensor.shape.data(), offsets.size()});
    extend_to(tensor.shape, boxes[0]);
    entries.emplace_back(std::move(static_cast<EntryInfo&>(tensor)))
        .set_chunks(pool.shared(boxes), chunks);
  }
  return entries;
}

std::vector<bool> find_listed(std::span<const Entry> entries, const KeyList& keys) {
  PositionIndex listed(keys.size());
  for (size_t i = 0; i < keys.size(); ++i) {
    listed.find_or_add(hash_text(keys[i]), i, [&](size_t other) { return keys[other] == keys[i]; });
  }
  std::vector<bool> is_listed;
  for (const Entry& entry : entries) {
    const auto is_its_key = [&](size_t other) { return keys[other] == entry.key; };
    is_listed.push_back(!keys.empty() && listed.find(hash_text(entry.key), is_its_key));
  }
  return is_listed;
}

struct ParsedFile {
  Header header;  ///< Only the places of its tensors are left, one for each chunk.
  StoredChunks chunks;
};

ParsedFile parse_file(const Folder& folder, const IndexFile& file) {
  const auto content = is_safe_path(file.name) ? folder.open(file.name) : nullptr;
  // read_files() reports a missing file itself, and sees this only if it then finds one.
  if (!content) throw_cannot_run("{} has appeared meanwhile", printable(file.name));
  ParsedFile parsed{.header = read_header(*content, 0)};
  if (parsed.header.end < content->size()) {
    throw_damage(Code::bad_record, "{} follow its last tensor",
                 count_of(content->size() - parsed.header.end, "byte"));
  }
  parsed.chunks.entries = read_chunks(parsed.header, rank_of_shard(file.name).value_or(0));
  parsed.chunks.is_listed = find_listed(parsed.chunks.entries, file.listed_keys);
  return parsed;
}

/// Gives the file's chunks their records and views, and moves them to `all`.
void store_chunks(StateDictBuilder& builder, ParsedFile& parsed, uint32_t file, StoredChunks& all) {
  std::unordered_map<const int64_t*, uint32_t> views;  // By the array that equal boxes share.
  make_room_huge(all.entries, parsed.chunks.entries.size());
  for (size_t i = 0; i < parsed.chunks.entries.size(); ++i) {
    Entry& entry = all.entries.emplace_back(std::move(parsed.chunks.entries[i]));
    all.is_listed.push_back(parsed.chunks.is_listed[i]);
    const BoxList& boxes = entry.boxes();
    const auto [view, is_new] =
        views.try_emplace(boxes.ndim() > 0 ? boxes.numbers().data() : nullptr);
    if (is_new) view->second = builder.add_view({.strides = row_major_strides(boxes[0].sizes())});
    const Record record{.stored = parsed.header.tensors[i].bytes, .file = file, .bare = true};
    entry.place_copy(0, {entry.chunks()[0].rank, builder.add_record(record), view->second});
  }
}

/// Leaves out each tensor that is also in the file that an index names for it. The other chunks of
/// a tensor that DCP has sharded stay.
std::vector<Entry> drop_overruled(StateDictBuilder& builder, StoredChunks chunks) {
  std::vector<Entry>& entries = chunks.entries;
  const auto starts_tensor = [](const Entry& entry) {
    return std::ranges::all_of(entry.boxes()[0].offsets(), [](int64_t at) { return at == 0; });
  };
  std::unordered_set<std::string_view> found_as_listed;
  for (size_t i = 0; i < entries.size(); ++i) {
    if (chunks.is_listed[i] && starts_tensor(entries[i])) found_as_listed.insert(entries[i].key);
  }
  std::map<uint32_t, std::vector<std::string>> keys_by_file;
  std::unordered_set<uint32_t> overruled_records;
  for (size_t i = 0; i < entries.size(); ++i) {
    const Entry& entry = entries[i];
    if (chunks.is_listed[i] || !found_as_listed.contains(entry.key) || !starts_tensor(entry)) {
      continue;
    }
    const uint32_t record = entry.chunks()[0].record;
    keys_by_file[builder.so_far().record(record).file].push_back(entry.key);
    overruled_records.insert(record);
  }
  std::erase_if(entries, [&](const Entry& entry) {
    return overruled_records.contains(entry.chunks()[0].record);
  });
  for (const auto& [file, keys] : keys_by_file) {
    report_overruled(builder, builder.so_far().file(file).name, keys);
  }
  return std::move(entries);
}

/// For each chunk, the position of the first chunk that has the same key.
std::vector<size_t> find_first_chunks(std::span<const Entry> chunks) {
  std::vector<size_t> firsts(chunks.size());
  PositionIndex by_key(chunks.size());
  for (size_t i = 0; i < chunks.size(); ++i) {
    const auto has_its_key = [&](size_t other) { return chunks[other].key == chunks[i].key; };
    firsts[i] = by_key.find_or_add(hash_text(chunks[i].key), i, has_its_key);
  }
  return firsts;
}

/// Adds the entries, with the chunks of one key joined into one.
void assemble(StateDictBuilder& builder, std::vector<Entry> chunks) {
  const std::vector<size_t> firsts = find_first_chunks(chunks);
  // A tensor of several chunks has its whole shape here, under the position of its first chunk.
  std::unordered_map<size_t, Shape> shapes_of_sharded;
  for (size_t i = 0; i < chunks.size(); ++i) {
    if (firsts[i] == i) continue;
    Shape& shape = shapes_of_sharded.try_emplace(firsts[i], chunks[firsts[i]].shape).first->second;
    extend_to(shape, chunks[i].boxes()[0]);
  }
  if (shapes_of_sharded.empty()) return builder.add_entries(std::move(chunks));

  for (size_t i = 0; i < chunks.size(); ++i) {
    const auto sharded = shapes_of_sharded.find(firsts[i]);
    if (sharded == shapes_of_sharded.end()) {
      builder.add_entry(std::move(chunks[i]));
      continue;
    }
    const Entry& stored = chunks[i];
    const BoxView box = stored.boxes()[0];
    const Entry whole = stored.emptied(
        sharded->second.size() == box.ndim() ? sharded->second : box.copy().sizes, {});
    const std::string& file = builder.so_far().file_of(stored.chunks()[0]).name;
    builder.add_chunk(builder.declare(whole, file), box, stored.chunks()[0]);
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

std::vector<const IndexFile*> read_files(StateDictBuilder& builder, std::span<IndexFile> files,
                                         int threads) {
  Origin& origin = builder.origin();
  origin.format = kFormatName;
  origin.likely_writer = "safetensors";
  origin.world_size = 1;
  auto extras = std::make_shared<MetadataExtras>();
  StoredChunks chunks;
  std::vector<const IndexFile*> lacking;
  std::vector<std::string> broken_keys;
  size_t listed_count = 0;
  for (const IndexFile& file : files) listed_count += file.listed_keys.size();
  reserve_huge(chunks.entries, listed_count);
  if (listed_count > 0) builder.reserve_records(listed_count);
  const auto parse = [&](size_t i) { return parse_file(origin.folder, files[i]); };
  const auto add = [&](size_t i, Prepared<ParsedFile>& prepared) {
    IndexFile& file = files[i];
    origin.world_size = std::max(*origin.world_size, rank_of_shard(file.name).value_or(0) + 1);
    read_index_file(builder, file, [&](const std::shared_ptr<const Readable>& content) {
      ParsedFile& parsed = prepared.get();
      if (parsed.header.metadata.contains(kShardingInfo)) {
        origin.likely_writer = "PyTorch's HuggingFaceStorageWriter";
        origin.has_inferred_shapes = true;
      }
      extras->metadata.merge(parsed.header.metadata);
      if (std::ranges::count(parsed.chunks.is_listed, true) < std::ssize(file.listed_keys)) {
        lacking.push_back(&file);
      }
      for (const auto& [key, message] : parsed.header.broken) {
        builder.report(
            make_finding(Code::bad_metadata, {.key = key, .file = file.name, .message = message}));
        broken_keys.push_back(key);
      }
      store_chunks(builder, parsed, builder.add_file({.name = file.name, .content = content}),
                   chunks);
      if (lacking.empty() || lacking.back() != &file) std::exchange(file.listed_keys, {});
    });
  };
  prepare_and_use_in_order(files.size(), std::max(threads, origin.folder.requests().in_flight),
                           parse, add);
  if (std::ranges::count(chunks.is_listed, false) == 0) {
    // An index lists no key twice.
    builder.add_entries(std::move(chunks.entries));
  } else {
    assemble(builder, drop_overruled(builder, std::move(chunks)));
  }
  for (const std::string& key : broken_keys) add_unusable(builder, key);
  std::erase_if(extras->metadata, [](const auto& item) { return item.first.starts_with("DCP_"); });
  origin.extras = std::move(extras);
  return lacking;
}

}  // namespace shardkit::safetensors
