#include "lib/io/staging.hpp"

#include <fcntl.h>

#include <cerrno>
#include <cstdio>
#include <filesystem>

#include "lib/base/text.hpp"
#include "lib/io/inputs.hpp"
#include "lib/io/paths.hpp"
#include "lib/io/store.hpp"

namespace shardkit {
namespace {

namespace fs = std::filesystem;

bool is_unsupported(int error) { return error == EINVAL || error == ENOSYS || error == EOPNOTSUPP; }

/// As the copy does: creates the file, opens it again, and writes its end before its start.
void write_out_of_order(const Posix& posix, const std::string& path) {
  const std::string shown = "a trial file";
  File(posix, path, O_WRONLY | O_CREAT | O_EXCL, shown).close();
  File file(posix, path, O_WRONLY, shown + " for writes at offsets");
  const std::string_view byte = "x";
  file.write(1, {&byte, 1});
  file.write(0, {&byte, 1});
  file.close();
}

}  // namespace

std::string Staging::output_in(const std::string& folder) { return folder + "/output"; }

Staging::Staging(const Posix& posix, Site site)
    : posix_(posix),
      site_(std::move(site)),
      run_(posix, site_.staging, site_.target),
      output_(output_in(run_.path())) {
  if (site_.fills_in_place) return;
  if (path_exists(site_.backup) && !holds_input(site_.backup)) {
    run_.exclusively([&] { restore_backup(); });
  }
  if (const auto ownership = Ownership::of(site_.target)) ownership->pass_down_through(run_.path());
}

void Staging::rehearse(bool renames_folder) const {
  const std::string trial = run_.path() + "/trial";
  const std::string moved = run_.path() + "/trial-moved";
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
                     printable(site_.target), error.what());
  }
  static_cast<void>(remove_tree(moved));
}

void Staging::restore_backup() const {
  if (!path_exists(site_.backup) || path_exists(site_.target)) return;
  move(site_.backup, site_.target);
  sync_folder(posix_, parent_of(site_.target));
}

void Staging::move(const std::string& from, const std::string& to) const {
  if (posix_.rename(from.c_str(), to.c_str(), 0) != 0) {
    throw_errno(fmt::format("rename {} to", printable(from)), to);
  }
}

void Staging::sync_or_undo(const std::function<void()>& undo) const {
  try {
    sync_folder(posix_, parent_of(site_.target));
  } catch (const Error&) {
    undo();
    throw;
  }
}

void Staging::throw_appeared() const {
  throw_cannot_run("{} appeared while it was being written", printable(site_.target));
}

void Staging::commit(bool replace, std::span<const std::string> last) {
  run_.exclusively([&] {
    if (site_.fills_in_place) {
      publish_in_place(last);
      return;
    }
    const std::optional<Ownership> ownership = Ownership::of(site_.target);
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
    ownership->restore_owner_mode(site_.target);
  });
}

void Staging::publish_over_empty(const Ownership& ownership) const {
  try {
    publish_new();
  } catch (const Error&) {
    // Taking the output away again does not bring back the folder whose place it took.
    if (posix_.mkdir(site_.target.c_str(), S_IRWXU) == 0) {
      ownership.give_to(site_.target);
      ownership.restore_owner_mode(site_.target);
    }
    throw;
  }
}

void Staging::publish_in_place(std::span<const std::string> last) const {
  if (!is_vacant(site_.target)) throw_appeared();
  std::vector<std::string> first = list_names(output_);
  for (const std::string& name : last) std::erase(first, name);

  std::vector<std::string> published;
  const auto publish = [&](std::span<const std::string> names) {
    for (const std::string& name : names) {
      const std::string path = site_.target + "/" + name;
      move(output_ + "/" + name, path);
      published.push_back(path);
    }
    sync_folder(posix_, site_.target);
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
  const std::string& target = site_.target;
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
    return posix_.rename(output_.c_str(), site_.target.c_str(), RENAME_EXCHANGE);
  };
  if (exchange() == 0) {
    // A second exchange undoes the first.
    sync_or_undo(exchange);
    return;
  }
  if (!is_unsupported(errno)) throw_errno("replace", site_.target);
  publish_by_backup();
}

void Staging::publish_by_backup() const {
  const std::string& backup = site_.backup;
  if (path_exists(backup)) {
    throw_cannot_run("{} holds an earlier output; move or remove it first", printable(backup));
  }
  move(site_.target, backup);
  try {
    publish_new();
  } catch (const Error&) {
    restore_backup();
    throw;
  }
  // Move the backup into the staging folder, to be deleted with it. Deleted in place, it could be
  // left half gone, and a later run would take it for a whole one.
  posix_.rename(backup.c_str(), (run_.path() + "/replaced").c_str(), 0);
}

}  // namespace shardkit
