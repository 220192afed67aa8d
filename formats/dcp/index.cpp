#include "formats/dcp/index.hpp"

#include <algorithm>

#include "formats/common/index_file.hpp"
#include "formats/dcp/placed_records.hpp"
#include "formats/dcp/rows.hpp"
#include "formats/pickle/access.hpp"
#include "formats/pickle/encode.hpp"
#include "formats/torch_save/tensor_pickle.hpp"
#include "lib/model/findings.hpp"
#include "lib/support/huge_pages.hpp"
#include "lib/text/format.hpp"

namespace shardkit::dcp {
namespace {

using pickle::Kind;
using pickle::Value;

const std::vector<Value>& require_mapping(Value value, std::string_view name) {
  const std::vector<Value>* items = pickle::mapping_items(value);
  if (items == nullptr)
    throw_damage("its {} is {}, not a dict", name, pickle::describe_kind(value));
  return *items;
}

/// A string that the pickle fetches again is known by its address.
bool same_text(std::string_view a, std::string_view b) {
  return a.size() == b.size() && (a.data() == b.data() || a == b);
}

void read_properties(Value properties, Entry& entry) {
  const Value state = properties.part(pickle::ObjectPart::state);
  const auto field = [&](std::string_view name, size_t position) {
    if (state.is(Kind::tuple) && state.items().size() >= 5) return state.items()[position];
    return pickle::find_field(properties, name, position).value_or(Value());
  };
  const auto flag = [](Value value) { return value.is(Kind::boolean) && value.integer() != 0; };
  entry.dtype = torch_save::parse_dtype(field("dtype", 0));
  entry.requires_grad = flag(field("requires_grad", 2));
  entry.pin_memory = flag(field("pin_memory", 4));
}

/// Nothing unless it is what PyTorch's own planner writes: a name, then names and positions.
std::optional<NestingPath> read_path(Value value, WorkBudget& budget) {
  if (!value.is(Kind::tuple) || value.items().empty() || !value.items()[0].is(Kind::text)) {
    return std::nullopt;
  }
  require_nesting(static_cast<int>(value.items().size()));
  NestingPath path;
  for (const Value& step : value.items()) {
    budget.spend(32 + (step.has_bytes() ? step.bytes().size() : 0));
    if (step.is(Kind::text)) {
      path.emplace_back(std::string(step.text()));
    } else if (step.is(Kind::integer) && step.integer() >= 0) {
      path.emplace_back(step.integer());
    } else {
      return std::nullopt;
    }
  }
  return path;
}

class IndexParser {
 public:
  IndexParser(std::string_view bytes, const std::string& name, Checkpoint& checkpoint,
              FileTable& files)
      : bytes_(bytes),
        name_(name),
        checkpoint_(checkpoint),
        files_(files),
        rows_(bytes),
        budget_(std::ssize(bytes) / 4, "the index") {}

  /// Throws pickle::CondensedValue, having changed nothing, if `condense` was too hopeful.
  Index parse(bool condense) {
    const pickle::Decoded decoded =
        pickle::decode(bytes_, document_, condense ? &rows_ : nullptr, checkpoint_.index_threads);
    const Value root = decoded.root;
    const std::optional<Value> entries = pickle::find_field(root, "state_dict_metadata", 0);
    if (!entries || (root.is(Kind::call) && !root.name().ends_with("Metadata"))) {
      report_suspect_callables(checkpoint_, name_, decoded.globals);
      throw_damage("it holds {}, not a Metadata object", pickle::describe_kind(root));
    }
    const std::vector<Value>& items = require_mapping(*entries, "state_dict_metadata");
    const Value entry_attributes = document_.make(Kind::dict);
    index_.entries.reserve(items.size() / 2);
    for (size_t i = 0; i < items.size(); i += 2) {
      read_entry(items[i], items[i + 1], entry_attributes);
    }
    read_extras(decoded, entry_attributes);
    rows_.forget_chunks();

    report_suspect_callables(checkpoint_, name_, decoded.globals);
    for (Finding& finding : findings_) checkpoint_.report(std::move(finding));
    const Value storage = pickle::find_field(root, "storage_data", 2).value_or(Value());
    if (!storage.is(Kind::none)) read_storage(require_mapping(storage, "storage_data"));
    return std::move(index_);
  }

