#include "formats/dcp/index.hpp"

#include <algorithm>

#include "formats/common/garbled_names.hpp"
#include "formats/dcp/index_rows.hpp"
#include "formats/dcp/stock_classes.hpp"
#include "formats/pickle/access.hpp"
#include "formats/pickle/encode.hpp"
#include "formats/torch_save/tensor_pickle.hpp"
#include "lib/base/huge_pages.hpp"
#include "lib/base/keys.hpp"
#include "lib/base/limits.hpp"
#include "lib/base/text.hpp"
#include "lib/state_dict/findings.hpp"

namespace shardkit::dcp {
namespace {

using pickle::Kind;
using pickle::Value;

// The positions of the fields of PyTorch's classes, for pickles that give them as arguments.
namespace metadata_field {
enum : size_t { kStateDictMetadata, kPlannerData, kStorageData, kStorageMeta, kVersion };
}
namespace tensor_metadata_field {
enum : size_t { kProperties, kSize, kChunks };
}
namespace properties_field {
enum : size_t { kDType, kLayout, kRequiresGrad, kMemoryFormat, kPinMemory, kCount };
}

// What a step of a nesting path, an attribute and one dim of a chunk cost in the WorkBudget.
constexpr size_t kPathStepCost = 32;
constexpr size_t kAttributeCost = 32;
constexpr size_t kChunkDimCost = 16;

const pickle::Values& require_mapping(Value value, std::string_view name) {
  const pickle::Values* items = pickle::mapping_items(value);
  if (items == nullptr) {
    throw_damage("its {} is {}, not a dict", name, pickle::describe_kind(value));
  }
  return *items;
}

/// A string that the pickle fetches again has the same address, which spares comparing its bytes.
bool is_same_text(std::string_view a, std::string_view b) {
  return a.size() == b.size() && (a.data() == b.data() || a == b);
}

Value planner_data_of(Value root) {
  return pickle::find_field(root, "planner_data", metadata_field::kPlannerData).value_or(Value());
}

/// Reads a field of a TensorProperties, whose pickled state may be a plain tuple of all five.
Value tensor_property(Value properties, std::string_view name, size_t position) {
  const Value state = properties.part(pickle::ObjectPart::state);
  if (state.is(Kind::tuple) && state.items().size() >= properties_field::kCount) {
    return state.items()[position];
  }
  return pickle::find_field(properties, name, position).value_or(Value());
}

/// Whether the properties of a TensorStorageMetadata have more than the usual five fields.
bool has_strides(Value value) {
  const Value state = pickle::get_field(value, "properties", tensor_metadata_field::kProperties)
                          .part(pickle::ObjectPart::state);
  return state.is(Kind::tuple) && state.items().size() > properties_field::kCount;
}

/// Reads a TensorStorageMetadata, without its chunks.
Entry read_tensor_entry(std::string key, Value value) {
  Shape shape = pickle::to_shape(pickle::get_field(value, "size", tensor_metadata_field::kSize));
  const Value properties =
      pickle::get_field(value, "properties", tensor_metadata_field::kProperties);
  const auto is_true = [](Value flag) { return flag.is(Kind::boolean) && flag.integer() != 0; };
  const DType dtype =
      torch_save::parse_dtype(tensor_property(properties, "dtype", properties_field::kDType));
  const TensorTraits traits{
      .requires_grad =
          is_true(tensor_property(properties, "requires_grad", properties_field::kRequiresGrad)),
      .pin_memory =
          is_true(tensor_property(properties, "pin_memory", properties_field::kPinMemory))};
  return Entry({.key = std::move(key), .dtype = dtype, .shape = std::move(shape)}, {}, traits);
}

/// Reads a nesting path as PyTorch's own planner writes it: a name, then names and positions.
/// Returns nothing for any other value.
std::optional<NestingPath> read_path(Value value, WorkBudget& budget) {
  if (!value.is(Kind::tuple) || value.items().empty() || !value.items()[0].is(Kind::text)) {
    return std::nullopt;
  }
  require_nesting(static_cast<int>(value.items().size()));
  NestingPath path;
  path.reserve(value.items().size());
  for (const Value& step : value.items()) {
    budget.spend(kPathStepCost + (step.has_bytes() ? step.bytes().size() : 0));
    if (step.is(Kind::text)) {
      path.emplace_back(std::string(step.text()));
    } else if (step.is(Kind::integer) && step.integer() >= 0) {
      path.push_back(PathStep::position(step.integer()));
    } else {
      return std::nullopt;
    }
  }
  return path;
}

/// The planner's data spells each nested key a second time, as a path, which can show a flipped
/// bit. A script that renames keys may leave their paths as they were, so it takes more than a
/// mismatch to prove damage: only one key may differ from its path, and only in one bit.
class KeySpellings {
 public:
  void compare(std::string_view key, const NestingPath& path) {
    if (joins_to(path, key)) return;
    ++mismatches_;
    if (mismatches_ > 1) return;
    key_ = key;
    joined_path_ = join_path(path);
  }

