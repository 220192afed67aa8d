/// How torch.save spells tensors in a pickle.
#pragma once

#include <optional>
#include <string>

#include "formats/pickle/value.hpp"
#include "lib/state_dict/record.hpp"

namespace shardkit::torch_save {

struct StorageRef {
  std::string_view key;  ///< The storage's bytes are the zip member data/<key>.
  std::string_view location;
  DType dtype = DType::uint8;
  int64_t bytes = 0;

  [[nodiscard]] std::string member_name() const { return std::string("data/").append(key); }
};

/// A tensor that is one strided view of one storage.
struct PlainTensor {
  StorageRef storage;
  DType dtype = DType::uint8;
  Shape shape;
  View view;
  std::optional<Quantization> quantization;
  bool requires_grad = false;
  bool unwrapped = false;    ///< The tensor was found inside a wrapper subclass.
  std::string wrapper_type;  ///< The name of that subclass.
};

/// A subclass, such as DTensor, or a kind of tensor that is more than one strided array.
struct ForeignTensor {
  std::string type;
  DType dtype = DType::uint8;
  Shape shape;
  pickle::Value state;
  bool requires_grad = false;
};

/// Throws Error on a persistent id that pickle protocol 0 has turned into text.
void require_loadable_id(pickle::Value persistent_id);

[[nodiscard]] StorageRef parse_storage(pickle::Value persistent_id);
void set_storage_key(pickle::Value persistent_id, pickle::Value key);

/// Parses a global such as torch.float32. Throws Error for an unknown dtype.
[[nodiscard]] DType parse_dtype(pickle::Value global);

/// Whether a global is one by which a pickled tensor says that it holds floats.
[[nodiscard]] bool names_float_type(pickle::Value global);

/// Recognises a plain tensor, also inside a parameter, a buffer or a wrapper subclass that holds
/// nothing else. Returns nothing for any other value, and throws Fault on a broken tensor.
[[nodiscard]] std::optional<PlainTensor> as_plain_tensor(pickle::Value value);

/// The Python attributes of a value that as_plain_tensor() accepts, if it has any. Those of a
/// wrapper subclass hold the tensor itself, and do not count.
[[nodiscard]] std::optional<pickle::Value> attributes_of(pickle::Value tensor);

/// Whether `value` may be a plain tensor that with_elements() has something to keep of: a
/// parameter, one that has attributes, or one that requires a gradient.
[[nodiscard]] bool is_more_than_elements(pickle::Value value);

/// `original`, which as_plain_tensor() accepts, with the tensor that the tensor_opcodes() in
/// `elements` make in place of its own. It keeps all but a wrapper subclass.
[[nodiscard]] pickle::Value with_elements(pickle::Value original, pickle::Value elements,
                                          pickle::Document& document);

/// The view of a storage that `value` itself makes, whichever class it gives the result. It does
/// not look into wrappers or attributes. Throws Fault if it is a broken tensor.
[[nodiscard]] std::optional<PlainTensor> as_storage_view(pickle::Value value);

/// Recognises a foreign tensor, in a value for which as_plain_tensor() returned nothing.
[[nodiscard]] std::optional<ForeignTensor> as_foreign_tensor(pickle::Value value);

/// The opcodes that make a row-major tensor whose storage is all its own. They use no memo.
[[nodiscard]] std::string tensor_opcodes(const PlainTensor& tensor);

}  // namespace shardkit::torch_save
