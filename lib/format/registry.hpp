#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "lib/format/conventions.hpp"
#include "lib/format/format.hpp"
#include "lib/format/models.hpp"

namespace shardkit {

struct Registry {
  std::vector<std::unique_ptr<const Format>> formats;
  Conventions conventions;
  std::unique_ptr<const Models> models;

  /// Null if there is no format of that name.
  [[nodiscard]] const Format* find(std::string_view name) const;

  /// What a source is resharded to unless it keeps its own format: the first that takes any layout.
  [[nodiscard]] const Format& default_target() const;

  /// The format with the strongest evidence; null if none has any.
  [[nodiscard]] const Format* best_by(const std::function<Evidence(const Format&)>& evidence) const;

  /// The first format that gives the name this role; null if none does.
  [[nodiscard]] const Format* first_with_role(const std::string& name, FileRole role) const;

  /// Whether any format does; see Format::owns_file().
  [[nodiscard]] bool owns_file(const std::string& name) const;
};

/// The built-in formats, and then those that have been registered.
[[nodiscard]] const Registry& registry();

/// Adds a format whose name is new. No job may be running.
void register_format(std::unique_ptr<const Format> format);

/// The table of formats. It is defined beside them, since this library includes none.
[[nodiscard]] Registry built_in_registry();

}  // namespace shardkit
