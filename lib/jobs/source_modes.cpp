#include "lib/jobs/source_modes.hpp"

#include <filesystem>

#include "lib/jobs/target.hpp"

namespace shardkit {

void limit_modes_by(const StateDict& source, ModeLimits& limits) {
  for (size_t number = 0; number < source.origins().size(); ++number) {
    const Origin& origin = source.origins()[number];
    if (origin.folder.store().is_remote()) continue;
    std::error_code error;
    if (std::filesystem::is_directory(origin.path, error)) {
      limits.add_data_folder(origin.path);
    } else {
      limits.add_data_file(origin.path);
    }
    for (const std::string& name : own_file_names(source, number)) {
      limits.add_data_file(origin.folder.path_of(name));
      for (std::string folder = parent_of(name); folder != "."; folder = parent_of(folder)) {
        limits.add_data_folder(origin.folder.path_of(folder));
      }
    }
  }
}

}  // namespace shardkit
