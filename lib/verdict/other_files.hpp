/// The files of a step that no state dict covers. A comparison must cover them all the same.
#pragma once

#include <vector>

#include "lib/inventory/checkpoint.hpp"
#include "shardkit/inspect.hpp"

namespace shardkit {

/// The side files and the unread files of the step, and those of the checkpoints that lie beside
/// its run's pointer.
[[nodiscard]] std::vector<OtherFile> files_outside_parts(const Inventory& step);

/// The files of a part that hold more than its entries: all of them if it cannot be read. Where
/// the options ask only for some keys, the values that have no key are left out.
[[nodiscard]] std::vector<OtherFile> files_beyond_entries(const Checkpoint& checkpoint,
                                                          const Part& part, const PartView& view);

/// The file of a part that has just one.
[[nodiscard]] OtherFile only_file_of(const Part& part);

/// Whether the options name the keys that they want, so that what has no key is not wanted.
[[nodiscard]] inline bool names_wanted_keys(const OpenOptions& options) {
  return !options.include.empty() || names_a_model(options);
}

/// Whether the file's tensors count and not its bytes. A working copy is one kind of second copy.
[[nodiscard]] inline bool is_second_copy(const OtherFile& file) {
  return file.role == OtherFileRole::second_copy || file.role == OtherFileRole::working_copy;
}

/// Reads the file, and gives what OtherFile::sha256 describes. Throws DamagedError if it is a
/// second copy, and damaged.
[[nodiscard]] std::string digest_of_file(const Inventory& step, const OtherFile& file,
                                         const Runtime& runtime);

[[nodiscard]] bool have_same_bytes(const Inventory& a, const OtherFile& of_a, const Inventory& b,
                                   const OtherFile& of_b, const Runtime& runtime);

/// The SHA-256 of a file.
[[nodiscard]] std::string digest_of_bytes(const Store& store, const std::string& path,
                                          const Runtime& runtime);

}  // namespace shardkit
