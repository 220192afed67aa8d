#include "formats/torch_save/records.hpp"

#include <algorithm>
#include <deque>
#include <map>

#include "formats/pickle/access.hpp"
#include "formats/pickle/encode.hpp"
#include "formats/pickle/fingerprint.hpp"
#include "formats/pickle/from_json.hpp"
#include "formats/pickle/requirements.hpp"
#include "formats/pickle/show.hpp"
#include "formats/pickle/suspects.hpp"
#include "formats/torch_save/archive.hpp"
#include "formats/torch_save/importer.hpp"
#include "formats/torch_save/inner_floats.hpp"
#include "formats/torch_save/zip_writer.hpp"
#include "lib/base/sha256.hpp"
#include "lib/base/text.hpp"

namespace shardkit::torch_save {
namespace {

std::string storage_digest(const Readable& record, ByteRange range) {
  constexpr int64_t kBlock = 64 * kKiB;
  Sha256 hash;
  for (int64_t done = 0; done < range.length; done += kBlock) {
    hash.add(record.read({range.offset + done, std::min(kBlock, range.length - done)}));
  }
  return hash.finish();
}

std::string value_fingerprint(const Readable& record) {
  Archive archive(record);
  std::map<std::string_view, std::string> digests;
  // The device is left out: each rank names its own.
  return pickle::fingerprint(archive.root(), [&](pickle::Value id) {
    const StorageRef storage = parse_storage(id);
    std::string& digest = digests[storage.key];
    if (digest.empty()) digest = storage_digest(record, archive.storage(storage).bytes);
    return digest + std::string(dtype_name(storage.dtype));
  });
}

std::optional<std::string> abbreviate_tensor(pickle::Value value) {
  const std::optional<PlainTensor> tensor = as_plain_tensor(value);
  if (!tensor) return std::nullopt;
  return fmt::format("tensor({} {})", dtype_name(tensor->dtype), format_shape(tensor->shape));
}

/// PyTorch pickles it as a layout and a tuple of one or two tensors of indices, the values and the
/// shape.
std::optional<std::string> abbreviate_sparse_tensor(pickle::Value value) {
  if (!value.is(pickle::Kind::call) || !value.is_named("_rebuild_sparse_tensor")) {
    return std::nullopt;
  }
  const std::vector<pickle::Value>& parts = value.arguments(2)[1].sequence(3);
  const size_t values_at = as_plain_tensor(parts[2]) ? 2 : 1;
  const std::optional<PlainTensor> values = as_plain_tensor(parts[values_at]);
  if (!values || values_at + 1 == parts.size()) return std::nullopt;
  return fmt::format("sparse tensor({} {})", dtype_name(values->dtype),
                     format_shape(pickle::to_shape(parts[values_at + 1])));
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
    contents.requirements = pickle::requirements_of(archive.globals());
    return contents;
  }

  InnerFloats find_inner_floats(const Readable& record) override {
    Archive archive(record);
    return find_floats_within(archive);
  }

  void add_flattened(StateDictBuilder& builder, const DataFile& record,
                     const NestingPath& path) override {
    Importer importer(builder, record, /*rank=*/0);
    importer.for_each_leaf(importer.leaves(path),
                           [&](const Leaf& leaf) { importer.add_whole(leaf.path, leaf.value); });
  }

  bool same_value(const Readable& a, const Readable& b) override {
    return same_bytes(a, b) || value_fingerprint(a) == value_fingerprint(b);
  }

  std::string value_as_text(const Readable& record, size_t most_bytes) override {
    return pickle::to_repr(Archive(record).root(), most_bytes, abbreviate_any_tensor);
  }

  std::string with_value(const Readable& record, std::string_view json) override {
    Archive archive(record);
    const pickle::Value value = pickle::value_like(archive.root(), json, archive.document());
    WorkBudget budget(record.size() + std::ssize(json), "the value");
    return zip::archive_of_pickle(pickle::encode(value, budget));
  }

  std::string value_as_json(const Readable& record) override {
    Archive archive(record);
    return pickle::to_json_text(archive.root(), archive.budget(), abbreviate_tensor);
  }

 private:
  struct DecodedHeader {
    std::string pickled;
    StorageRef storage;  ///< It points into `pickled`.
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
