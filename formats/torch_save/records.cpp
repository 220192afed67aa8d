#include "formats/torch_save/records.hpp"

#include <algorithm>
#include <deque>
#include <map>
#include <set>
#include <unordered_set>

#include "formats/pickle/access.hpp"
#include "formats/pickle/encode.hpp"
#include "formats/pickle/globals.hpp"
#include "formats/pickle/value_text.hpp"
#include "formats/torch_save/archive.hpp"
#include "formats/torch_save/importer.hpp"
#include "formats/torch_save/record_edits.hpp"
#include "formats/torch_save/viewed_bytes.hpp"
#include "formats/torch_save/zip_writer.hpp"
#include "lib/base/sha256.hpp"
#include "lib/base/text.hpp"
#include "lib/numeric/dtype.hpp"

namespace shardkit::torch_save {
namespace {

using pickle::Kind;
using pickle::Value;

/// A module keeps its children in these dicts, which the keys of its state dict leave out.
bool is_table_of_module(Value key) {
  return key.is_text("_modules") || key.is_text("_parameters") || key.is_text("_buffers");
}

/// Finds the tensors of floats that an archive's value reaches, each once, such as those inside a
/// module, a tuple, a sparse tensor or a subclass. It keeps its own stack, since objects may be
/// nested to any depth.
class FloatFinder {
 public:
  explicit FloatFinder(Archive& archive) : archive_(archive) {}

  InnerFloats run() {
    pending_.push_back({.value = archive_.root()});
    while (!pending_.empty()) {
      const Place place = pending_.back();
      pending_.pop_back();
      visit(place);
    }
    if (!std::includes(viewed_storages_.begin(), viewed_storages_.end(), float_storages_.begin(),
                       float_storages_.end())) {
      found_.complete = false;
    }
    return std::move(found_);
  }

 private:
  /// A dict's key or a position, and the step before it.
  struct Step {
    Value key;
    std::optional<size_t> previous;
  };
  struct Place {
    Value value;
    std::optional<size_t> last_step;
    /// Positions among the arguments of a call would mean nothing to a reader.
    bool has_meaningful_positions = true;
  };

  void visit(const Place& place) {
    const Value value = place.value;
    if (!value.has_node() || value.is(Kind::global)) return;
    const bool is_new = seen_.insert(&value.node()).second;
    if (!is_new) return;
    if (value.is(Kind::persistent)) {
      const StorageRef storage = parse_storage(value.items()[0]);
      if (is_floating(storage.dtype)) float_storages_.insert(storage.key);
      return;
    }
    if (const std::optional<PlainTensor> tensor = view_made_by(value)) add(*tensor, place);
    // The items go on the stack backwards, so that they are visited in their own order.
    for (size_t i = value.items().size(); i-- > 0;) {
      if (value.items()[i].has_node()) pending_.push_back(place_of_item(place, i));
    }
  }

  std::optional<PlainTensor> view_made_by(Value value) {
    try {
      return as_storage_view(value);
    } catch (const Fault&) {
      throw;
    } catch (const Error&) {
      // The tensor's dtype is unknown, which is no damage.
      found_.complete = false;
      return std::nullopt;
    }
  }

  Place place_of_item(const Place& parent, size_t position) {
    const pickle::Values& items = parent.value.items();
    Place place = parent;
    place.value = items[position];
    if (parent.value.is_object()) {
      place.has_meaningful_positions = place.value.is(Kind::list);
    } else if (parent.value.is(Kind::dict) && position % 2 == 1) {
      place.has_meaningful_positions = true;
      if (!is_table_of_module(items[position - 1])) add_step(place, items[position - 1]);
    } else if (parent.value.is_sequence() && parent.has_meaningful_positions) {
      add_step(place, pickle::integer(static_cast<int64_t>(position)));
    }
    return place;
  }

  void add_step(Place& place, Value key) {
    steps_.push_back({key, place.last_step});
    place.last_step = steps_.size() - 1;
  }

  /// Only the end of a very long name is given.
  [[nodiscard]] std::string name_at(const Place& place) const {
    constexpr size_t kMostSteps = 16;
    constexpr size_t kMostStepBytes = 64;
    std::vector<std::string> words;
    for (std::optional<size_t> step = place.last_step; step && words.size() < kMostSteps;
         step = steps_[*step].previous) {
      const Value key = steps_[*step].key;
      words.push_back(key.is(Kind::text) ? shorten(key.text(), kMostStepBytes)
                                         : pickle::to_repr(key, kMostStepBytes));
    }
    std::reverse(words.begin(), words.end());
    return join(words, ".");
  }

