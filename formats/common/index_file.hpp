/// What every format's reader does with an index file, which is any file that says which entries a
/// state dict has: open it, and turn what is wrong with it into a finding.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "formats/pickle/value.hpp"
#include "lib/base/key_list.hpp"
#include "lib/state_dict/builder.hpp"

namespace shardkit {

/// An index file in the origin's folder, and what is known beforehand of the entries in it.
struct IndexFile {
  std::string name;
  Code missing_code = Code::missing_file;
  /// The keys that another index lists for this file, if any does.
  KeyList listed_keys;
  /// What all of the file's keys start with, if that is known.
  std::string key_prefix;
};

/// An impostor is what a failed download or save leaves under a file's name: nothing, zeros, an
/// error page or a Git LFS pointer. Says which of these `raw_head` starts, or else returns "".
[[nodiscard]] std::string describe_impostor(std::string_view raw_head);

[[nodiscard]] bool is_lfs_pointer(std::string_view head);

/// Runs `read` on the file. If the file is absent or an impostor, or `read` throws Fault, that
/// becomes a finding about the file's entries, the state dict is marked incomplete, and the result
/// is false.
bool read_index_file(StateDictBuilder& builder, const IndexFile& file,
                     const std::function<void(const std::shared_ptr<const Readable>&)>& read);

/// Warns if loading a pickle would run programs or code, or touch files or the network.
void warn_of_suspects(StateDictBuilder& builder, const IndexFile& file,
                      std::span<const pickle::Value> globals);

/// Gives the warning of warn_of_suspects(), and another that names the packages and versions
/// without which the pickle's values do not load.
void warn_of_suspects_and_requirements(StateDictBuilder& builder, const IndexFile& file,
                                       std::span<const pickle::Value> globals);

/// Whether `matches` accepts the name of any file in the folder.
[[nodiscard]] bool has_file_where(const Folder& folder,
                                  const std::function<bool(const std::string& name)>& matches);

}  // namespace shardkit
