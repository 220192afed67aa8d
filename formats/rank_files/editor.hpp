#pragma once

#include "formats/pickle/access.hpp"

namespace shardkit::rank_files {

/// Makes a changed copy of an object. Setting an attribute that the object lacks does nothing, so a
/// caller can set those of every version of PyTorch.
class Editor {
 public:
  Editor(pickle::Document& document, pickle::Value object) : document_(document), object_(object) {}

  [[nodiscard]] pickle::Value result() const { return object_; }
  [[nodiscard]] const pickle::Value* find(std::string_view name) const {
    return pickle::find_attribute(object_, name);
  }

  Editor& set(std::string_view name, pickle::Value value) {
    if (find(name) != nullptr) object_ = pickle::object_with(document_, object_, name, value);
    return *this;
  }

  /// As a list or a tuple, whichever it was.
  Editor& set_integers(std::string_view name, std::span<const int64_t> numbers) {
    const pickle::Value* old = find(name);
    if (old == nullptr) return *this;
    const pickle::Kind kind =
        old->is(pickle::Kind::list) ? pickle::Kind::list : pickle::Kind::tuple;
    return set(name, document_.integers(kind, numbers));
  }

  void drop(std::string_view name) {
    if (find(name) != nullptr) object_ = pickle::object_without(document_, object_, name);
  }

 private:
  pickle::Document& document_;
  pickle::Value object_;
};

}  // namespace shardkit::rank_files
