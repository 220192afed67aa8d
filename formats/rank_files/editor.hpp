#pragma once

#include "formats/pickle/access.hpp"

namespace shardkit::rank_files {

/// Changes those attributes of a copy of an object that it has; which they are depends on the
/// version.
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
    return old == nullptr
               ? *this
               : set(name, document_.integers(old->is(pickle::Kind::list) ? pickle::Kind::list
                                                                          : pickle::Kind::tuple,
                                              numbers));
  }

  void drop(std::string_view name) {
    if (set(name, {}).find(name) == nullptr) return;
    std::vector<pickle::Value>& items = object_.part(pickle::ObjectPart::state).items();
    const auto value = items.begin() + (find(name) - items.data());
    items.erase(value - 1, value + 1);
  }

 private:
  pickle::Document& document_;
  pickle::Value object_;
};

}  // namespace shardkit::rank_files