  [[nodiscard]] std::optional<Finding> find_garbled_key(const std::string& file) const {
    if (mismatches_ != 1 || !differs_in_one_bit(key_, joined_path_)) return std::nullopt;
    return make_finding(
        Code::bad_metadata,
        {.key = key_,
         .file = file,
         .message = fmt::format("the index also spells this key {}, so a bit of one is flipped",
                                quote(joined_path_))});
  }

 private:
  static bool joins_to(const NestingPath& path, std::string_view key) {
    for (const PathStep& step : path) {
      if (&step != path.data()) {
        if (!key.starts_with('.')) return false;
        key.remove_prefix(1);
      }
      if (!key.starts_with(step.text())) return false;
      key.remove_prefix(step.text().size());
    }
    return key.empty();
  }

  size_t mismatches_ = 0;
  std::string key_;
  std::string joined_path_;
};

/// Reads all of `content` into `buffer`, on several threads, since one fills fresh memory slowly.
std::span<char> read_in_blocks(const Readable& content, Buffer& buffer, int threads) {
  constexpr int64_t kBlockBytes = 16 * kMiB;
  const std::span<char> bytes = buffer.get(content.size());
  prefer_huge_pages(bytes.data(), bytes.size());
  parallel_for(ceil_div(content.size(), kBlockBytes),
               std::max(threads, content.requests().in_flight), [&](int, size_t block) {
                 const std::span<char> rest = bytes.subspan(block * kBlockBytes);
                 content.read(static_cast<int64_t>(block) * kBlockBytes,
                              rest.first(std::min(kBlockBytes, std::ssize(rest))));
               });
  return bytes;
}

class IndexParser {
 public:
  IndexParser(const Readable& content, const IndexFile& file, StateDictBuilder& builder,
              FileTable& files, int threads)
      : bytes_(read_in_blocks(content, buffer_, threads)),
        file_(file),
        builder_(builder),
        files_(files),
        threads_(threads),
        rows_(view_of(bytes_)),
        budget_(content.size() / 4, "the index") {}

