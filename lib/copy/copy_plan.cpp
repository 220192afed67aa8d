#include "lib/copy/copy_plan.hpp"

#include <set>

#include "lib/text/format.hpp"

namespace shardkit {

void CopyPlan::add_side_files(std::vector<DataFile> side_files) {
  std::set<std::string> taken;
  for (const OutputFile& file : files) taken.insert(file.name);
  for (DataFile& file : side_files) {
    if (taken.contains(file.name)) {
      throw_cannot_run("the side file {} has the name of an output file", quote(file.name));
    }
    append(add_file(std::move(file.name)), std::move(file.content));
  }
}

}  // namespace shardkit
