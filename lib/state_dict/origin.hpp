#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "lib/io/store.hpp"
#include "lib/state_dict/path.hpp"
#include "shardkit/plan.hpp"

namespace shardkit {

class RecordParser;

/// What a format's reader keeps for its own writer, beyond the entries.
class FormatExtras {
 public:
  virtual ~FormatExtras() = default;
};

/// A check of something that a reader took on trust, to save requests.
struct LateCheck {
  std::string file;
  std::function<void()> run;  ///< Throws Fault.
};

/// A file whose dicts or tensors have classes or attributes, which entries do not show. A writer
/// that can hold those reads the file again.
struct NestedFile {
  std::string name;
  NestingPath prefix;  ///< What the paths of its entries start with.
};

/// A folder or file, in one format, that entries were read from.
struct Origin {
  std::string path;  ///< The path of the folder, or of the one file.
  Folder folder;     ///< What the names of its files are relative to.

  std::string format;
  bool is_single_file = false;

  // The format's reader fills in the rest.
  std::optional<std::string> likely_writer;
  std::optional<int> world_size;
  /// The mesh of the job that saved it, as LayoutOptions::mesh takes it. It is empty unless the
  /// files record a mesh of several axes, since the world size says all about a single axis.
  std::vector<MeshAxis> mesh;
  /// The files that were read to learn what it holds.
  std::vector<std::string> index_files;
  /// The index files that can be read by themselves and hold tensors which are no entries here.
  std::set<std::string> partly_read_files;
  /// By their stored keys. StateDictBuilder::add_keyless() adds them.
  std::vector<KeylessValue> keyless_values;
  std::vector<NestedFile> nested_files;
  /// The stored keys whose values the entries show in another form, under other keys.
  std::vector<std::string> replaced_keys;
  /// Files in `folder` that describe the old form, with what an output must have in their place.
  std::map<std::string, std::shared_ptr<const Readable>> new_side_files;
  /// A validation runs them from the default level on.
  std::vector<LateCheck> late_checks;
  /// Folders elsewhere that go into an output too, and so must not be replaced by it.
  std::vector<std::string> other_sources;
  /// Index files that hold no entries, but one rank's own state. A conversion copies them.
  std::set<std::string> carried_files;
  /// Files beneath `folder` that are another copy of the weights, which their library does not
  /// load.
  std::set<std::string> other_copies;
  /// Files in `folder` that are named like its own, but are of another save.
  std::set<std::string> other_saves;
  /// For a plan file: the names of the parts that it plans, if it gives them; and the text of
  /// the layout file that this one was planned by, if its format needs that to be written again.
  std::vector<std::string> part_names;
  std::string layout_text;
  /// Null if all of its records are bare.
  std::unique_ptr<RecordParser> (*make_parser)() = nullptr;
  std::shared_ptr<const FormatExtras> extras;

  /// A plan has boxes and owners but no records.
  bool has_data = true;
  /// PyTorch can load it as it is, into any layout.
  bool loads_in_any_layout = false;
  /// The files record no whole shapes, so a tensor is as large as the shards that are there.
  bool has_inferred_shapes = false;
  /// The format's nesting paths spell a dict's integer keys as names.
  bool has_only_text_keys = false;

  [[nodiscard]] bool has_only_bare_records() const { return make_parser == nullptr; }
};

}  // namespace shardkit
