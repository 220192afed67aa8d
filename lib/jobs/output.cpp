#include "lib/jobs/output.hpp"

#include "lib/format/registry.hpp"
#include "lib/jobs/local_output.hpp"
#include "lib/jobs/remote_output.hpp"
#include "lib/jobs/steps/names.hpp"

namespace shardkit {

std::unique_ptr<Output> make_output(std::string target, bool force, Runtime runtime) {
  if (is_s3_url(target)) {
    return std::make_unique<RemoteOutput>(std::move(target), force, std::move(runtime));
  }
  return std::make_unique<LocalOutput>(std::move(target), force, std::move(runtime));
}

std::array<std::vector<std::string>, 3> names_to_publish_last(
    std::span<const OutputFile> files, const std::function<bool(const std::string&)>& was_written) {
  std::vector<std::string> names;
  std::vector<std::string> indexes;
  std::vector<std::string> marks;
  const Conventions& conventions = registry().conventions;
  for (const OutputFile& file : files) {
    const std::string name = name_of(file.name);
    if (is_named_as(conventions.last_written_files, name) ||
        is_named_as(conventions.pointer_files, name)) {
      marks.push_back(file.name);
    } else if (registry().first_with_role(name, FileRole::index) != nullptr ||
               (file.size == 0 && was_written(file.name))) {
      indexes.push_back(file.name);
    } else if (registry().first_with_role(name, FileRole::whole) != nullptr) {
      names.push_back(file.name);
    }
  }
  return {std::move(names), std::move(indexes), std::move(marks)};
}

}  // namespace shardkit
