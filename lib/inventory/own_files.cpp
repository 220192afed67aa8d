#include "lib/inventory/own_files.hpp"

#include <set>

namespace shardkit {

std::vector<DataFile> own_files_of(const Inventory& step, const Part& part) {
  std::vector<DataFile> files;
  std::set<std::string> names;
  for (std::string prefix = part.prefix;; prefix.resize(prefix.rfind('/', prefix.size() - 2) + 1)) {
    for (const StepFile& file : step.files) {
      if (file.role != StepFile::Role::side || !file.name.starts_with(prefix)) continue;
      std::string name = file.name.substr(prefix.size());
      const size_t slash = name.find('/');
      if (slash != name.npos) {
        if (frameworks().says(Named::model_folder, name.substr(0, slash)) == nullptr) continue;
        name.erase(0, slash + 1);
      }
      if (names.insert(name).second) files.push_back({name, step.folder.open_existing(file.name)});
    }
    if (prefix.empty()) return files;
  }
}

}  // namespace shardkit
