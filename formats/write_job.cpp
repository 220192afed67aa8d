#include "formats/write_job.hpp"

#include <set>

#include "lib/text/format.hpp"

namespace shardkit {

void WriteJob::add_side_files(CopyPlan& plan, std::vector<DataFile> files) {
  std::set<std::string> taken;
  for (const OutputFile& file : plan.files) taken.insert(file.name);
  for (DataFile& file : files) {
    if (taken.contains(file.name))
      fail("the side file {} has the name of an output file", quote(file.name));
    plan.append(plan.add_file(std::move(file.name)), std::move(file.content));
  }
}

}  // namespace shardkit