 private:
  void read_entry(Value key, Value value, Value entry_attributes) {
    require_key_length(key.text().size());
    budget_.spend(key.text().size());
    if (!by_key_.emplace(key.text(), index_.entries.size()).second) {
      throw_damage("it lists {} twice", quote(key.text()));
    }
    const std::optional<Value> chunks = pickle::find_field(value, "chunks", 2);
    if (!chunks && !value.name().ends_with("BytesStorageMetadata")) {
      throw_damage("the entry of {} is {}", quote(key.text()), pickle::describe_kind(value));
    }
    Entry entry = make_entry(
        {.key = std::string(key.text()),
         .is_tensor = chunks.has_value(),
         .shape = chunks ? pickle::to_shape(pickle::get_field(value, "size", 1)) : Shape()});
    if (chunks) {
      read_properties(pickle::get_field(value, "properties", 0), entry);
      read_chunks(chunks->sequence(), entry);
    } else {
      entry.add_chunk({}, {});
    }
    index_.entries.push_back(std::move(entry));
    keys_.push_back(key.text());
    const Value unknown = attributes_except(value, {"properties", "size", "chunks"});
    if (!unknown.items().empty()) {
      entry_attributes.items().insert(entry_attributes.items().end(), {key, unknown});
    }
  }

  void read_chunks(const std::vector<Value>& chunks, Entry& entry) {
    budget_.spend(chunks.size() * 16 * (entry.shape.size() + 1));
    entry.boxes.reserve(chunks.size());
    entry.chunks.reserve(chunks.size());
    for (const Value& chunk : chunks) {
      const IndexRows::ChunkRow row = rows_.chunk(chunk);
      const Dims offsets = rows_.numbers(row.offsets);
      const Dims sizes = rows_.numbers(row.sizes);
      if (offsets.size() == entry.shape.size() && sizes.size() == entry.shape.size()) {
        entry.add_chunk({offsets.data(), sizes.data(), sizes.size()}, {});
      } else if (!std::exchange(entry.unusable, true)) {
        findings_.push_back(wrong_ndim_finding(entry, offsets, sizes));
      }
    }
  }

  /// A dict of the object's other attributes.
  Value attributes_except(Value object, std::initializer_list<std::string_view> known) {
    const Value others = document_.make(Kind::dict);
    if (!object.is_object()) return others;
    for (const Value& dict : pickle::state_dicts(object.part(pickle::ObjectPart::state))) {
      for (size_t i = 0; dict.is(Kind::dict) && i < dict.items().size(); i += 2) {
        budget_.spend(32);
        if (std::find(known.begin(), known.end(), dict.items()[i].text()) != known.end()) continue;
        others.items().insert(others.items().end(), {dict.items()[i], dict.items()[i + 1]});
      }
    }
    return others;
  }

  /// False if it is a custom planner's, which must be carried as it is.
  bool read_paths(Value planner_data) {
    if (planner_data.is(Kind::none)) return true;
    if (!planner_data.is(Kind::dict)) return false;
    std::vector<std::pair<size_t, NestingPath>> paths;
    const std::vector<Value>& items = planner_data.items();
    for (size_t i = 0; i < items.size(); i += 2) {
      std::optional<NestingPath> path = read_path(items[i + 1], budget_);
      if (!path || !items[i].is(Kind::text) || items[i].text().size() > limits::kKeyBytes) {
        return false;
      }
      const auto entry = by_key_.find(items[i].text());
      if (entry != by_key_.end()) paths.emplace_back(entry->second, std::move(*path));
    }
    for (auto& [entry, path] : paths) index_.entries[entry].path = std::move(path);
    return true;
  }

