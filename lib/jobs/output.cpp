#include "lib/jobs/output.hpp"

#include "lib/format/registry.hpp"
#include "lib/jobs/local_output.hpp"
#include "lib/jobs/remote_output.hpp"

namespace shardkit {

std::unique_ptr<Output> make_output(std::string target, bool force, Runtime runtime) {
  if (is_s3_url(target)) {
    return std::make_unique<RemoteOutput>(std::move(target), force, std::move(runtime));
  }
  return std::make_unique<LocalOutput>(std::move(target), force, std::move(runtime));
}

std::array<std::vector<std::string>, 2> names_to_publish_last(
    std::span<const OutputFile> files, const std::function<bool(const std::string&)>& was_written) {
  std::vector<std::string> names;
  std::vector<std::string> indexes;
  for (const OutputFile& file : files) {
    const std::string name = name_of(file.name);
    if (registry().first_with_role(name, FileRole::index) != nullptr ||
        (file.size == 0 && was_written(file.name))) {
      indexes.push_back(file.name);
    } else if (registry().first_with_role(name, FileRole::whole) != nullptr) {
      names.push_back(file.name);
    }
  }
  return {std::move(names), std::move(indexes)};
}

}  // namespace shardkit
