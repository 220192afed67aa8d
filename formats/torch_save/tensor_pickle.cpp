#include "formats/torch_save/tensor_pickle.hpp"

#include <algorithm>
#include <array>

#include "formats/pickle/access.hpp"
#include "formats/pickle/encode.hpp"
#include "lib/base/text.hpp"
#include "lib/geometry/box.hpp"
#include "lib/numeric/dtype.hpp"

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

// The positions in the tuples that PyTorch pickles. kCount is how many items a tuple must have.

/// A storage's persistent id.
namespace storage_id {
enum : size_t { kTag, kClass, kKey, kLocation, kElements, kCount };
}
/// The arguments of _rebuild_tensor_v2 and _v3. Only v3 has kDType. Either may end in a dict of
/// flags.
namespace tensor_args {
enum : size_t { kStorage, kOffset, kShape, kStrides, kRequiresGrad, kHooks, kDType };
}
/// The arguments of _rebuild_qtensor, whose first four are as in tensor_args.
namespace qtensor_args {
enum : size_t { kQuantizer = 4, kCount };
}
namespace quantizer_fields {
enum : size_t { kScheme, kScale, kZeroPoint, kCount };
}
/// The arguments of _rebuild_parameter and its variants. Only one of them has kState.
namespace parameter_args {
enum : size_t { kData, kRequiresGrad, kCount, kState = 3 };
}
/// The arguments of _rebuild_from_type_v2, which calls a function and gives the result a class.
namespace from_type_args {
enum : size_t { kFunction, kClass, kArguments, kState, kCount };
}
/// The arguments of _rebuild_wrapper_subclass.
namespace wrapper_args {
enum : size_t {
  kClass,
  kDType,
  kShape,
  kStrides,
  kOffset,
  kLayout,
  kDevice,
  kRequiresGrad,
  kCount
};
}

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
  const Value storage = arguments[tensor_args::kStorage];
  if (!storage.is(Kind::persistent)) throw_damage("its tensor has no storage");
  PlainTensor tensor{.storage = parse_storage(storage.items()[0]),
                     .shape = pickle::to_shape(arguments[tensor_args::kShape]),
                     .view = {.offset = arguments[tensor_args::kOffset].integer(),
                              .strides = pickle::to_shape(arguments[tensor_args::kStrides])}};
  tensor.dtype = tensor.storage.dtype;
  return tensor;
}

std::optional<PlainTensor> rebuild(Value function, Value argument_tuple) {
  const std::string_view name = function.name();
  if (function.module() != "torch._utils") return std::nullopt;
  PlainTensor tensor;
  if (name == "_rebuild_tensor_v2" || name == "_rebuild_tensor_v3") {
    const bool has_dtype = name == "_rebuild_tensor_v3";
    const size_t count = (has_dtype ? tensor_args::kDType : tensor_args::kHooks) + 1;
    const pickle::Values& arguments = argument_tuple.sequence(count);
    tensor = read_strided(arguments);
    tensor.requires_grad = arguments[tensor_args::kRequiresGrad].integer() != 0;
    if (has_dtype) tensor.dtype = parse_dtype(arguments[tensor_args::kDType]);
    if (arguments.size() > count) read_flags(arguments[count], tensor.view);
  } else if (name == "_rebuild_tensor") {
    // PyTorch wrote this before version 0.4, and still reads it.
    tensor = read_strided(argument_tuple.sequence(tensor_args::kStrides + 1));
  } else if (name == "_rebuild_qtensor") {
    const pickle::Values& arguments = argument_tuple.sequence(qtensor_args::kCount);
    const pickle::Values& quantizer =
        arguments[qtensor_args::kQuantizer].sequence(quantizer_fields::kCount);
    if (quantizer[quantizer_fields::kScheme].name() != "per_tensor_affine") return std::nullopt;
    tensor = read_strided(arguments);
    tensor.quantization = {quantizer[quantizer_fields::kScale].real(),
                           quantizer[quantizer_fields::kZeroPoint].integer()};
  } else {
    return std::nullopt;
  }
  if (is_quantized(tensor.dtype) != tensor.quantization.has_value()) {
    throw_damage("its tensor's scale does not suit its dtype");
  }
  require_view_fits(tensor.view, tensor.shape, tensor.dtype, tensor.storage.bytes);
  return tensor;
}

constexpr int kSeveralStorages = 2;

