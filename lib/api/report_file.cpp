#include "shardkit/report_file.hpp"

#include <unistd.h>

#include <utility>

#include "lib/base/text.hpp"
#include "lib/format/registry.hpp"
#include "lib/inventory/checkpoint.hpp"
#include "lib/io/paths.hpp"
#include "lib/io/staging.hpp"
#include "lib/io/store.hpp"
#include "lib/write/overwrite.hpp"

namespace shardkit {

ReportFile::ReportFile(std::string path, std::string_view start)
    : path_(std::move(path)), start_(start), mode_(kAnyFileMode) {
  if (start.empty()) throw_cannot_run("a report needs a start that tells its kind");
  if (is_stream(path_)) return;
  const std::shared_ptr<const Readable> existing =
      make_local_store(system_posix())->open(resolve_in_existing_folder(path_));
  const bool is_other_kind =
      existing && existing->size() > 0 && read_head(*existing, std::ssize(start)) != start;
  if (is_other_kind || registry().owns_file(name_of(path_))) {
    throw_cannot_run("{} is another kind of file, and will not be replaced", printable(path_));
  }
}

bool ReportFile::is_standard_output() const { return descriptor_named(path_) == STDOUT_FILENO; }

void ReportFile::keep_as_private_as(const Checkpoint& source, const std::string& key) {
  ModeLimits limits;
  limit_modes_by(*source.readable_view(source.part_with_key(key)).shown, limits);
  mode_ &= limits.for_lone_file();
}

void ReportFile::write(std::string_view contents) const {
  write_streamed([&](const Append& append) { append(contents); });
}

void ReportFile::write_streamed(const std::function<void(const Append&)>& produce) const {
  write_whole_file(system_posix(), path_, mode_, [&](const Append& append) {
    bool is_first = true;
    produce([&](std::string_view bytes) {
      if (is_first && !bytes.starts_with(start_)) {
        throw_cannot_run("{} was claimed for another kind of file", printable(path_));
      }
      is_first = false;
      append(bytes);
    });
  });
}

}  // namespace shardkit
