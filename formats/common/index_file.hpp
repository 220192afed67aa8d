/// What every format's reader does with a file that describes the checkpoint.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "formats/pickle/value.hpp"
#include "lib/state_dict/builder.hpp"

namespace shardkit {

/// A file in the origin's folder, and what is known of the entries that need it.
struct IndexFile {
  std::string name;
  Code missing_code = Code::missing_file;
  /// The keys that an index lists for it, if one does.
  std::vector<std::string> listed_keys;
  /// What all of its keys start with, if that is known.
  std::string key_prefix;
};

/// If the first bytes of a file show it to be one of the things that failed downloads and saves
/// leave, says which; else empty.
[[nodiscard]] std::string describe_impostor(std::string_view raw_head);

[[nodiscard]] bool is_lfs_pointer(std::string_view head);

/// Runs `read` on the file. If the file is absent, an impostor or at Fault, that becomes a finding
/// about its entries, the checkpoint is marked incomplete and the result is false.
bool read_index_file(StateDictBuilder& builder, const IndexFile& file,
                     const std::function<void(const std::shared_ptr<const Readable>&)>& read);

/// Warns if loading a pickle would run programs or code, or touch files or the network.
void warn_of_suspects(StateDictBuilder& builder, const IndexFile& file,
                      std::span<const pickle::Value> globals);

/// For a pickle that holds values: gives that warning, and another that says what loading them
/// needs.
void warn_of_suspects_and_requirements(StateDictBuilder& builder, const IndexFile& file,
                                       std::span<const pickle::Value> globals);

/// Whether `matches` accepts the name of any file in the folder.
[[nodiscard]] bool has_file_where(const Folder& folder,
                                  const std::function<bool(const std::string& name)>& matches);

}  // namespace shardkit