int count_storages_within(Value value, int& values_left) {
  if (value.is(Kind::persistent)) return 1;
  --values_left;
  if (values_left < 0) return kSeveralStorages;
  int count = 0;
  if (value.has_node() && !value.is(Kind::global)) {
    for (size_t i = 0; i < value.items().size() && count < kSeveralStorages; ++i) {
      count += count_storages_within(value.items()[i], values_left);
    }
  }
  return count;
}

/// Whether `value` holds 0, 1 or several storages. To bound the work, a large value counts as
/// holding several.
int count_storages(Value value) {
  constexpr int kMostValuesVisited = 256;
  int values_left = kMostValuesVisited;
  return count_storages_within(value, values_left);
}

std::optional<PlainTensor> plain_tensor(Value value, int depth);

/// The plain tensor among a wrapper subclass's attributes, provided that the wrapper holds no other
/// data and has the same dtype and shape.
std::optional<PlainTensor> unwrap(const ForeignTensor& wrapper, int depth) {
  if (count_storages(wrapper.state) != 1) return std::nullopt;
  for (const Value& dict : pickle::state_dicts(wrapper.state)) {
    if (!dict.is(Kind::dict)) continue;
    for (size_t i = 1; i < dict.items().size(); i += 2) {
      if (count_storages(dict.items()[i]) == 0) continue;
      std::optional<PlainTensor> inner = plain_tensor(dict.items()[i], depth + 1);
      if (!inner || inner->dtype != wrapper.dtype || inner->shape != wrapper.shape) continue;
      inner->unwrapped = true;
      inner->wrapper_type = wrapper.type;
      return inner;
    }
  }
  return std::nullopt;
}

std::optional<PlainTensor> plain_tensor(Value value, int depth) {
  if (!value.is(Kind::call) || depth > kMostWrappers) return std::nullopt;
  if (is_parameter(value)) {
    const pickle::Values& arguments = value.arguments(parameter_args::kCount);
    std::optional<PlainTensor> tensor = plain_tensor(arguments[parameter_args::kData], depth + 1);
    if (tensor) tensor->requires_grad = arguments[parameter_args::kRequiresGrad].integer() != 0;
    return tensor;
  }
  if (value.name() == "_rebuild_from_type_v2") {
    const pickle::Values& arguments = value.arguments(from_type_args::kCount);
    if (arguments[from_type_args::kFunction].name() == "_rebuild_wrapper_subclass") {
      return unwrap(as_foreign_tensor(value).value(), depth);
    }
    if (!is_stock_tensor_class(arguments[from_type_args::kClass])) return std::nullopt;
  }
  return as_storage_view(value);
}

const char* rebuild_function_for(const PlainTensor& tensor, bool has_typed_storage) {
  if (tensor.quantization) return "_rebuild_qtensor";
  // The older function is used wherever it will do, since more versions of PyTorch have it.
  return has_typed_storage ? "_rebuild_tensor_v2" : "_rebuild_tensor_v3";
}

}  // namespace

void require_loadable_id(Value persistent_id) {
  if (persistent_id.is(Kind::text) && persistent_id.text().starts_with("('")) {
    throw_cannot_run(
        "tensors saved with pickle protocol 0 are not supported, nor does PyTorch load them; save "
        "with a later protocol");
  }
}

void set_storage_key(Value persistent_id, Value key) {
  persistent_id.sequence(storage_id::kCount)[storage_id::kKey] = key;
}

StorageRef parse_storage(Value persistent_id) {
  require_loadable_id(persistent_id);
  const pickle::Values& fields = persistent_id.sequence(storage_id::kCount);
  StorageRef storage{.key = fields[storage_id::kKey].text(),
                     .location = fields[storage_id::kLocation].text()};
  require_key_length(storage.key.size() + storage.location.size());
  const std::string_view type = fields[storage_id::kClass].name();
  const auto* typed = std::find_if(kTypedStorages.begin(), kTypedStorages.end(),
                                   [&](const auto& known) { return known.second == type; });
  if (typed != kTypedStorages.end()) {
    storage.dtype = typed->first;
  } else if (type.starts_with("QUInt")) {
    throw_cannot_run("tensors of torch.{} are not supported", printable(type));
  } else if (type != "UntypedStorage") {
    throw_damage("its storage has the unknown class {}", quote(type));
  }
  const int64_t count = fields[storage_id::kElements].integer();
  if (count < 0 || count > limits::kTensorBytes) {
    throw_damage("its storage claims {} elements", count);
  }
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
    // A tensor of such a dtype names its storage class instead, so the dtype itself can only be
    // some other value, such as a setting.
    if (global.name() == dtype_name(dtype)) return false;
  }
  const std::optional<DType> dtype = find_dtype(global.name());
  return dtype && is_floating(*dtype);
}

