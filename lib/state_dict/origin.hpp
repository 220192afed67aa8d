#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "lib/io/store.hpp"

namespace shardkit {

class RecordParser;

/// What a format's reader keeps for its own writer, beyond the model.
class FormatExtras {
 public:
  virtual ~FormatExtras() = default;
};

enum class FileKind : std::uint8_t {
  own,            ///< The format's index or data, which a rewrite replaces.
  side,           ///< A config, a tokenizer or the like, which a rewrite carries along.
  other_weights,  ///< Another copy of the model, which a rewrite leaves out with a warning.
};

/// A check of something that a reader took on trust, to save requests.
struct LateCheck {
  std::string file;
  std::function<void()> run;  ///< Throws Fault.
};

/// A folder or file, in one format, that entries were read from.
struct Origin {
  std::string path;  ///< Of the folder, or of the one file.
  Folder folder;     ///< What the names of its files are relative to.

  std::string format;

  // The format's reader fills in the rest.
  std::optional<std::string> likely_writer;
  std::optional<int> world_size;
  /// The files that were read to learn what it holds.
  std::vector<std::string> index_files;
  /// Those of them that are checkpoints by themselves and hold tensors which are no entries here.
  std::set<std::string> partly_read_files;
  /// A validation runs them from the default level on.
  std::vector<LateCheck> late_checks;
  /// Folders elsewhere that go into an output too, and so must not be replaced by it.
  std::vector<std::string> other_sources;
  /// Tells the kind of a file beneath `folder` from its relative name. Unset if the origin is one
  /// file.
  std::function<FileKind(const std::string& name)> kind_of_file;
  /// Null if all of its records are bare.
  std::unique_ptr<RecordParser> (*make_parser)() = nullptr;
  std::shared_ptr<const FormatExtras> extras;

  /// It is one of the sources of an average, and gives the output nothing but values.
  bool is_only_an_input = false;
  /// A plan has boxes and owners but no records.
  bool has_data = true;
  /// PyTorch can load it as it is, into any layout.
  bool loads_in_any_layout = false;
  /// The entries are no longer laid out as its format lays them, so it cannot keep that format.
  bool is_rearranged = false;
  /// Its paths spell a dict's integer keys as names.
  bool has_only_text_keys = false;
};

}  // namespace shardkit
