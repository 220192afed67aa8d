#include <algorithm>
#include <array>

#include "formats/common/garbled_names.hpp"
#include "formats/safetensors/safetensors.hpp"
#include "lib/base/bytes.hpp"
#include "lib/base/json_cursor.hpp"
#include "lib/base/limits.hpp"
#include "lib/base/position_index.hpp"
#include "lib/base/text.hpp"
#include "lib/geometry/box.hpp"

namespace shardkit::safetensors {
namespace {

/// The safetensors library's own limit.
constexpr int64_t kHeaderLimit = 100'000'000;
constexpr const char* kMetadataKey = "__metadata__";

constexpr std::array<std::pair<DType, std::string_view>, 20> kDTypeNames = {{
    {DType::float64, "F64"},
    {DType::float32, "F32"},
    {DType::float16, "F16"},
    {DType::bfloat16, "BF16"},
    {DType::int64, "I64"},
    {DType::int32, "I32"},
    {DType::int16, "I16"},
    {DType::int8, "I8"},
    {DType::uint64, "U64"},
    {DType::uint32, "U32"},
    {DType::uint16, "U16"},
    {DType::uint8, "U8"},
    {DType::boolean, "BOOL"},
    {DType::complex64, "C64"},
    {DType::float8_e4m3fn, "F8_E4M3"},
    {DType::float8_e5m2, "F8_E5M2"},
    {DType::float8_e4m3fnuz, "F8_E4M3FNUZ"},
    {DType::float8_e5m2fnuz, "F8_E5M2FNUZ"},
    {DType::float8_e8m0fnu, "F8_E8M0"},
    {DType::float4_e2m1fn_x2, "F4"},
}};

std::string_view name_in_header(DType dtype) {
  for (const auto& [known, name] : kDTypeNames) {
    if (known == dtype) return name;
  }
  return {};
}

/// Whether a newer library may have a dtype of this name, which is spelled like "F6_E2M3" and is no
/// known name with a flipped bit.
bool may_be_newer_dtype(std::string_view name) {
  constexpr size_t kLongestFamily = 4;
  const size_t family_bytes = name.find_first_not_of("ABCDEFGHIJKLMNOPQRSTUVWXYZ");
  return family_bytes > 0 && family_bytes <= kLongestFamily && has_plausible_width(name) &&
         name.find_first_not_of("ABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_") == name.npos &&
         std::ranges::none_of(
             kDTypeNames, [&](const auto& known) { return is_garbled_dtype(name, known.second); });
}

std::optional<DType> dtype_named(std::string_view name) {
  for (const auto& [dtype, known] : kDTypeNames) {
    if (known == name) return dtype;
  }
  return std::nullopt;
}

struct Fields {
  std::optional<std::string_view> dtype;  ///< Empty if it is no string.
  std::optional<Shape> shape;
  std::optional<Shape> data_offsets;
};

void require_first(bool was_given, std::string_view name) {
  if (was_given) throw_damage("{} is given twice", quote(name));
}

Fields take_fields(JsonCursor& json) {
  // The library's parser allows 127 levels, of which the header and the tensor take two.
  constexpr int64_t kDeepestField = 125;
  Fields fields;
  json.for_each_member("a tensor", [&](std::string_view name) {
    if (name == "dtype") {
      require_first(fields.dtype.has_value(), name);
      if (json.peek() == '"') {
        fields.dtype = json.take_string("a dtype");
      } else {
        fields.dtype = "";
        json.skip_value();
      }
    } else if (name == "shape") {
      require_first(fields.shape.has_value(), name);
      fields.shape = json.take_counts("a shape");
    } else if (name == "data_offsets") {
      require_first(fields.data_offsets.has_value(), name);
      fields.data_offsets = json.take_counts(name);
    } else if (json.skip_value() > kDeepestField) {
      throw_damage("the field {} is nested too deeply", quote(shorten(name, 40)));
    }
  });
  return fields;
}

template <class T>
T required(std::optional<T>& field, std::string_view name) {
  if (!field) throw_damage(R"("{}" is missing)", name);
  return std::move(*field);
}

/// Reads the header's text. What is only unsupported is kept until the whole header has proved
/// sound, since damage anywhere in it counts for more.
class HeaderParser {
 public:
  HeaderParser(std::string_view text, int64_t data_offset)
      : json_(text, JsonDialect::strict), data_offset_(data_offset) {
    constexpr size_t kUsualEntryBytes = 96;
    header_.tensors.reserve(text.size() / kUsualEntryBytes);
    by_key_.reserve(text.size() / kUsualEntryBytes);
  }