  void add(const PlainTensor& tensor, const Place& place) {
    viewed_storages_.insert(tensor.storage.key);
    if (!is_floating(tensor.dtype)) return;
    std::string name = name_at(place);
    // A tensor becomes an entry, which costs far more memory than its few bytes of pickle.
    constexpr size_t kTensorCost = 256;
    constexpr size_t kDimCost = 16;
    archive_.budget().spend(kTensorCost + kDimCost * tensor.shape.size() + name.size());
    found_.tensors.push_back({.name = std::move(name),
                              .header = {.data = archive_.storage(tensor.storage),
                                         .dtype = tensor.dtype,
                                         .shape = tensor.shape,
                                         .view = tensor.view}});
  }

  Archive& archive_;
  std::vector<Place> pending_;
  std::vector<Step> steps_;
  std::unordered_set<const pickle::Node*> seen_;
  std::set<std::string_view> float_storages_;
  std::set<std::string_view> viewed_storages_;
  InnerFloats found_;
};

std::string storage_digest(const Readable& record, ByteRange range) {
  constexpr int64_t kBlock = 64 * kKiB;
  Sha256 hash;
  for (int64_t done = 0; done < range.length; done += kBlock) {
    hash.add(record.read({range.offset + done, std::min(kBlock, range.length - done)}));
  }
  return hash.finish();
}

std::string value_fingerprint(const Readable& record, bool only_viewed) {
  Archive archive(record);
  const ViewedBytes viewed(only_viewed ? archive.root() : Value(), archive.budget());
  const auto content = std::make_shared<Slice>(record, ByteRange{0, record.size()});
  std::map<std::string_view, std::string> digests;
  // The device is left out: each rank names its own.
  return pickle::fingerprint(archive.root(), [&](pickle::Value id) {
    const StorageRef storage = parse_storage(id);
    std::string& digest = digests[storage.key];
    if (digest.empty()) {
      const ByteRange range = archive.storage(storage).bytes;
      const std::shared_ptr<const Readable> blanked = viewed.blanked(storage, content, range);
      digest =
          blanked ? storage_digest(*blanked, {0, range.length}) : storage_digest(record, range);
    }
    return digest + std::string(dtype_name(storage.dtype));
  });
}

std::optional<std::string> abbreviate_tensor(pickle::Value value) {
  const std::optional<PlainTensor> tensor = as_plain_tensor(value);
  if (!tensor) return std::nullopt;
  return fmt::format("tensor({} {})", dtype_name(tensor->dtype), format_shape(tensor->shape));
}

/// PyTorch pickles a sparse tensor as a layout and a tuple: one or two tensors of indices, the
/// values and the shape.
std::optional<std::string> abbreviate_sparse_tensor(pickle::Value value) {
  if (!value.is(pickle::Kind::call) || !value.is_named("_rebuild_sparse_tensor")) {
    return std::nullopt;
  }
  const pickle::Values& items = value.arguments(2)[1].sequence(3);
  const size_t values_at = as_plain_tensor(items[2]) ? 2 : 1;
  const std::optional<PlainTensor> values = as_plain_tensor(items[values_at]);
  if (!values || values_at + 1 == items.size()) return std::nullopt;
  return fmt::format("sparse tensor({} {})", dtype_name(values->dtype),
                     format_shape(pickle::to_shape(items[values_at + 1])));
}

std::optional<std::string> abbreviate_any_tensor(pickle::Value value) {
  const std::optional<std::string> plain = abbreviate_tensor(value);
  return plain ? plain : abbreviate_sparse_tensor(value);
}

class ZipRecordParser final : public RecordParser {
 public:
  TensorHeader read_tensor(const Readable& record) override {
    zip_.open(record);
    check_bookkeeping(zip_);
    const DecodedHeader& decoded = decode_header(zip_.read(zip_.get("data.pkl")));
    TensorHeader header = decoded.header;
    if (header.foreign_type.empty()) header.data = locate_storage(zip_, decoded.storage);
    return header;
  }

  std::optional<TensorHeader> read_tensor_head(std::string_view head) override {
    const std::vector<zip::LeadingMember> members = zip::leading_members(head);
    if (members.empty() || members[0].name != "data.pkl" || !members[0].data) return std::nullopt;
    const DecodedHeader& decoded = decode_header(*members[0].data);
    for (const zip::LeadingMember& member : members) {
      if (member.name == "byteorder" && member.data) require_little_endian(*member.data);
      if (!decoded.header.foreign_type.empty() || member.name != decoded.storage.member_name()) {
        continue;
      }
      TensorHeader header = decoded.header;
      header.data.bytes = {member.data_offset, decoded.storage.bytes};
      return header;
    }
    return std::nullopt;
  }

