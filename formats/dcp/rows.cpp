#include "formats/dcp/rows.hpp"

#include "formats/pickle/access.hpp"
#include "lib/support/huge_pages.hpp"

namespace shardkit::dcp {

using pickle::Kind;
using pickle::Value;

template <class Row>
const Row& IndexRows::look_up(Value token, Table table, const std::vector<Row>& rows) {
  if (token.integer() % kTableCount != table)
    malformed("its pickle has an object of the wrong class");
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
  constexpr int64_t kLeastChunkBytes = 80;
  const size_t rows = pickled.size() / kLeastChunkBytes;
  reserve_huge(numbers_, 6 * rows);
  reserve_huge(chunks_, rows);
  reserve_huge(keys_, rows);
  reserve_huge(storages_, rows);
}

[[gnu::flatten]] std::optional<int64_t> IndexRows::condense(Value object) {
  const std::string_view name = object.name();
  if (gave_up_) return std::nullopt;
  try {
    if (name == "ChunkStorageMetadata") return store_row(chunk(object), kChunks, chunks_);
    if (name == "MetadataIndex") return store_row(key(object), kKeys, keys_);
    if (name == "_StorageInfo") return store_row(storage(object), kStorages, storages_);
  } catch (const Fault&) {
    // It may be unfinished, or lie where it does no harm. If not, reading the index will say so.
    gave_up_ = true;
  }
  return std::nullopt;
}

IndexRows::Numbers IndexRows::add_numbers(Value shape) {
  const std::span<const Value> items = pickle::shape_items(shape);
  budget_.spend(items.size());
  const Numbers range{static_cast<uint32_t>(numbers_.size()), static_cast<uint32_t>(items.size())};
  for (const Value& item : items) numbers_.push_back(item.integer());
  return range;
}

IndexRows::Name IndexRows::name_in_pickle(Value text) const {
  require_key_length(text.text().size());
  return {static_cast<uint32_t>(text.text().data() - pickled_.data()),
          static_cast<uint32_t>(text.text().size())};
}

IndexRows::ChunkRow IndexRows::chunk(Value value) {
  if (value.is(Kind::token)) return look_up(value, kChunks, chunks_);
  return {add_numbers(pickle::get_field(value, "offsets", 0)),
          add_numbers(pickle::get_field(value, "sizes", 1))};
}

IndexRows::KeyRow IndexRows::key(Value value) {
  if (value.is(Kind::token)) return look_up(value, kKeys, keys_);
  KeyRow row{.key = name_in_pickle(pickle::get_field(value, "fqn", 0))};
  const Value offsets = pickle::find_field(value, "offset", 1).value_or(Value());
  if (!offsets.is(Kind::none)) row.offsets = add_numbers(offsets);
  const Value hint = pickle::find_field(value, "index", 2).value_or(Value());
  if (hint.is(Kind::integer)) row.hint = static_cast<int>(hint.integer());
  return row;
}

IndexRows::StorageRow IndexRows::storage(Value value) {
  if (value.is(Kind::token)) return look_up(value, kStorages, storages_);
  StorageRow row{.bytes = {pickle::get_field(value, "offset", 1).integer(),
                           pickle::get_field(value, "length", 2).integer()},
                 .file = name_in_pickle(pickle::get_field(value, "relative_path", 0))};
  if (!range_within(row.bytes, limits::kCheckpointBytes)) {
    malformed("it places a record of {} bytes at byte {}", row.bytes.length, row.bytes.offset);
  }
  const Value transforms = pickle::find_field(value, "transform_descriptors", 3).value_or(Value());
  if (!transforms.is(Kind::none) && !transforms.sequence().empty()) {
    const bool is_zstd =
        transforms.items().size() == 1 && transforms.items()[0].text() == "stream.zstd/1";
    row.codec = is_zstd ? Codec::zstd : Codec::unknown;
  }
  return row;
}

}  // namespace shardkit::dcp