std::optional<PlainTensor> as_plain_tensor(Value value) { return plain_tensor(value, 0); }

std::optional<Value> attributes_of(Value tensor) {
  Value state;
  if (tensor.is_named("_rebuild_parameter_with_state")) {
    state = tensor.arguments(parameter_args::kState + 1)[parameter_args::kState];
  } else if (tensor.is_named("_rebuild_from_type_v2") && as_storage_view(tensor)) {
    state = tensor.arguments(from_type_args::kCount)[from_type_args::kState];
  }
  return state.has_node() && !state.items().empty() ? std::optional(state) : std::nullopt;
}

bool is_more_than_elements(Value value) {
  if (!value.is(Kind::call)) return false;
  if (is_parameter(value) || value.is_named("_rebuild_from_type_v2")) return true;
  if (!value.name().starts_with("_rebuild_tensor_v")) return false;
  const Value arguments = value.part(pickle::ObjectPart::arguments);
  if (!arguments.is_sequence() || arguments.items().size() <= tensor_args::kRequiresGrad) {
    return false;
  }
  const Value flag = arguments.items()[tensor_args::kRequiresGrad];
  return flag.is(Kind::boolean) && flag.integer() != 0;
}

Value with_elements(Value original, Value elements, pickle::Document& document) {
  const Value arguments = document.copy(original.part(pickle::ObjectPart::arguments));
  if (is_parameter(original)) {
    Value& data = arguments.sequence(parameter_args::kCount)[parameter_args::kData];
    data = with_elements(data, elements, document);
  } else if (original.is_named("_rebuild_from_type_v2") && as_storage_view(original)) {
    // The opcodes are a global of two lines, the tuple of its arguments, and one byte for the call.
    const std::string_view opcodes = elements.bytes();
    const size_t tuple = opcodes.find('\n', opcodes.find('\n') + 1) + 1;
    arguments.items()[from_type_args::kFunction] = {Kind::opcodes, opcodes.substr(0, tuple)};
    arguments.items()[from_type_args::kArguments] = {
        Kind::opcodes, opcodes.substr(tuple, opcodes.size() - tuple - 1)};
  } else {
    return elements;
  }
  const Value result = document.copy(original);
  result.set_part(pickle::ObjectPart::arguments, arguments);
  return result;
}

std::optional<PlainTensor> as_storage_view(Value value) {
  if (!value.is(Kind::call)) return std::nullopt;
  if (value.name() != "_rebuild_from_type_v2") {
    return rebuild(value.part(pickle::ObjectPart::callee),
                   value.part(pickle::ObjectPart::arguments));
  }
  const pickle::Values& arguments = value.arguments(from_type_args::kCount);
  return rebuild(arguments[from_type_args::kFunction], arguments[from_type_args::kArguments]);
}

std::optional<ForeignTensor> as_foreign_tensor(Value value) {
  if (is_parameter(value)) value = value.arguments(1)[parameter_args::kData];
  if (!value.is(Kind::call)) return std::nullopt;
  if (value.name() == "_rebuild_qtensor") {
    const PlainTensor integers = read_strided(value.arguments(qtensor_args::kCount));
    return ForeignTensor{
        .type = "tensor quantized by channel", .dtype = integers.dtype, .shape = integers.shape};
  }
  if (value.name() != "_rebuild_from_type_v2") return std::nullopt;
  const pickle::Values& arguments = value.arguments(from_type_args::kCount);
  const Value function = arguments[from_type_args::kFunction];
  const Value function_arguments = arguments[from_type_args::kArguments];
  ForeignTensor tensor{.type = pickle::full_name(arguments[from_type_args::kClass]),
                       .state = arguments[from_type_args::kState]};
  if (function.name() == "_rebuild_wrapper_subclass") {
    const pickle::Values& wrapper = function_arguments.sequence(wrapper_args::kCount);
    tensor.dtype = parse_dtype(wrapper[wrapper_args::kDType]);
    tensor.shape = pickle::to_shape(wrapper[wrapper_args::kShape]);
    tensor.requires_grad = wrapper[wrapper_args::kRequiresGrad].integer() != 0;
  } else if (const std::optional<PlainTensor> inner = rebuild(function, function_arguments)) {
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
  const bool is_typed = typed != kTypedStorages.end();
  pickle::Encoder out;
  out.global("torch._utils", rebuild_function_for(tensor, is_typed));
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
