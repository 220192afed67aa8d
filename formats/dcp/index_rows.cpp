#include "formats/dcp/index_rows.hpp"

#include <algorithm>
#include <array>
#include <numeric>

#include "formats/common/garbled_names.hpp"
#include "formats/pickle/access.hpp"
#include "lib/base/huge_pages.hpp"
#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"

namespace shardkit::dcp {

using pickle::Kind;
using pickle::Value;

namespace {

/// A WorkBudget allows 64 times the size that it is given. Dividing by as much allows the shapes of
/// an index about one number for each of its bytes.
constexpr int64_t kBytesPerBudgetUnit = 64;

/// The position of `key` among the names that follow it; their number if it is none of them.
/// The names stay literals, so that each comparison is compiled in line.
constexpr size_t position_among(const Value& /*key*/) { return 0; }

template <class First, class... Rest>
size_t position_among(const Value& key, const First& first, const Rest&... rest) {
  return key.is_text(first) ? 0 : 1 + position_among(key, rest...);
}

/// A dataclass's fields, None for those that it lacks. `names` are in the order of its constructor.
template <class... Names>
std::array<Value, sizeof...(Names)> fields_of(Value object, const Names&... names) {
  constexpr size_t kFewItems = 16;
  std::array<Value, sizeof...(Names)> fields;
  const Value state = object.part(pickle::ObjectPart::state);
  // The first two branches are shortcuts for the usual ways in which a dataclass is pickled.
  if (state.is(Kind::none)) {
    const pickle::Values& arguments = object.arguments();
    std::copy_n(arguments.begin(), std::min(arguments.size(), fields.size()), fields.begin());
  } else if (state.is(Kind::dict) && state.items().size() <= kFewItems) {
    const pickle::Values& items = state.items();
    for (size_t i = 0; i < items.size(); i += 2) {
      const size_t position = position_among(items[i], names...);
      if (position < fields.size()) {
        fields[position] = items[i + 1];
      } else if (!items[i].is(Kind::text)) {
        throw_damage("its pickle has a field whose name is no string");
      }
    }
  } else {
    const std::array<std::string_view, sizeof...(Names)> name_at{names...};
    for (size_t position = 0; position < fields.size(); ++position) {
      fields[position] = pickle::find_field(object, name_at[position], position).value_or(Value());
    }
  }
  return fields;
}

[[gnu::noinline]] Codec codec_named(std::string_view descriptor) {
  constexpr std::string_view kZstd = "stream.zstd/1";
  if (descriptor == kZstd) return Codec::zstd;
  // Another number at its end may be a later version of the transform.
  if (differs_in_one_bit(descriptor, kZstd) &&
      (descriptor.back() == kZstd.back() || !is_digit(descriptor.back()))) {
    throw_damage("it names the transform {}, which is {} with a flipped bit", quote(descriptor),
                 quote(kZstd));
  }
  return Codec::unknown;
}

/// The chunks of one entry by their offsets, for the records whose hints do not lead to theirs.
class ChunksByOffsets {
 public:
  explicit ChunksByOffsets(const BoxList& boxes) : boxes_(boxes), order_(boxes.size()) {
    std::iota(order_.begin(), order_.end(), 0);
    std::sort(order_.begin(), order_.end(),
              [&](uint32_t a, uint32_t b) { return box_less(boxes[a], boxes[b]); });
  }

  /// The largest of the chunks at `offsets`.
  [[nodiscard]] std::optional<uint32_t> find(Dims offsets) const {
    const auto past = std::partition_point(order_.begin(), order_.end(), [&](uint32_t index) {
      const Dims other = boxes_[index].offsets();
      return !std::lexicographical_compare(offsets.begin(), offsets.end(), other.begin(),
                                           other.end());
    });
    if (past == order_.begin()) return std::nullopt;
    const uint32_t last = *std::prev(past);
    if (!same_dims(boxes_[last].offsets(), offsets)) return std::nullopt;
    return last;
  }

  /// PyTorch's reader cannot tell chunks at the same offsets apart, so they get the same record.
  void share_records(Entry& entry) const {
    const SharedVector<Chunk>& chunks = entry.chunks();
    for (size_t begin = 0, end = 0; begin < order_.size(); begin = end) {
      Chunk stored;
      for (; end < order_.size() &&
             same_dims(boxes_[order_[end]].offsets(), boxes_[order_[begin]].offsets());
           ++end) {
        if (chunks[order_[end]].record != kNone) stored = chunks[order_[end]];
      }
      if (end - begin == 1) continue;
      for (size_t i = begin; i < end; ++i) {
        entry.place_copy(order_[i],
                         boxes_[order_[i]].empty() ? Chunk{.rank = stored.rank} : stored);
      }
    }
  }

