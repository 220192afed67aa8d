/// The files of formats/mappings, which the build makes a part of the program.
#pragma once

#include <span>
#include <string_view>

namespace shardkit::models {

struct BuiltInFile {
  std::string_view name;  ///< Without its extension.
  std::string_view text;
};

[[nodiscard]] std::span<const BuiltInFile> built_in_files();

}  // namespace shardkit::models
