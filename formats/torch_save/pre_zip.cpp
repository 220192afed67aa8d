#include "formats/torch_save/pre_zip.hpp"

#include <algorithm>
#include <array>
#include <unordered_set>

#include "formats/pickle/opcodes.hpp"
#include "formats/torch_save/tensor_pickle.hpp"
#include "lib/base/bytes.hpp"
#include "lib/base/limits.hpp"
#include "lib/base/text.hpp"

namespace shardkit::torch_save {
namespace {

using namespace std::string_view_literals;
using pickle::Kind;
using pickle::Value;

/// How the pickle of the magic number starts under each protocol.
constexpr std::array kPreZipStarts = {
    "L119547037146038801333356L"sv,
    "\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"sv,
    "\x80\x03\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"sv,
    "\x80\x04\x95\x0d\0\0\0\0\0\0\0\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"sv,
    "\x80\x05\x95\x0d\0\0\0\0\0\0\0\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"sv,
    "\x80\x04\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"sv,
};

/// The positions in a storage's persistent id. A zip's ids have all but the last.
namespace pre_zip_id {
enum : size_t { kTag, kClass, kKey, kLocation, kElements, kView, kCount };
}
/// Before PyTorch 0.4, a storage could be a view of a range of another.
namespace storage_view {
enum : size_t { kKey, kOffset, kElements, kCount };
}

class PreZipReader {
 public:
  PreZipReader(const Readable& file, pickle::Document& document)
      : file_(file), document_(document) {}

  PreZipFile run() {
    constexpr int64_t kVersion = 1001;
    next_pickle();  // The magic number has been recognised already.
    if (const int64_t version = next_pickle().root.integer(); version != kVersion) {
      throw_damage("it claims version {} of the pre-zip format; there is only {}", version,
                   kVersion);
    }
    next_pickle();  // PyTorch ignores the facts of the system too.
    const int64_t value_offset = position_;
    result_.decoded = next_pickle();
    result_.pickle_bytes = position_ - value_offset;
    respell_all(result_.decoded.root);
    const Value keys = next_pickle().root;
    for (const Value& key : keys.sequence()) locate_next_storage(key.text());
    for (const auto& [key, storage] : named_) {
      if (!result_.storages.contains(key)) throw_damage("its storage {} has no data", quote(key));
    }
    for (const auto& [key, view] : views_) locate_view(key, view);
    result_.trailing_bytes = file_.size() - position_;
    return std::move(result_);
  }

 private:
  struct StorageView {
    std::string_view whole_key;
    ByteRange bytes;
  };

  pickle::Decoded next_pickle() {
    const ByteRange extent = pickle::find_extent(file_, position_);
    position_ += extent.length;
    return pickle::decode(document_.keep(read_all(Slice(file_, extent), limits::kIndexBytes)),
                          document_);
  }

  /// Changes all that `root` reaches to the spelling of a zip, which the rest of shardkit knows.
  void respell_all(Value& root) {
    std::unordered_set<const pickle::Node*> seen;
    std::vector<Value> pending;
    const auto reach = [&](Value& value) {
      if (value.is(Kind::persistent) && tag_of(value) == "module") {
        // A module's class is saved along with its source code, which only serves for a warning.
        value = value.items()[0].sequence(2)[1];
      }
      if (value.has_node() && seen.insert(&value.node()).second) pending.push_back(value);
    };
    reach(root);
    while (!pending.empty()) {
      const Value value = pending.back();
      pending.pop_back();
      if (value.is(Kind::persistent)) respell_storage(value);
      if (is_ordered_dict_of_pairs(value)) respell_ordered_dict(value);
      for (Value& item : value.items()) reach(item);
    }
  }

  static std::string_view tag_of(Value persistent) {
    return persistent_id(persistent).sequence(1)[pre_zip_id::kTag].text();
  }

  static Value persistent_id(Value persistent) {
    require_loadable_id(persistent.items()[0]);
    return persistent.items()[0];
  }

  void respell_storage(Value persistent) {
    const pickle::Values& old = persistent_id(persistent).sequence(pre_zip_id::kCount);
    const Value id = document_.make(Kind::tuple, {old.begin(), old.begin() + pre_zip_id::kView});
    const StorageRef storage = parse_storage(id);
    named_.try_emplace(storage.key, storage);
    if (!old[pre_zip_id::kView].is(Kind::none)) {
      const pickle::Values& view = old[pre_zip_id::kView].sequence(storage_view::kCount);
      id.items()[pre_zip_id::kKey] = view[storage_view::kKey];
      id.items()[pre_zip_id::kElements] = view[storage_view::kElements];
      const StorageRef viewed = parse_storage(id);
      const int64_t offset = view[storage_view::kOffset].integer();
      if (offset < 0 || offset > storage.bytes) throw_view_outside(viewed.key);
      views_[viewed.key] = {storage.key, {offset * element_bytes(storage.dtype), viewed.bytes}};
    }
    persistent.items()[0] = id;
  }