  Header parse() && {
    json_.for_each_member("the header", [&](std::string_view key) {
      if (key == kMetadataKey) {
        take_metadata();
      } else {
        add_tensor(key, take_fields(json_));
      }
    });
    json_.require_end();
    header_.end = sort_and_find_end();
    if (!refusal_.empty()) throw_cannot_run("{}", refusal_);
    if (!header_.broken.empty()) {
      std::erase_if(header_.tensors, [&](const StoredTensor& tensor) {
        return header_.broken.contains(tensor.key);
      });
    }
    return std::move(header_);
  }

 private:
  void take_metadata() {
    require_first(has_metadata_, kMetadataKey);
    has_metadata_ = true;
    if (json_.peek() == 'n') {
      json_.skip_value();  // No other value than null starts so.
      return;
    }
    json_.for_each_member(kMetadataKey, [&](std::string_view name) {
      header_.metadata[std::string(name)] = json_.take_string("metadata");
    });
  }

  void add_tensor(std::string_view key, Fields fields) {
    require_key_length(key.size());
    StoredTensor tensor;
    tensor.key = key;
    tensor.shape = required(fields.shape, "shape");
    const Shape offsets = required(fields.data_offsets, "data_offsets");
    if (offsets.size() != 2 || offsets[1] < offsets[0] || offsets[1] > limits::kStateDictBytes) {
      throw_damage(Code::bad_record, "the data_offsets of {} are {}", quote(key),
                   format_shape(offsets));
    }
    tensor.bytes = {data_offset_ + offsets[0], offsets[1] - offsets[0]};

    if (!header_.broken.empty()) header_.broken.erase(tensor.key);
    const std::string_view name = fields.dtype.value_or("");
    if (name != latest_dtype_.first) latest_dtype_ = {name, dtype_named(name)};
    if (const std::optional<DType> dtype = latest_dtype_.second) {
      tensor.dtype = *dtype;
      check_size(tensor, offsets);
    } else if (may_be_newer_dtype(name)) {
      refusal_ = fmt::format("the safetensors dtype {} is not supported", quote(shorten(name, 40)));
    } else {
      header_.broken[tensor.key] =
          name.empty() ? "its entry in the header has no dtype"
                       : fmt::format("its entry in the header has {}, which is no dtype",
                                     quote(shorten(name, 40)));
    }

    // As in the library, a key that is given again replaces its earlier entry.
    std::vector<StoredTensor>& tensors = header_.tensors;
    const size_t position = by_key_.find_or_add(
        hash_text(key), tensors.size(), [&](size_t other) { return tensors[other].key == key; });
    if (position < tensors.size()) {
      tensors[position] = std::move(tensor);
    } else {
      tensors.push_back(std::move(tensor));
    }
  }

  /// Checks the shape against the offsets, and then makes it PyTorch's.
  void check_size(StoredTensor& tensor, const Shape& offsets) {
    // safetensors counts float4 values, and PyTorch pairs of them.
    const bool is_float4 = tensor.dtype == DType::float4_e2m1fn_x2;
    const std::optional<int64_t> count = checked_volume(tensor.shape);
    if (!count || *count > limits::kStateDictBytes || (is_float4 && *count % 2 != 0)) {
      throw_damage(Code::bad_record, "the shape {} of {} does not fit its data_offsets {}",
                   format_shape(tensor.shape), quote(tensor.key), format_shape(offsets));
    }
    const int64_t length = is_float4 ? *count / 2 : *count * element_bytes(tensor.dtype);
    if (length != tensor.bytes.length) {
      throw_damage(Code::bad_record, "{} needs {} bytes, but its data_offsets are {}",
                   quote(tensor.key), length, format_shape(offsets));
    }
    if (*count > limits::kTensorBytes) {
      throw_damage(Code::limit, "the shape {} of {} is past the limit of {} a tensor",
                   format_shape(tensor.shape), quote(tensor.key),
                   format_bytes(limits::kTensorBytes));
    }
    if (!is_float4) return;
    if (tensor.shape.back() % 2 != 0) {
      refusal_ = fmt::format("{} has an odd number of float4 values a row, which is not supported",
                             quote(tensor.key));
    }
    tensor.shape.back() /= 2;
  }