  /// With `condense`, throws pickle::CondensedValue if a condensed object must be written out
  /// again. The builder is then unchanged.
  Index parse(bool condense) {
    const pickle::Decoded decoded =
        pickle::decode_consuming(bytes_, document_, condense ? &rows_ : nullptr, threads_);
    document_.settle();
    const Value root = decoded.root;
    const std::optional<Value> entries =
        pickle::find_field(root, "state_dict_metadata", metadata_field::kStateDictMetadata);
    if (!entries || (root.is(Kind::call) && !root.name().ends_with("Metadata"))) {
      warn_of_suspects(builder_, file_, decoded.globals);
      throw_damage("it holds {}, not a Metadata object", pickle::describe_kind(root));
    }
    index_.extras.unknown_names = check_classes(decoded);
    const pickle::Values& items = require_mapping(*entries, "state_dict_metadata");
    const Value entry_attributes = document_.make(Kind::dict);
    reserve_huge(index_.entries, items.size() / 2);
    by_key_.reserve(items.size() / 2);
    keys_.reserve(items.size() / 2);
    for (size_t i = 0; i < items.size(); i += 2) {
      read_entry(items[i], items[i + 1], entry_attributes);
    }
    read_extras(decoded, entry_attributes);
    rows_.free_chunk_rows();

    warn_of_suspects(builder_, file_, decoded.globals);
    for (Finding& finding : findings_) builder_.report(std::move(finding));
    const Value storage =
        pickle::find_field(root, "storage_data", metadata_field::kStorageData).value_or(Value());
    if (storage.is(Kind::none)) return std::move(index_);
    const pickle::Values& stored = require_mapping(storage, "storage_data");
    // The records take the room of the two tables that have been read.
    for (const Value table : {*entries, planner_data_of(root)}) {
      pickle::Values* spent = pickle::mapping_items(table);
      if (spent == nullptr || spent == &stored || table.node().shared) continue;
      spent->clear();
      spent->shrink_to_fit();
    }
    read_storage(stored);
    return std::move(index_);
  }

 private:
  void read_entry(Value key, Value value, Value entry_attributes) {
    require_key_length(key.text().size());
    budget_.spend(key.text().size());
    const auto is_same = [&](size_t other) { return keys_[other] == key.text(); };
    if (by_key_.find_or_add(hash_text(key.text()), keys_.size(), is_same) != keys_.size()) {
      throw_damage("it lists {} twice", quote(key.text()));
    }
    const std::optional<Value> chunks =
        pickle::find_field(value, "chunks", tensor_metadata_field::kChunks);
    if (!chunks && !value.name().ends_with("BytesStorageMetadata")) {
      throw_damage("the entry of {} is {}", quote(key.text()), pickle::describe_kind(value));
    }
    require_class(value, chunks ? "TensorStorageMetadata" : "BytesStorageMetadata");
    Entry entry = chunks ? read_tensor_entry(std::string(key.text()), value)
                         : Entry({.key = std::string(key.text()), .is_tensor = false});
    if (chunks) {
      read_chunks(chunks->sequence(), entry);
      if (has_strides(value)) index_.extras.has_strides = true;
    } else {
      entry.add_chunk({}, {});
    }
    index_.entries.push_back(std::move(entry));
    keys_.push_back(key.text());
    const size_t node_count = document_.node_count();
    const Value unknown = attributes_except(value, {"properties", "size", "chunks"});
    if (unknown.items().empty()) {
      document_.rewind(node_count);
    } else {
      entry_attributes.items().insert(entry_attributes.items().end(), {key, unknown});
    }
  }

  void read_chunks(const pickle::Values& chunks, Entry& entry) {
    budget_.spend(chunks.size() * kChunkDimCost * (entry.shape.size() + 1));
    BoxList boxes(entry.shape.size());
    boxes.reserve(chunks.size());
    for (const Value& chunk : chunks) {
      if (chunk.is_object()) require_class(chunk, "ChunkStorageMetadata");
      const IndexRows::ChunkRow row = rows_.chunk(chunk);
      const Dims offsets = rows_.numbers(row.offsets);
      const Dims sizes = rows_.numbers(row.sizes);
      if (offsets.size() == entry.shape.size() && sizes.size() == entry.shape.size()) {
        boxes.push_back({offsets.data(), sizes.data(), sizes.size()});
      } else if (!entry.unusable()) {
        entry.mark_unusable();
        findings_.push_back(wrong_ndim_finding(entry, offsets, sizes));
      }
    }
    SharedVector<Chunk> unplaced;
    std::fill_n(unplaced.grow(boxes.size()), boxes.size(), Chunk());
    entry.set_chunks(box_lists_.shared(boxes), std::move(unplaced));
  }

