/// The formats that this build reads and writes.
#pragma once

#include <string>
#include <vector>

namespace shardkit {

struct FormatInfo {
  std::string name;   ///< Stable; what ConvertOptions::format takes.
  std::string title;  ///< For people.
  /// Any checkpoint can be converted to it.
  bool is_target = false;
  /// For a target: a sentence for people on what its output is.
  std::string description;
  /// It is a training framework, and "NAME:DIALECT" chooses among the ways in which it saves.
  bool has_dialects = false;
};

[[nodiscard]] std::vector<FormatInfo> list_formats();

}  // namespace shardkit
