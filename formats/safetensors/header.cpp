#include <algorithm>
#include <array>

#include "formats/safetensors/safetensors.hpp"
#include "lib/base/bytes.hpp"
#include "lib/base/json_cursor.hpp"
#include "lib/base/limits.hpp"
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

DType dtype_named(std::string_view name) {
  for (const auto& [dtype, known] : kDTypeNames) {
    if (known == name) return dtype;
  }
  throw_cannot_run("the safetensors dtype {} is not supported", quote(shorten(name, 40)));
}

struct Fields {
  std::optional<std::string_view> dtype;
  std::optional<Shape> shape;
  std::optional<Shape> data_offsets;
};

Fields take_fields(JsonCursor& json) {
  Fields fields;
  json.for_each_member("a tensor", [&](std::string_view name) {
    if (name == "dtype") {
      fields.dtype = json.take_string("a dtype");
    } else if (name == "shape") {
      fields.shape = json.take_counts("a shape");
    } else if (name == "data_offsets") {
      fields.data_offsets = json.take_counts(name);
    } else {
      json.take_value();
    }
  });
  return fields;
}

template <class T>
T required(std::optional<T>& field, std::string_view name) {
  if (!field) throw_damage(R"("{}" is missing)", name);
  return std::move(*field);
}

StoredTensor make_tensor(std::string_view key, Fields fields, int64_t data_offset) {
  require_key_length(key.size());
  StoredTensor tensor;
  tensor.key = key;
  tensor.dtype = dtype_named(required(fields.dtype, "dtype"));
  tensor.shape = required(fields.shape, "shape");
  // safetensors counts float4 values, and PyTorch pairs of them.
  if (tensor.dtype == DType::float4_e2m1fn_x2) {
    if (tensor.shape.empty() || tensor.shape.back() % 2 != 0) {
      throw_cannot_run("{} has an odd number of float4 values a row, which is not supported",
                       quote(key));
    }
    tensor.shape.back() /= 2;
  }
  const std::optional<int64_t> count = checked_volume(tensor.shape);
  if (!count || *count > limits::kTensorBytes) {
    throw_damage(Code::limit, "the shape {} of {} is past the limit of {} a tensor",
                 format_shape(tensor.shape), quote(key), format_bytes(limits::kTensorBytes));
  }
  const Shape offsets = required(fields.data_offsets, "data_offsets");
  const int64_t length = *count * element_bytes(tensor.dtype);
  if (offsets.size() != 2 || offsets[1] - offsets[0] != length ||
      offsets[1] > limits::kStateDictBytes) {
    throw_damage(Code::bad_record, "{} needs {} bytes, but its data_offsets are {}", quote(key),
                 length, format_shape(offsets));
  }
  tensor.bytes = {data_offset + offsets[0], length};
  return tensor;
}

void take_members(std::string_view text, Header& header) {
  JsonCursor json(text);
  json.for_each_member("the header", [&](std::string_view key) {
    if (key != kMetadataKey) {
      header.tensors.push_back(make_tensor(key, take_fields(json), header.end));
    } else if (const Json metadata = json.take_value(); !metadata.is_null()) {
      for (const auto& [name, value] : json_object(metadata, kMetadataKey)) {
        header.metadata[name] = json_string(value, "metadata");
      }
    }
  });
  json.require_end();
}

}  // namespace

Header read_header(const Readable& file, int64_t offset) {
  if (!range_within({offset, kHeaderLengthBytes + 1}, file.size())) {
    throw_damage(Code::truncated_file, "it ends before its header");
  }
  const std::string start = file.read({offset, kHeaderLengthBytes + 1});
  const auto length = load<int64_t>(start.data());
  if (start.back() != '{' || length < 0) {
    throw_damage("it does not start with a safetensors header");
  }
  if (length > kHeaderLimit) {
    throw_damage(Code::limit, "its header of {} bytes is past the limit of {}", length,
                 kHeaderLimit);
  }
  if (!range_within({offset + kHeaderLengthBytes, length}, file.size())) {
    throw_damage(Code::truncated_file, "it ends inside its header");
  }

  Header header{.end = offset + kHeaderLengthBytes + length};
  const std::string text = file.read({offset + kHeaderLengthBytes, length});
  try {
    take_members(text, header);
  } catch (const Error&) {
    // Text that is no JSON is damage, even if a tensor before the fault is only unsupported.
    static_cast<void>(parse_json(text));
    throw;
  }
  const auto place = [](const StoredTensor& tensor) {
    return std::pair(tensor.bytes.offset, tensor.bytes.length);
  };
  // Most writers list the tensors in order, and a stable sort would still move each several times.
  if (!std::ranges::is_sorted(header.tensors, {}, place)) {
    std::ranges::stable_sort(header.tensors, {}, place);
  }
  for (const StoredTensor& tensor : header.tensors) {
    if (tensor.bytes.offset != header.end) {
      throw_damage(Code::bad_record,
                   "the data of {} starts at byte {}, but what comes before it ends at byte {}",
                   quote(tensor.key), tensor.bytes.offset, header.end);
    }
    header.end += tensor.bytes.length;
  }
  return header;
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