  /// A dict of the object's attributes that are not among `known`.
  Value attributes_except(Value object, std::initializer_list<std::string_view> known) {
    const Value others = document_.make(Kind::dict);
    if (!object.is_object()) return others;
    for (const Value& dict : pickle::state_dicts(object.part(pickle::ObjectPart::state))) {
      for (size_t i = 0; dict.is(Kind::dict) && i < dict.items().size(); i += 2) {
        budget_.spend(kAttributeCost);
        if (std::find(known.begin(), known.end(), dict.items()[i].text()) != known.end()) continue;
        others.items().insert(others.items().end(), {dict.items()[i], dict.items()[i + 1]});
      }
    }
    return others;
  }

  /// Gives the entries their paths. Returns false, and sets none, if the data is a custom
  /// planner's, which must be carried along as it is.
  bool read_paths(Value planner_data) {
    if (planner_data.is(Kind::none)) return true;
    if (!planner_data.is(Kind::dict)) return false;
    size_t latest = 0;
    const pickle::Values& items = planner_data.items();
    KeySpellings spellings;
    for (size_t i = 0; i < items.size(); i += 2) {
      std::optional<NestingPath> path = read_path(items[i + 1], budget_);
      if (!path || !items[i].is(Kind::text) || items[i].text().size() > limits::kKeyBytes) {
        for (Entry& entry : index_.entries) entry.set_path({});
        return false;
      }
      const size_t entry = find_entry(items[i].text(), latest);
      if (entry < keys_.size()) {
        spellings.compare(keys_[entry], *path);
        index_.entries[entry].set_path(PackedPath(*path, keys_[entry]));
        latest = entry;
      }
    }
    if (std::optional<Finding> finding = spellings.find_garbled_key(file_.name)) {
      findings_.push_back(std::move(*finding));
    }
    return true;
  }

  void read_extras(const pickle::Decoded& decoded, Value entry_attributes) {
    IndexExtras& extras = index_.extras;
    // all_local_plans and storage_meta are not carried along: they describe the old save.
    const Value attributes =
        attributes_except(decoded.root, {"state_dict_metadata", "planner_data", "storage_data",
                                         "storage_meta", "version", "all_local_plans"});
    const Value planner_data = planner_data_of(decoded.root);
    const bool understood = read_paths(planner_data);
    if (!understood) {
      attributes.items().insert(attributes.items().end(),
                                {document_.text("planner_data"), planner_data});
    }
    extras.attributes =
        pickle::encode(document_.make(Kind::tuple, {attributes, entry_attributes}), budget_);
    for (const char* name : {"mcore_data", "all_local_plans"}) {
      const Value* found = pickle::find_attribute(decoded.root, name);
      if (found != nullptr && !found->is(Kind::none)) extras.attribute_names.insert(name);
    }
    for (const Value& global : decoded.globals) {
      budget_.spend(global.module().size() + global.name().size());
      extras.classes.insert(pickle::full_name(global));
    }
    const Value version =
        pickle::find_field(decoded.root, "version", metadata_field::kVersion).value_or(Value());
    if (version.is(Kind::text)) extras.version = shorten(version.text(), 40);
    const Value save =
        pickle::find_field(decoded.root, "storage_meta", metadata_field::kStorageMeta)
            .value_or(Value());
    // PyTorch's reader sets an attribute of it.
    if (!save.is(Kind::none) && !save.is_object()) {
      throw_damage("its storage_meta is {}", pickle::describe_kind(save));
    }
    require_class(save, "StorageMeta");
    extras.has_save_modules = pickle::find_attribute(save, "modules") != nullptr;
  }

  void read_storage(const pickle::Values& items) {
    constexpr size_t kManyItems = 100'000;
    const std::vector<std::vector<PlacedRecord>> by_entry = add_records(items);
    // Attach entry by entry. The index's own order, rank by rank, would keep missing the cache.
    parallel_for(by_entry.size(), items.size() > kManyItems ? threads_ : 1, [&](int, size_t entry) {
      if (index_.entries[entry].chunks().size() > 1) {
        attach_records(index_.entries[entry], by_entry[entry], rows_);
      }
    });
  }

