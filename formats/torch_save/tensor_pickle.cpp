#include "formats/torch_save/tensor_pickle.hpp"

#include <algorithm>
#include <array>

#include "formats/pickle/access.hpp"
#include "formats/pickle/encode.hpp"
#include "lib/geometry/box.hpp"
#include "lib/numeric/dtype.hpp"
#include "lib/text/format.hpp"

namespace shardkit::torch_save {
namespace {

using pickle::Kind;
using pickle::Op;
using pickle::Value;

constexpr std::array<std::pair<DType, std::string_view>, 15> kTypedStorages = {{
    {DType::float64, "DoubleStorage"},
    {DType::float32, "FloatStorage"},
    {DType::float16, "HalfStorage"},
    {DType::bfloat16, "BFloat16Storage"},
    {DType::boolean, "BoolStorage"},
    {DType::int64, "LongStorage"},
    {DType::int32, "IntStorage"},
    {DType::int16, "ShortStorage"},
    {DType::int8, "CharStorage"},
    {DType::uint8, "ByteStorage"},
    {DType::complex64, "ComplexFloatStorage"},
    {DType::complex128, "ComplexDoubleStorage"},
    {DType::qint8, "QInt8Storage"},
    {DType::quint8, "QUInt8Storage"},
    {DType::qint32, "QInt32Storage"},
}};

/// Parameters and subclasses wrap tensors in one another, but never this deep.
constexpr int kMostWrappers = 8;

void read_flags(Value flags, View& view) {
  const auto is_set = [&](std::string_view name) {
    const Value* flag = pickle::find_item(flags, name);
    return flag != nullptr && flag->integer() != 0;
  };
  view.conjugate = is_set("conj");
  view.negate = is_set("neg");
}

bool is_stock_tensor_class(Value type) {
  const std::string name = pickle::full_name(type);
  return name == "torch.Tensor" || name == "torch.nn.parameter.Parameter" ||
         name == "torch.nn.parameter.Buffer";
}

bool is_parameter(Value value) {
  return value.is(Kind::call) && value.name().starts_with("_rebuild_parameter");
}

/// The arguments that all the rebuild functions of strided tensors begin with.
PlainTensor read_strided(std::span<const Value> arguments) {
  if (!arguments[0].is(Kind::persistent)) throw_damage("its tensor has no storage");
  PlainTensor tensor{
      .storage = parse_storage(arguments[0].items()[0]),
      .shape = pickle::to_shape(arguments[2]),
      .view = {.offset = arguments[1].integer(), .strides = pickle::to_shape(arguments[3])}};
  tensor.dtype = tensor.storage.dtype;
  return tensor;
}

std::optional<PlainTensor> rebuild(Value function, Value argument_tuple) {
  const std::string_view name = function.name();
  if (function.module() != "torch._utils") return std::nullopt;
  PlainTensor tensor;
  if (name == "_rebuild_tensor_v2" || name == "_rebuild_tensor_v3") {
    const size_t count = name.ends_with('2') ? 6 : 7;
    const std::vector<Value>& arguments = argument_tuple.sequence(count);
    tensor = read_strided(arguments);
    tensor.requires_grad = arguments[4].integer() != 0;
    if (count == 7) tensor.dtype = parse_dtype(arguments[6]);
    if (arguments.size() > count) read_flags(arguments[count], tensor.view);
  } else if (name == "_rebuild_qtensor") {
    const std::vector<Value>& quantizer = argument_tuple.sequence(5)[4].sequence(3);
    if (quantizer[0].name() != "per_tensor_affine") return std::nullopt;
    tensor = read_strided(argument_tuple.items());
    tensor.quantization = {quantizer[1].real(), quantizer[2].integer()};
  } else {
    return std::nullopt;
  }
  if (is_quantized(tensor.dtype) != tensor.quantization.has_value()) {
    throw_damage("its tensor's scale does not suit its dtype");
  }
  require_view_fits(tensor.view, tensor.shape, tensor.dtype, tensor.storage.bytes);
  return tensor;
}

/// Counts the storages in a small value. `left` bounds the work; a larger value counts as several.
int count_storages(Value value, int& left) {
  if (value.is(Kind::persistent)) return 1;
  if (--left < 0) return 2;
  int count = 0;
  if (value.has_node() && !value.is(Kind::global)) {
    for (size_t i = 0; i < value.items().size() && count < 2; ++i) {
      count += count_storages(value.items()[i], left);
    }
  }
  return count;
}

std::optional<PlainTensor> plain_tensor(Value value, int depth);

std::optional<PlainTensor> unwrap(const ForeignTensor& wrapper, int depth) {
  int left = 256;
  if (count_storages(wrapper.state, left) != 1) return std::nullopt;
  for (const Value& dict : pickle::state_dicts(wrapper.state)) {
    for (size_t i = 1; dict.is(Kind::dict) && i < dict.items().size(); i += 2) {
      if (left = 256; count_storages(dict.items()[i], left) == 0) continue;
      std::optional<PlainTensor> inner = plain_tensor(dict.items()[i], depth + 1);
      if (!inner || inner->dtype != wrapper.dtype || inner->shape != wrapper.shape) continue;
      inner->unwrapped = true;
      return inner;
    }
  }
  return std::nullopt;
}

std::optional<PlainTensor> plain_tensor(Value value, int depth) {
  if (!value.is(Kind::call) || depth > kMostWrappers) return std::nullopt;
  if (is_parameter(value)) {
    std::optional<PlainTensor> tensor = plain_tensor(value.arguments(2)[0], depth + 1);
    if (tensor) tensor->requires_grad = value.arguments()[1].integer() != 0;
    return tensor;
  }
  if (value.name() != "_rebuild_from_type_v2") {
    return rebuild(value.part(pickle::ObjectPart::callee),
                   value.part(pickle::ObjectPart::arguments));
  }
  const std::vector<Value>& arguments = value.arguments(4);
  if (arguments[0].name() == "_rebuild_wrapper_subclass") {
    return unwrap(as_foreign_tensor(value).value(), depth);
  }
  return is_stock_tensor_class(arguments[1]) ? rebuild(arguments[0], arguments[2]) : std::nullopt;
}

}  // namespace

StorageRef parse_storage(Value persistent_id) {
  const std::vector<Value>& fields = persistent_id.sequence(5);
  StorageRef storage{.key = fields[2].text(), .location = fields[3].text()};
  require_key_length(storage.key.size() + storage.location.size());
  const std::string_view type = fields[1].name();
  const auto* typed = std::find_if(kTypedStorages.begin(), kTypedStorages.end(),
                                   [&](const auto& known) { return known.second == type; });
  if (typed != kTypedStorages.end()) {
    storage.dtype = typed->first;
  } else if (type.starts_with("QUInt")) {
    throw_cannot_run("tensors of torch.{} are not supported", printable(type));
  } else if (type != "UntypedStorage") {
    throw_damage("its storage has the unknown class {}", quote(type));
  }
  const int64_t count = fields[4].integer();
  if (count < 0 || count > limits::kTensorBytes)
    throw_damage("its storage claims {} elements", count);
  storage.bytes = count * element_bytes(storage.dtype);
  return storage;
}

DType parse_dtype(Value global) {
  if (!global.is(Kind::global) || global.module() != "torch") {
    throw_damage("its pickle has {} where a dtype belongs", pickle::describe_kind(global));
  }
  const std::optional<DType> dtype = find_dtype(global.name());
  if (!dtype) throw_cannot_run("the dtype torch.{} is not supported", printable(global.name()));
  return *dtype;
}

bool names_float_type(Value global) {
  if (global.module() != "torch") return false;
  for (const auto& [dtype, storage] : kTypedStorages) {
    if (global.name() == storage) return is_floating(dtype);
    // A tensor of these types names its storage; the bare dtype is just a setting.
    if (global.name() == dtype_name(dtype)) return false;
  }
  const std::optional<DType> dtype = find_dtype(global.name());
  return dtype && is_floating(*dtype);
}

std::optional<PlainTensor> as_plain_tensor(Value value) { return plain_tensor(value, 0); }

std::optional<ForeignTensor> as_foreign_tensor(Value value) {
  if (is_parameter(value)) value = value.arguments(1)[0];
  if (!value.is(Kind::call)) return std::nullopt;
  if (value.name() == "_rebuild_qtensor") {
    const PlainTensor integers = read_strided(value.arguments(5));
    return ForeignTensor{
        .type = "tensor quantized by channel", .dtype = integers.dtype, .shape = integers.shape};
  }
  if (value.name() != "_rebuild_from_type_v2") return std::nullopt;
  const std::vector<Value>& arguments = value.arguments(4);
  ForeignTensor tensor{.type = pickle::full_name(arguments[1]), .state = arguments[3]};
  if (arguments[0].name() == "_rebuild_wrapper_subclass") {
    const std::vector<Value>& wrapper = arguments[2].sequence(8);
    tensor.dtype = parse_dtype(wrapper[1]);
    tensor.shape = pickle::to_shape(wrapper[2]);
    tensor.requires_grad = wrapper[7].integer() != 0;
  } else if (const std::optional<PlainTensor> inner = rebuild(arguments[0], arguments[2])) {
    tensor.dtype = inner->dtype;
    tensor.shape = inner->shape;
  } else {
    return std::nullopt;
  }
  return tensor;
}

std::string tensor_opcodes(const PlainTensor& tensor) {
  const auto* typed = std::find_if(kTypedStorages.begin(), kTypedStorages.end(),
                                   [&](const auto& known) { return known.first == tensor.dtype; });
  // The older function wherever it will do, since more versions of PyTorch have it.
  const bool is_typed = typed != kTypedStorages.end();
  pickle::Encoder out;
  out.global("torch._utils", tensor.quantization ? "_rebuild_qtensor"
                             : is_typed          ? "_rebuild_tensor_v2"
                                                 : "_rebuild_tensor_v3");
  out.op(Op::mark).op(Op::mark).text("storage");
  out.global(is_typed ? "torch" : "torch.storage", is_typed ? typed->second : "UntypedStorage");
  out.text(tensor.storage.key).text(tensor.storage.location);
  out.integer(volume(tensor.shape) * (is_typed ? 1 : element_bytes(tensor.dtype)));
  out.op(Op::tuple).op(Op::binpersid);
  out.integer(0).integers(tensor.shape).integers(row_major_strides(tensor.shape));
  if (tensor.quantization) {
    out.global("torch", "per_tensor_affine").real(tensor.quantization->scale);
    out.integer(tensor.quantization->zero_point).op(Op::tuple3);
  }
  out.boolean(tensor.requires_grad)
      .global("collections", "OrderedDict")
      .op(Op::empty_tuple)
      .op(Op::reduce);
  if (!is_typed) out.global("torch", dtype_name(tensor.dtype));
  return out.op(Op::tuple).op(Op::reduce).take();
}

}  // namespace shardkit::torch_save