  void read_extras(const pickle::Decoded& decoded, Value entry_attributes) {
    IndexExtras& extras = index_.extras;
    // Cached plans describe the old chunks, and storage_meta the old save.
    const Value attributes =
        attributes_except(decoded.root, {"state_dict_metadata", "planner_data", "storage_data",
                                         "storage_meta", "version", "all_local_plans"});
    const Value planner_data =
        pickle::find_field(decoded.root, "planner_data", 1).value_or(Value());
    if (!read_paths(planner_data)) {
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
    const Value version = pickle::find_field(decoded.root, "version", 4).value_or(Value());
    if (version.is(Kind::text)) extras.version = shorten(version.text(), 40);
    const Value save = pickle::find_field(decoded.root, "storage_meta", 3).value_or(Value());
    extras.has_save_modules = pickle::find_attribute(save, "modules") != nullptr;
  }

  void read_storage(const std::vector<Value>& items) {
    constexpr size_t kManyItems = 100'000;
    const std::vector<std::vector<PlacedRecord>> by_entry = add_records(items);
    // Entry by entry, since going rank by rank through all their chunks would miss the cache each
    // time.
    parallel_for(
        by_entry.size(), items.size() > kManyItems ? checkpoint_.index_threads : 1,
        [&](int, size_t entry) { attach_records(index_.entries[entry], by_entry[entry], rows_); });
  }

  /// The count of entries if there is none. Records mostly go through the entries in order, or stay
  /// with one, so trying those near the `latest` spares hashing the key.
  [[nodiscard]] size_t find_entry(std::string_view key, size_t latest) const {
    for (const size_t guess : {latest + 1, latest}) {
      if (guess < keys_.size() && same_text(keys_[guess], key)) return guess;
    }
    const auto found = by_key_.find(key);
    return found != by_key_.end() ? found->second : keys_.size();
  }

  std::vector<std::vector<PlacedRecord>> add_records(const std::vector<Value>& items) {
    std::vector<std::vector<PlacedRecord>> by_entry(index_.entries.size());
    if (checkpoint_.records.empty()) reserve_huge(checkpoint_.records, items.size() / 2);
    size_t position = 0;
    std::optional<IndexRows::Name> file_name;
    FileTable::File file;
    for (size_t i = 0; i < items.size(); i += 2) {
      const IndexRows::KeyRow key = rows_.key(items[i]);
      const IndexRows::StorageRow storage = rows_.storage(items[i + 1]);
      budget_.spend((key.key.count + storage.file.count) / 16);
      position = find_entry(rows_.text(key.key), position);
      if (position == keys_.size()) continue;
      // PyTorch lists a file's records in a row.
      if (std::exchange(file_name, storage.file) != storage.file) {
        file = files_.find(rows_.text(storage.file));
      }
      if (by_entry[position].empty()) {
        by_entry[position].reserve(index_.entries[position].chunks.size());
      }
      by_entry[position].push_back(
          {key.offsets, key.hint, file.rank,
           checkpoint_.add_record(
               {.stored = storage.bytes, .file = file.number, .codec = storage.codec})});
    }
    return by_entry;
  }

  std::string_view bytes_;
  const std::string& name_;
  Checkpoint& checkpoint_;
  FileTable& files_;
  pickle::Document document_;
  IndexRows rows_;
  WorkBudget budget_;
  Index index_;
  std::vector<Finding> findings_;
  std::vector<std::string_view> keys_;  ///< Of the entries, in the pickle.
  std::unordered_map<std::string_view, size_t> by_key_;
};

}  // namespace

Index parse_index(std::string_view bytes, const std::string& name, Checkpoint& checkpoint,
                  FileTable& files) {
  try {
    return IndexParser(bytes, name, checkpoint, files).parse(/*condense=*/true);
  } catch (const pickle::CondensedValue&) {
    // An attribute that must be carried along has chunks of its own in it.
    return IndexParser(bytes, name, checkpoint, files).parse(/*condense=*/false);
  }
}

}  // namespace shardkit::dcp