  /// The position of the entry with this key, or the count of entries if there is none. Records
  /// mostly go through the entries in order, or stay with one, so trying those near the `latest`
  /// spares hashing the key.
  [[nodiscard]] size_t find_entry(std::string_view key, size_t latest) const {
    for (const size_t guess : {latest + 1, latest}) {
      if (guess < keys_.size() && is_same_text(keys_[guess], key)) return guess;
    }
    return by_key_
        .find(hash_text(key), [&](size_t other) { return is_same_text(keys_[other], key); })
        .value_or(keys_.size());
  }

  /// Returns the records of the entries that have several chunks. The others get theirs at once.
  std::vector<std::vector<PlacedRecord>> add_records(const pickle::Values& items) {
    std::vector<std::vector<PlacedRecord>> by_entry(index_.entries.size());
    builder_.reserve_records(items.size() / 2);
    size_t position = 0;
    std::optional<IndexRows::Name> file_name;
    FileTable::File file;
    for (size_t i = 0; i < items.size(); i += 2) {
      if (items[i].is_object()) require_class(items[i], "MetadataIndex");
      if (items[i + 1].is_object()) require_class(items[i + 1], "_StorageInfo");
      const IndexRows::KeyRow key = rows_.key(items[i]);
      const IndexRows::StorageRow storage = rows_.storage(items[i + 1]);
      budget_.spend((key.key.count + storage.file.count) / 16);
      position = find_entry(rows_.text(key.key), position);
      if (position == keys_.size()) continue;
      // PyTorch lists a file's records in a row, so the file seldom needs looking up.
      if (file_name != storage.file) {
        file_name = storage.file;
        file = files_.find(rows_.text(storage.file));
      }
      Entry& entry = index_.entries[position];
      const PlacedRecord placed{
          key.offsets, key.hint, file.rank,
          builder_.add_record(
              {.stored = storage.bytes, .file = file.number, .codec = storage.codec})};
      if (entry.chunks().size() <= 1) {
        attach_records(entry, {&placed, 1}, rows_);
        continue;
      }
      if (by_entry[position].empty()) by_entry[position].reserve(entry.chunks().size());
      by_entry[position].push_back(placed);
    }
    return by_entry;
  }

  Buffer buffer_;
  std::span<char> bytes_;
  const IndexFile& file_;
  StateDictBuilder& builder_;
  FileTable& files_;
  int threads_;
  pickle::Document document_;
  IndexRows rows_;
  WorkBudget budget_;
  Index index_;
  std::vector<Finding> findings_;
  std::vector<std::string_view> keys_;  ///< The entries' keys, which point into the pickle.
  PositionIndex by_key_;
  BoxListPool box_lists_;
};

}  // namespace

std::optional<int> rank_of_data_file(std::string_view name) {
  const std::vector<int64_t> numbers = match_numbers("__#_#.distcp", name);
  if (numbers.empty() || numbers[0] >= limits::kRanks) return std::nullopt;
  return static_cast<int>(numbers[0]);
}

FileTable::File FileTable::find(std::string_view name) {
  auto found = by_name_.find(name);
  if (found == by_name_.end()) {
    const std::string& kept = names_.emplace_back(name);
    const uint32_t number = builder_.add_file(
        {.name = kept,
         .content = is_safe_path(kept) ? builder_.origin().folder.open(kept) : nullptr});
    // Files with other names count as a rank each.
    const int rank = rank_of_data_file(name_of(kept))
                         .value_or(static_cast<int>(by_name_.size() % limits::kRanks));
    found = by_name_.emplace(kept, File{number, rank}).first;
  }

  return found->second;
}

Index parse_index(const Readable& content, const IndexFile& file, StateDictBuilder& builder,
                  FileTable& files, int threads) {
  try {
    return IndexParser(content, file, builder, files, threads).parse(/*condense=*/true);
  } catch (const pickle::CondensedValue&) {
    // An attribute that must be carried along has chunks of its own in it.
    return IndexParser(content, file, builder, files, threads).parse(/*condense=*/false);
  }
}

}  // namespace shardkit::dcp
