#include "lib/io/whole_file.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <filesystem>
#include <utility>

#include "lib/io/paths.hpp"
#include "lib/io/staging.hpp"
#include "lib/text/format.hpp"

namespace shardkit {
namespace {

void append_to_stream(const File& stream, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = ::write(stream.fd(), bytes.data(), bytes.size());
    if (written < 0) fail_errno("write", stream.name());
    bytes.remove_prefix(written);
  }
}

}  // namespace

bool is_stream(const std::string& path) {
  // A descriptor may lead to a plain file, which the shell has open and which must stay that file.
  std::error_code error;
  return path.starts_with("/dev/std") || path.starts_with("/dev/fd/") ||
         std::filesystem::is_other(path, error);
}

void write_whole_file(const std::string& path, const std::function<void(const Append&)>& produce) {
  if (is_stream(path)) {
    const File stream(system_posix(), path, O_WRONLY | O_APPEND);
    return produce([&](std::string_view bytes) { append_to_stream(stream, bytes); });
  }
  const std::string target = resolve_target(path);
  if (std::filesystem::is_directory(target)) {
    fail("cannot write {}: it is a folder", printable(path));
  }
  Staging staging(system_posix(), target);
  File file(system_posix(), Staging::output_for(target), O_WRONLY | O_CREAT | O_EXCL, path);
  int64_t end = 0;
  produce([&](std::string_view bytes) {
    file.write(std::exchange(end, end + std::ssize(bytes)), {&bytes, 1});
  });
  file.sync();
  file.close();
  staging.commit(/*replace=*/true);
}

void write_whole_file(const std::string& path, std::string_view contents) {
  write_whole_file(path, [&](const Append& append) { append(contents); });
}

}  // namespace shardkit