  RecordContents read_contents(const Readable& record) override {
    refuse_pre_zip(record);
    Archive archive(record);
    RecordContents contents{archive.members(), pickle::suspect_callables(archive.globals())};
    contents.has_float_tensors =
        std::any_of(archive.globals().begin(), archive.globals().end(), names_float_type);
    contents.has_quantized_tensors = std::ranges::any_of(
        archive.globals(), [](Value global) { return global.is_named("_rebuild_qtensor"); });
    contents.requirements = pickle::requirements_of(archive.globals());
    return contents;
  }

  InnerFloats find_inner_floats(const Readable& record) override {
    Archive archive(record);
    return FloatFinder(archive).run();
  }

  void add_flattened(StateDictBuilder& builder, const DataFile& record,
                     const NestingPath& path) override {
    Importer importer(builder, record, /*rank=*/0);
    importer.for_each_leaf(importer.leaves(path),
                           [&](const Leaf& leaf) { importer.add_whole(leaf.path, leaf.value); });
  }

  bool same_value(const Readable& a, const Readable& b) override {
    return same_bytes(a, b) ||
           value_fingerprint(a, /*only_viewed=*/true) == value_fingerprint(b, /*only_viewed=*/true);
  }

  std::string value_digest(const Readable& record) override {
    Sha256 hash;
    hash.add(value_fingerprint(record, /*only_viewed=*/false));
    return hash.finish();
  }

  std::string value_as_text(const Readable& record, std::string_view key,
                            size_t most_bytes) override {
    return pickle::to_masked_repr(Archive(record).root(), key, most_bytes, abbreviate_any_tensor);
  }

  std::string with_value(const Readable& record, std::string_view json) override {
    Archive archive(record);
    const pickle::Value value = pickle::value_from_json(archive.root(), json, archive.document());
    WorkBudget budget(record.size() + std::ssize(json), "the value");
    return zip::archive_of_pickle(pickle::encode(value, budget));
  }

  std::vector<std::string> parameter_names(const Readable& record) override {
    return list_parameter_names(record);
  }

  std::shared_ptr<const Readable> with_parameter_names(
      const std::shared_ptr<const Readable>& record,
      const std::map<std::string, std::string, std::less<>>& new_names) override {
    return new_names.empty() ? nullptr : rename_parameters(record, new_names);
  }

  std::shared_ptr<const Readable> with_unviewed_blanked(
      const std::shared_ptr<const Readable>& record) override {
    return blank_unviewed_bytes(record);
  }

  std::string value_as_json(const Readable& record) override {
    Archive archive(record);
    return pickle::to_json_text(archive.root(), archive.budget(), abbreviate_tensor);
  }

 private:
  struct DecodedHeader {
    std::string pickled;
    StorageRef storage;  ///< Points into `pickled`.
    TensorHeader header;
  };

  /// Chunks of one size have the same pickle, and few sizes take turns, so most records need no
  /// decoding.
  const DecodedHeader& decode_header(std::string_view pickled) {
    constexpr size_t kMostKept = 8;
    constexpr size_t kLongestKeptBytes = 4 * kKiB;
    for (const std::unique_ptr<DecodedHeader>& known : recent_) {
      if (known->pickled == pickled) return *known;
    }
    // A long pickle stays only until the next one is decoded, which bounds the memory.
    if (!recent_.empty() && recent_.front()->pickled.size() > kLongestKeptBytes) {
      recent_.pop_front();
    }
    if (recent_.size() == kMostKept) recent_.pop_back();
    auto decoded = std::make_unique<DecodedHeader>();
    decoded->pickled = pickled;
    document_.rewind(0);
    const pickle::Value root = pickle::decode(decoded->pickled, document_).root;
    if (std::optional<PlainTensor> tensor = as_plain_tensor(root)) {
      decoded->storage = tensor->storage;
      decoded->header = {.dtype = tensor->dtype,
                         .shape = std::move(tensor->shape),
                         .view = std::move(tensor->view),
                         .quantization = tensor->quantization,
                         .unwrapped = tensor->unwrapped,
                         .wrapper_type = std::move(tensor->wrapper_type)};
    } else if (const std::optional<ForeignTensor> foreign = as_foreign_tensor(root)) {
      decoded->header = {.foreign_type = foreign->type};
    } else if (root.is_object()) {
      decoded->header = {.foreign_type = pickle::full_name(root)};
    } else {
      throw_damage(Code::record_mismatch, "it holds {}, but the index says a tensor",
                   pickle::describe_kind(root));
    }
    return *recent_.emplace_front(std::move(decoded));
  }

  zip::Reader zip_;
  pickle::Document document_;
  std::deque<std::unique_ptr<DecodedHeader>> recent_;
};

}  // namespace

std::unique_ptr<RecordParser> make_record_parser() { return std::make_unique<ZipRecordParser>(); }

}  // namespace shardkit::torch_save
