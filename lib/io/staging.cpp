#include "lib/io/staging.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <utility>

#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"
#include "lib/io/paths.hpp"
#include "lib/io/store.hpp"

namespace shardkit {
namespace {

namespace fs = std::filesystem;

bool is_unsupported(int error) { return error == EINVAL || error == ENOSYS || error == EOPNOTSUPP; }

/// Does what the copy will do: creates the file, opens it again, and writes its end before its
/// start.
void write_out_of_order(const Posix& posix, const std::string& path) {
  const std::string shown = "a trial file";
  File(posix, path, O_WRONLY | O_CREAT | O_EXCL, shown).close();
  File file(posix, path, O_WRONLY, shown + " for writes at offsets");
  const std::string_view byte = "x";
  file.write(1, {&byte, 1});
  file.write(0, {&byte, 1});
  file.close();
}

void append_to_stream(int fd, const std::string& path, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = ::write(fd, bytes.data(), bytes.size());
    if (written < 0 && errno == EINTR) throw_cannot_run("interrupted");
    if (written < 0) throw_errno("write", path);
    bytes.remove_prefix(written);
  }
}

}  // namespace

std::string Staging::output_in(const std::string& folder) { return folder + "/output"; }

Staging::Staging(const Posix& posix, StagingPaths paths)
    : posix_(posix),
      paths_(std::move(paths)),
      work_(posix, paths_.staging, paths_.target),
      output_(output_in(work_.path())) {
  if (paths_.fills_in_place) return;
  if (path_exists(paths_.backup) && !holds_input(paths_.backup)) {
    work_.exclusively([&] { restore_backup(); });
  }
  if (const auto ownership = Ownership::of(paths_.target)) {
    ownership->pass_down_through(work_.path());
  }
}

void Staging::rehearse(bool renames_folder) const {
  const std::string trial = work_.path() + "/trial";
  const std::string moved = work_.path() + "/trial-moved";
  try {
    if (renames_folder && posix_.mkdir(trial.c_str(), kAnyFolderMode) != 0) {
      throw_errno("create", "a trial folder");
    }
    // The folder gets a file, since some file systems can rename only an empty one.
    write_out_of_order(posix_, renames_folder ? trial + "/file" : trial);
    if (posix_.rename(trial.c_str(), moved.c_str(), 0) != 0) {
      throw_errno("rename", renames_folder ? "a trial folder" : "a trial file");
    }
  } catch (const Error& error) {
    throw_cannot_run("the file system of {} cannot take the output: {}; write somewhere else",
                     printable(paths_.target), error.what());
  }
  if (renames_folder) static_cast<void>(remove_tree(moved + "/file"));
  static_cast<void>(remove_tree(moved));
}

void Staging::restore_backup() const {
  if (!path_exists(paths_.backup) || path_exists(paths_.target)) return;
  move(paths_.backup, paths_.target);
  sync_folder(posix_, parent_of(paths_.target));
}

void Staging::move(const std::string& from, const std::string& to) const {
  if (posix_.rename(from.c_str(), to.c_str(), 0) != 0) {
    throw_errno(fmt::format("rename {} to", printable(from)), to);
  }
}

void Staging::sync_or_undo(const std::function<void()>& undo) const {
  try {
    sync_folder(posix_, parent_of(paths_.target));
  } catch (const Error&) {
    undo();
    throw;
  }
}

void Staging::throw_appeared() const {
  throw_cannot_run("{} appeared while it was being written", printable(paths_.target));
}

void Staging::commit(bool replace, std::span<const std::string> last) {
  work_.exclusively([&] {
    if (paths_.fills_in_place) {
      publish_in_place(last);
      return;
    }
    const std::optional<Ownership> ownership = Ownership::of(paths_.target);
    if (!ownership) {
      publish_new();
      return;
    }
    ownership->give_to(output_);
    if (replace) {
      publish_over_old();
    } else {
      publish_over_empty(*ownership);
    }
    ownership->restore_owner_mode(paths_.target);
  });
}

void Staging::publish_over_empty(const Ownership& ownership) const {
  try {
    publish_new();
  } catch (const Error&) {
    // Taking the output away again does not bring back the folder whose place it took.
    if (posix_.mkdir(paths_.target.c_str(), S_IRWXU) == 0) {
      ownership.give_to(paths_.target);
      ownership.restore_owner_mode(paths_.target);
    }
    throw;
  }
}

void Staging::publish_in_place(std::span<const std::string> last) const {
  if (!is_vacant(paths_.target)) throw_appeared();
  std::vector<std::string> first = list_names(output_);
  for (const std::string& name : last) std::erase(first, name);

  std::vector<std::string> published;
  const auto publish = [&](std::span<const std::string> names) {
    for (const std::string& name : names) {
      const std::string path = paths_.target + "/" + name;
      move(output_ + "/" + name, path);
      published.push_back(path);
    }
    sync_folder(posix_, paths_.target);
  };
  try {
    // The data is durable under its names before any index is, whenever the host may crash.
    publish(first);
    publish(last);
  } catch (...) {
    for (size_t i = published.size(); i > 0; --i) static_cast<void>(remove_tree(published[i - 1]));
    throw;
  }
}

void Staging::publish_new() const {
  const std::string& target = paths_.target;
  // A plain rename puts a folder only over an empty one, but would replace any file.
  if (fs::is_directory(output_)) {
    move(output_, target);
  } else if (posix_.rename(output_.c_str(), target.c_str(), RENAME_NOREPLACE) != 0) {
    if (!is_unsupported(errno)) throw_errno("create", target);
    if (path_exists(target)) throw_appeared();
    move(output_, target);
  }
  sync_or_undo([&] { move(target, output_); });
}

void Staging::publish_over_old() const {
  const auto exchange = [&] {
    return posix_.rename(output_.c_str(), paths_.target.c_str(), RENAME_EXCHANGE);
  };
  if (exchange() == 0) {
    // A second exchange undoes the first.
    sync_or_undo(exchange);
    return;
  }
  if (!is_unsupported(errno)) throw_errno("replace", paths_.target);
  publish_by_backup();
}

void Staging::publish_by_backup() const {
  const std::string& backup = paths_.backup;
  if (path_exists(backup)) {
    throw_cannot_run("{} holds an earlier output; move or remove it first", printable(backup));
  }
  move(paths_.target, backup);
  try {
    publish_new();
  } catch (const Error&) {
    restore_backup();
    throw;
  }
  // Move the backup into the staging folder, to be deleted with it. Deleted in place, it could be
  // left half gone, and a later writer would take it for a whole one.
  posix_.rename(backup.c_str(), (work_.path() + "/replaced").c_str(), 0);
}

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
  Staging staging(posix, make_staging_paths(target, /*in_place=*/false));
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