 private:
  const BoxList& boxes_;
  std::vector<uint32_t> order_;
};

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
    : pickled_(pickled), budget_(std::ssize(pickled) / kBytesPerBudgetUnit, "the index") {
  // A chunk nearly always takes more bytes of the pickle than this, so the tables seldom have to
  // grow. Reserved pages that are never touched take no memory.
  constexpr int64_t kLeastChunkBytes = 50;
  // The offsets and sizes of a 2-D chunk, and its offsets again in its key.
  constexpr size_t kUsualNumbersPerChunk = 6;
  const size_t rows = pickled.size() / kLeastChunkBytes;
  reserve_huge(numbers_, kUsualNumbersPerChunk * rows);
  reserve_huge(chunks_, rows);
  reserve_huge(keys_, rows);
  reserve_huge(storages_, rows);
}

SHARDKIT_INLINE_CALLS int64_t IndexRows::condense(Value object) {
  if (stopped_condensing_) return kDeclined;
  try {
    if (object.is_named("ChunkStorageMetadata")) return store_row(chunk(object), kChunks, chunks_);
    if (object.is_named("MetadataIndex")) return store_row(key(object), kKeys, keys_);
    if (object.is_named("_StorageInfo")) return store_row(storage(object), kStorages, storages_);
  } catch (const Fault&) {
    // This need not be damage: the object may get its state later, or never be used. Objects are
    // left whole from now on, and a bad one throws again when the index is read.
    stopped_condensing_ = true;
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
  latest = range;
  return range;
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
  KeyRow row{.key = name_in_pickle(name), .offsets = Numbers::none()};
  if (!offsets.is(Kind::none)) row.offsets = add_numbers(offsets, latest_offsets_);

  if (hint.is(Kind::integer)) row.hint = static_cast<int>(hint.integer());
  return row;
}

IndexRows::StorageRow IndexRows::storage(Value value) {
  if (value.is(Kind::token)) return look_up(value, kStorages, storages_);
  const auto [file, offset, length, transforms] =
      fields_of(value, "relative_path", "offset", "length", "transform_descriptors");
  StorageRow row{.bytes = {offset.integer(), length.integer()}, .file = name_in_pickle(file)};
  if (!range_within(row.bytes, limits::kStateDictBytes)) {
    throw_damage("it places a record of {} bytes at byte {}", row.bytes.length, row.bytes.offset);
  }

  if (!transforms.is(Kind::none) && !transforms.sequence().empty()) {
    row.codec =
        transforms.items().size() == 1 ? codec_named(transforms.items()[0].text()) : Codec::unknown;
  }
  return row;
}

void attach_records(Entry& entry, std::span<const PlacedRecord> records, const IndexRows& rows) {
  std::optional<ChunksByOffsets> sorted;
  const auto by_offsets = [&]() -> const ChunksByOffsets& {
    if (!sorted) sorted.emplace(entry.boxes());
    return *sorted;
  };
  for (const PlacedRecord& placed : records) {
    // PyTorch looks an object up by a key without offsets, and a chunk by one with them.
    if (entry.is_tensor == (placed.offsets == IndexRows::Numbers::none())) continue;
    std::optional<uint32_t> chunk = 0;  // An object has only one.
    if (entry.is_tensor) {
      const Dims offsets = rows.numbers(placed.offsets);
      const bool hint_holds = placed.hint >= 0 && placed.hint < std::ssize(entry.chunks()) &&
                              same_dims(entry.boxes()[placed.hint].offsets(), offsets);
      chunk = hint_holds ? static_cast<uint32_t>(placed.hint) : by_offsets().find(offsets);
    }
    if (chunk) entry.place_copy(*chunk, {.rank = placed.rank, .record = placed.record});
  }
  if (std::any_of(entry.chunks().begin(), entry.chunks().end(),
                  [](const Chunk& chunk) { return chunk.record == kNone; })) {
    by_offsets().share_records(entry);
  }
}

}  // namespace shardkit::dcp