  /// Puts the tensors in the order of their data, which must lie end to end.
  int64_t sort_and_find_end() {
    const auto place = [](const StoredTensor& tensor) {
      return std::pair(tensor.bytes.offset, tensor.bytes.length);
    };
    // Most writers list the tensors in order, and a stable sort would still move each several
    // times.
    if (!std::ranges::is_sorted(header_.tensors, {}, place)) {
      std::ranges::stable_sort(header_.tensors, {}, place);
    }
    int64_t end = data_offset_;
    for (const StoredTensor& tensor : header_.tensors) {
      if (tensor.bytes.offset != end) {
        throw_damage(Code::bad_record,
                     "the data of {} starts at byte {}, but what comes before it ends at byte {}",
                     quote(tensor.key), tensor.bytes.offset, end);
      }
      end += tensor.bytes.length;
    }
    return end;
  }

  JsonCursor json_;
  int64_t data_offset_;
  Header header_;
  PositionIndex by_key_;
  /// Writers keep the tensors of one dtype together, so its name seldom needs looking up.
  std::pair<std::string_view, std::optional<DType>> latest_dtype_;
  bool has_metadata_ = false;
  std::string refusal_;  ///< Why the file is not supported; empty if it is.
};

}  // namespace

Header read_header(const Readable& file, int64_t offset) {
  if (!range_within({offset, kHeaderLengthBytes + 1}, file.size())) {
    throw_damage(Code::truncated_file, "it ends before its header");
  }
  const std::string start = file.read({offset, kHeaderLengthBytes + 1});
  const auto length = load<int64_t>(start.data());
  constexpr std::string_view kFirstLetters = "{ \t\r\n";
  if (kFirstLetters.find(start.back()) == std::string_view::npos || length < 0) {
    throw_damage("it does not start with a safetensors header");
  }
  if (length > kHeaderLimit) {
    throw_damage("its header claims {} bytes, and safetensors reads no more than {}", length,
                 kHeaderLimit);
  }
  if (!range_within({offset + kHeaderLengthBytes, length}, file.size())) {
    throw_damage(Code::truncated_file, "it ends inside its header");
  }

  const std::string text = file.read({offset + kHeaderLengthBytes, length});
  return HeaderParser(text, offset + kHeaderLengthBytes + length).parse();
}

std::string encode_header(std::span<const EntryInfo> tensors, const Metadata& metadata) {
  Json root = Json::object();
  root.get_ref<Json::object_t&>().reserve(tensors.size() + 1);
  root[kMetadataKey] = metadata;
  int64_t end = 0;
  for (const EntryInfo& tensor : tensors) {
    const int64_t begin = end;
    end += volume(tensor.shape) * element_bytes(tensor.dtype);
    Shape shape = tensor.shape;
    if (tensor.dtype == DType::float4_e2m1fn_x2) shape.back() *= 2;
    append_member(root, tensor.key,
                  {{"dtype", name_in_header(tensor.dtype)},
                   {"shape", shape},
                   {"data_offsets", {begin, end}}});
  }
  std::string text = dump_json(root);
  constexpr int64_t kDataAlignment = 8;
  text.resize(round_up(std::ssize(text), kDataAlignment), ' ');
  if (std::ssize(text) > kHeaderLimit) {
    throw_cannot_run("the header would be past safetensors' limit of {} bytes; use --to hf",
                     kHeaderLimit);
  }
  std::string header;
  append_sized(header, text);
  return header;
}

std::string why_unwritable(const EntryInfo& tensor) {
  if (name_in_header(tensor.dtype).empty()) {
    return fmt::format("it has no dtype {}", dtype_name(tensor.dtype));
  }
  if (tensor.dtype == DType::float4_e2m1fn_x2 && tensor.shape.empty()) {
    return "it has no scalar of float4 pairs";
  }
  if (tensor.key == kMetadataKey) return "that key is reserved";
  return is_utf8(tensor.key) ? "" : "its keys must be UTF-8";
}

}  // namespace shardkit::safetensors
