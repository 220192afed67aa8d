#include "formats/dcp/rows.hpp"

#include <algorithm>
#include <array>

#include "formats/pickle/access.hpp"
#include "lib/support/huge_pages.hpp"

namespace shardkit::dcp {

using pickle::Kind;
using pickle::Value;

namespace {

/// A dataclass's fields, in the order of its constructor; None for those that it lacks.
template <class... Names>
std::array<Value, sizeof...(Names)> fields_of(Value object, const Names&... names) {
  constexpr size_t kFewItems = 16;
  std::array<Value, sizeof...(Names)> fields;
  const Value state = object.part(pickle::ObjectPart::state);
  size_t position = 0;
  if (state.is(Kind::none)) {
    const std::vector<Value>& arguments = object.arguments();
    std::copy_n(arguments.begin(), std::min(arguments.size(), fields.size()), fields.begin());
  } else if (state.is(Kind::dict) && state.items().size() <= kFewItems) {
    const std::vector<Value>& items = state.items();
    for (size_t i = 0; i < items.size(); i += 2) {
      position = 0;
      if (((++position, items[i].is_text(names)) || ...)) fields[position - 1] = items[i + 1];
    }
  } else {
    ((fields[position] = pickle::find_field(object, names, position).value_or(Value()), ++position),
     ...);
  }
  return fields;
}

}  // namespace

template <class Row>
const Row& IndexRows::look_up(Value token, Table table, const std::vector<Row>& rows) {
  if (token.integer() % kTableCount != table) {
    throw_damage("its pickle has an object of the wrong class");
  }
  return rows[token.integer() / kTableCount];
}

template <class Row>
int64_t IndexRows::store_row(Row row, Table table, std::vector<Row>& rows) {
  rows.push_back(row);
  return (std::ssize(rows) - 1) * kTableCount + table;
}

IndexRows::IndexRows(std::string_view pickled)
    : pickled_(pickled), budget_(std::ssize(pickled) / 64, "the index") {
  // A chunk takes more of a pickle than this, so the tables seldom move. Room that is not used
  // costs nothing.
  constexpr int64_t kLeastChunkBytes = 50;
  const size_t rows = pickled.size() / kLeastChunkBytes;
  reserve_huge(numbers_, 6 * rows);
  reserve_huge(chunks_, rows);
  reserve_huge(keys_, rows);
  reserve_huge(storages_, rows);
}

SHARDKIT_INLINE_CALLS int64_t IndexRows::condense(Value object) {
  if (gave_up_) return kDeclined;
  try {
    if (object.is_named("ChunkStorageMetadata")) return store_row(chunk(object), kChunks, chunks_);
    if (object.is_named("MetadataIndex")) return store_row(key(object), kKeys, keys_);
    if (object.is_named("_StorageInfo")) return store_row(storage(object), kStorages, storages_);
  } catch (const Fault&) {
    // It may be unfinished, or lie where it does no harm. If not, reading the index will say so.
    gave_up_ = true;
  }
  return kDeclined;
}

IndexRows::Numbers IndexRows::add_numbers(Value shape, Numbers& latest) {
  const std::span<const Value> items = pickle::shape_items(shape);
  budget_.spend(items.size());
  const Dims before = numbers(latest);
  const auto same = [](const Value& item, int64_t number) { return item.integer() == number; };
  if (std::equal(items.begin(), items.end(), before.begin(), before.end(), same)) return latest;
  const Numbers range{static_cast<uint32_t>(numbers_.size()), static_cast<uint32_t>(items.size())};
  for (const Value& item : items) numbers_.push_back(item.integer());
  return latest = range;
}

IndexRows::Name IndexRows::name_in_pickle(Value text) const {
  require_key_length(text.text().size());
  return {static_cast<uint32_t>(text.text().data() - pickled_.data()),
          static_cast<uint32_t>(text.text().size())};
}

IndexRows::ChunkRow IndexRows::chunk(Value value) {
  if (value.is(Kind::token)) return look_up(value, kChunks, chunks_);
  const auto [offsets, sizes] = fields_of(value, "offsets", "sizes");
  return {add_numbers(offsets, latest_offsets_), add_numbers(sizes, latest_sizes_)};
}

IndexRows::KeyRow IndexRows::key(Value value) {
  if (value.is(Kind::token)) return look_up(value, kKeys, keys_);
  const auto [name, offsets, hint] = fields_of(value, "fqn", "offset", "index");
  KeyRow row{.key = name_in_pickle(name)};
  if (!offsets.is(Kind::none)) row.offsets = add_numbers(offsets, latest_offsets_);

  if (hint.is(Kind::integer)) row.hint = static_cast<int>(hint.integer());
  return row;
}

IndexRows::StorageRow IndexRows::storage(Value value) {
  if (value.is(Kind::token)) return look_up(value, kStorages, storages_);
  const auto [file, offset, length, transforms] =
      fields_of(value, "relative_path", "offset", "length", "transform_descriptors");
  StorageRow row{.bytes = {offset.integer(), length.integer()}, .file = name_in_pickle(file)};
  if (!range_within(row.bytes, limits::kCheckpointBytes)) {
    throw_damage("it places a record of {} bytes at byte {}", row.bytes.length, row.bytes.offset);
  }

  if (!transforms.is(Kind::none) && !transforms.sequence().empty()) {
    const bool is_zstd =
        transforms.items().size() == 1 && transforms.items()[0].text() == "stream.zstd/1";
    row.codec = is_zstd ? Codec::zstd : Codec::unknown;
  }
  return row;
}

}  // namespace shardkit::dcp