  /// Python 2 pickled an OrderedDict as a call with a list of its [key, value] pairs.
  static bool is_ordered_dict_of_pairs(Value value) {
    return value.is(Kind::call) && value.is_named("OrderedDict") && value.arguments().size() == 1 &&
           value.arguments()[0].is(Kind::list);
  }

  void respell_ordered_dict(Value dict) {
    const pickle::Values& pairs = dict.arguments()[0].items();
    // Each pair takes bytes of the pickle, unless many dicts are made from one list.
    pair_count_ += std::ssize(pairs);
    if (pair_count_ > result_.pickle_bytes) {
      throw_damage(Code::limit, "its dicts hold more items than its pickle has bytes");
    }
    const Value items = document_.make(Kind::dict);
    for (const Value& pair : pairs) {
      const pickle::Values& key_and_value = pair.sequence(2);
      items.items().insert(items.items().end(), {key_and_value[0], key_and_value[1]});
    }
    dict.set_part(pickle::ObjectPart::arguments, document_.make(Kind::tuple));
    dict.set_part(pickle::ObjectPart::dict_items, items);
  }

  void locate_next_storage(std::string_view key) {
    const auto named = named_.find(key);
    if (named == named_.end()) {
      throw_damage("it lists the storage {}, which its pickle does not name", quote(key));
    }
    const StorageRef& storage = named->second;
    const ByteRange count_field{position_, sizeof(int64_t)};
    const ByteRange data{position_ + count_field.length, storage.bytes};
    if (!range_within(data, file_.size())) {
      throw_damage(Code::truncated_file, "a storage ends at byte {}, but the file has only {}",
                   data.offset + data.length, file_.size());
    }
    const auto count = load<int64_t>(file_.read(count_field).data());
    if (const int64_t wanted = storage.bytes / element_bytes(storage.dtype); count != wanted) {
      throw_damage("the storage at byte {} should have {} elements, but claims {}", position_,
                   wanted, count);
    }
    result_.storages[key] = data;
    position_ = data.offset + data.length;
  }

  void locate_view(std::string_view key, const StorageView& view) {
    const ByteRange whole = result_.storages.at(view.whole_key);
    if (!range_within(view.bytes, whole.length)) throw_view_outside(key);
    result_.storages.try_emplace(key,
                                 ByteRange{whole.offset + view.bytes.offset, view.bytes.length});
  }

  [[noreturn]] static void throw_view_outside(std::string_view key) {
    throw_damage("its storage {} lies outside the one that it is a view of", quote(key));
  }

  const Readable& file_;
  pickle::Document& document_;
  int64_t position_ = 0;
  int64_t pair_count_ = 0;
  std::map<std::string_view, StorageRef> named_;
  std::map<std::string_view, StorageView> views_;
  PreZipFile result_;
};

}  // namespace

bool is_pre_zip(std::string_view head) {
  return std::any_of(kPreZipStarts.begin(), kPreZipStarts.end(), [&](std::string_view start) {
    return head.starts_with(start) || (!head.empty() && start.starts_with(head));
  });
}

PreZipFile read_pre_zip(const Readable& file, pickle::Document& document) {
  return PreZipReader(file, document).run();
}

bool is_tar(std::string_view head) {
  // The "ustar" mark lies further in, and the oldest archives lack it. But every header has a name,
  // and then its mode, its time and its checksum in octal.
  constexpr std::array<ByteRange, 3> kOctalFields = {{{100, 8}, {136, 12}, {148, 8}}};
  constexpr size_t kFieldsEnd = 156;
  if (head.size() < kFieldsEnd || head[0] == '\0') return false;
  return std::all_of(kOctalFields.begin(), kOctalFields.end(), [&](ByteRange range) {
    const std::string_view field = head.substr(range.offset, range.length);
    return field.find_first_not_of("01234567 \0"sv) == std::string_view::npos &&
           field.find_first_of("01234567") != std::string_view::npos &&
           field.find('\0') != std::string_view::npos;
  });
}

}  // namespace shardkit::torch_save
