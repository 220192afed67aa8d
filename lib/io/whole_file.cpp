#include "lib/io/whole_file.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <utility>

#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"
#include "lib/io/paths.hpp"
#include "lib/io/staging.hpp"

namespace shardkit {
namespace {

void append_to_stream(int fd, const std::string& path, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = ::write(fd, bytes.data(), bytes.size());
    if (written < 0 && errno == EINTR) throw_cannot_run("interrupted");
    if (written < 0) throw_errno("write", path);
    bytes.remove_prefix(written);
  }
}

}  // namespace

std::optional<int> descriptor_named(const std::string& path) {
  if (path == "/dev/stdout") return STDOUT_FILENO;
  if (path == "/dev/stderr") return STDERR_FILENO;
  for (const char* pattern : {"/dev/fd/#", "/proc/self/fd/#"}) {
    const std::vector<int64_t> numbers = match_numbers(pattern, path);
    if (!numbers.empty() && std::in_range<int>(numbers[0])) return static_cast<int>(numbers[0]);
  }
  return std::nullopt;
}

bool is_stream(const std::string& path) {
  std::error_code error;
  return descriptor_named(path) || std::filesystem::is_other(path, error);
}

void write_whole_file(const Posix& posix, const std::string& path, mode_t mode,
                      const std::function<void(const Append&)>& produce) {
  // Write through the descriptor itself. If it is redirected to a plain file, opening the path
  // would give a second file offset, and our bytes and the descriptor's would overwrite each other.
  if (const std::optional<int> fd = descriptor_named(path)) {
    produce([&](std::string_view bytes) { append_to_stream(*fd, path, bytes); });
    return;
  }
  if (is_stream(path)) {
    const File stream(posix, path, O_WRONLY);
    produce([&](std::string_view bytes) { append_to_stream(stream.fd(), path, bytes); });
    return;
  }
  const std::string target = resolve_in_existing_folder(path);
  if (std::filesystem::is_directory(target)) {
    throw_cannot_run("cannot write {}: it is a folder", printable(path));
  }
  Staging staging(posix, make_site(target, /*in_place=*/false));
  File file(posix, Staging::output_in(staging.folder()), O_WRONLY | O_CREAT | O_EXCL, path, mode);
  int64_t end = 0;
  produce([&](std::string_view bytes) {
    file.write(end, {&bytes, 1});
    end += std::ssize(bytes);
  });
  file.sync();
  file.close();
  staging.commit(/*replace=*/true);
}

}  // namespace shardkit
