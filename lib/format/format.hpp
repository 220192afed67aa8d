/// All that the jobs know of a format. A format that is only read overrides traits(), read() and
/// one way to be recognised; one that is written also overrides plan_write().
#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "lib/copy/copy_plan.hpp"
#include "lib/format/cast_choice.hpp"
#include "lib/format/per_rank_state.hpp"
#include "lib/format/portable_form.hpp"
#include "lib/layout/save_plan.hpp"
#include "lib/numeric/cast.hpp"
#include "lib/read/source.hpp"
#include "lib/state_dict/builder.hpp"
#include "shardkit/plan.hpp"

namespace shardkit {

/// How a format's output is divided among ranks.
enum class Sharding : std::uint8_t {
  whole_tensors,  ///< The format has no ranks.
  any_layout,     ///< The format can store any boxes, and its writer gets a SavePlan.
  /// Only the number of ranks can change, so the format is written only from a source in the same
  /// format.
  as_saved,
};

struct WriteTraits {
  Sharding sharding = Sharding::whole_tensors;
  bool holds_objects = false;
  /// The writer keeps the attributes that the values in Origin::nested_files have.
  bool holds_attributes = false;
  bool can_compress = false;
  /// The writer heeds WriteOptions::max_shard_bytes.
  bool limits_file_size = false;
  /// The format's files hold a second copy of the weights that is no entry, which an average would
  /// miss.
  bool holds_weights_twice = false;
  /// OpenOptions::model names a folder in this format, so weights that are seen through a model are
  /// written in it by default.
  bool is_a_model = false;
  /// The format's files record a mesh, which LayoutOptions::mesh can change.
  bool takes_mesh = false;
};

struct FormatTraits {
  std::string_view name;
  std::string_view title;        ///< As FormatInfo::title.
  std::string_view description;  ///< As FormatInfo::description.
  /// False for a format that is recognised only so that the refusal can name it.
  bool is_supported = true;
  /// The format's files fit only a job with the number of ranks that saved them.
  bool is_locked_to_ranks = false;
  std::optional<WriteTraits> writes;
};

/// Why a format takes a file or folder for its own. The strongest evidence wins, and among equals
/// the earliest row of the registry.
enum class Evidence : std::uint8_t { none, guess, name, content };

/// What the name of a file says of it.
enum class FileRole : std::uint8_t {
  unknown,
  whole,   ///< Such a file can be a part by itself.
  member,  ///< A path to such a file means the part in its folder.
  index,   ///< As `member`, and the part is to be read through this file.
};

struct ReadRequest {
  /// The file in the origin's folder that was recognised; empty if it was the folder. Where each
  /// rank has a file, it tells which save is meant, as a folder may hold several.
  std::string file;
  int threads = 1;
  size_t part = 0;  ///< For a file that has several parts: its position in Origin::part_names.
};

/// What --set and --copy did, by the entries' stored keys. A writer that takes the source's own
/// files as its pattern must make the same changes to them.
struct Edits {
  std::map<std::string, std::string> new_values;  ///< The JSON text of each value that --set gave.
  std::map<std::string, std::string> originals;   ///< The stored key that each copy was made of.
  /// The flat parameters have the padding of the new ranks.
  bool is_repadded = false;
  /// The keys that still name a parameter as it was called before --rename.
  std::vector<std::string> stale_names;
  /// Whether --include and --exclude keep a stored key, or the name of a keyless value. It is unset
  /// if neither flag was given.
  std::function<bool(const std::string&)> is_selected;

  // Each of these returns null if the entry was not edited in that way.
  [[nodiscard]] const std::string* new_value_of(const Entry& entry) const {
    const auto found = new_values.find(entry.stored_key());
    return found == new_values.end() ? nullptr : &found->second;
  }
  [[nodiscard]] const std::string* original_of(const Entry& entry) const {
    const auto found = originals.find(entry.stored_key());
    return found == originals.end() ? nullptr : &found->second;
  }
};

/// The lines that one part's transforms and its writer add to the plan.
struct KeyActions {
  std::vector<KeyAction> listed;

  /// Does nothing if there are no keys.
  void add(FileAction::Kind kind, std::string reason, std::vector<std::string> keys) {
    if (!keys.empty()) listed.push_back({std::move(keys), kind, std::move(reason)});
  }
  void leave_out(std::string reason, std::vector<std::string> keys) {
    add(FileAction::Kind::leave_out, std::move(reason), std::move(keys));
  }
};

/// What a format's writer is given to make its CopyPlan from.
struct WriteJob {
  /// The source has passed check_index(), and read_storage_layouts() has loaded its tensors'
  /// strides.
  Source& source;
  const WriteOptions& options;
  const Layout& layout;
  /// For Sharding::any_layout: the source's entries, in their order, with their new boxes and
  /// owners. It takes the place of the layout's holdings, and lasts only until the CopyPlan is
  /// made.
  const SavePlan& save_plan;
  const Edits& edits;
  /// The other files beneath the part's folder, under their names there. A format whose output is a
  /// model chooses among them. For any other format the WritePlan chooses, and this is empty.
  std::span<const DataFile> side_files;
  /// A finding whose code is a loss refuses the write, unless the options allow it.
  Findings& warnings;
  KeyActions& key_actions;

  [[nodiscard]] const StateDict& state_dict() const { return source.state_dict(); }

  /// The dtype that the entry has in the output.
  [[nodiscard]] DType dtype(const Entry& entry) const {
    if (!options.dtype || source.storage_layout_of(entry).is_foreign()) return entry.dtype;
    return cast_of(options).dtype_of(entry);
  }
};

struct FittedOptimizer {
  std::optional<StateDict> state_dict = {};  ///< Absent if the stored one fits as it is.
  std::string jobs = {};                     ///< As WriteReport::resumes.
};

/// A format keeps no state, and any thread may call it.
class Format {
 public:
  /// How much of a file's start the functions that take a `head` get, if it has that much.
  static constexpr int64_t kHeadSize = 256;

  virtual ~Format() = default;

  [[nodiscard]] virtual FormatTraits traits() const = 0;

  // Recognising. A damaged checkpoint should be recognised too, so that its damage is reported.

  [[nodiscard]] virtual Evidence recognize_folder(const Folder& /*folder*/) const {
    return Evidence::none;
  }
  [[nodiscard]] virtual Evidence recognize_file(const std::string& /*name*/,
                                                std::string_view /*head*/) const {
    return Evidence::none;
  }
  [[nodiscard]] virtual FileRole role_of(const std::string& /*name*/) const {
    return FileRole::unknown;
  }
  /// Whether the contents of the folder's files show that they belong together. That takes reading,
  /// so it is asked only of a folder for which no format has other evidence.
  [[nodiscard]] virtual bool recognize_contents(const Folder& /*folder*/) const { return false; }
  /// Whether the file's contents give it the role of a `member` in this format.
  [[nodiscard]] virtual bool is_member_by_contents(const std::shared_ptr<const Store>& /*store*/,
                                                   const std::string& /*path*/) const {
    return false;
  }

  // Reading.

  /// Fills in the builder's latest origin, and adds its files, records and entries. Damage is
  /// reported to the builder; what is not supported throws Error.
  virtual void read(StateDictBuilder& builder, const ReadRequest& request) const = 0;
  /// The values in a file of one rank's own state; nothing if the format cannot decode the file.
  [[nodiscard]] virtual std::optional<OwnValues> decode_own_values(
      const std::shared_ptr<const Readable>& /*file*/) const {
    return std::nullopt;
  }

  /// For a part that is to be written anew: as it would have been read, had it been saved as the
  /// options say. Returns nothing if it has no optimizer that they apply to. Throws Error if it has
  /// one that cannot be changed so.
  [[nodiscard]] virtual std::optional<FittedOptimizer> fit_optimizer(
      const StateDict& /*stored*/, const OptimizerOptions& /*options*/) const {
    return std::nullopt;
  }

  /// Why the job that saved `reference` cannot load the optimizer of `stored`, though their entries
  /// agree. Returns nothing if it can, or if that is not known.
  [[nodiscard]] virtual std::optional<std::string> find_optimizer_misfit(
      const StateDict& /*stored*/, const StateDict& /*reference*/) const {
    return std::nullopt;
  }

  /// What read() made, in the portable form; nothing if that is how the format stores it. Throws
  /// Fault.
  [[nodiscard]] virtual std::optional<PortableForm> portable_form(
      const StateDict& /*stored*/) const {
    return std::nullopt;
  }

  // Writing, for a format whose traits say so.

  /// Whether a file of this name in a folder is the index or the data of such an output. --force
  /// may then replace it, and a report may not.
  [[nodiscard]] virtual bool owns_file(const std::string& /*name*/) const { return false; }
  /// Whether a file's first bytes show that it is a one-file output of this format.
  [[nodiscard]] virtual bool starts_like_output(std::string_view /*head*/) const { return false; }

  /// Checks what can be checked of a whole file that read() has refused as not supported, such as
  /// its checksums. Throws Fault.
  virtual void check_refused_file(const std::shared_ptr<const Readable>& /*file*/,
                                  const Runtime& /*runtime*/) const {}

  /// Throws Error on options that the format cannot follow, before any work is done.
  virtual void check_options(const WriteOptions& /*options*/) const {}
  /// Settles which bytes go where. The plan may point into `job`. Throws Error if the format cannot
  /// hold an entry.
  [[nodiscard]] virtual CopyPlan plan_write(const WriteJob& /*job*/) const {
    throw_cannot_run("{} cannot be written", traits().title);
  }
  /// For a format whose output is a folder without ranks: whether it can write just this part anew,
  /// with files of the same kind as it has. plan_in_place() then does so.
  [[nodiscard]] virtual bool can_write_in_place(const StateDict& /*part*/) const { return false; }
  [[nodiscard]] virtual CopyPlan plan_in_place(const WriteJob& job) const {
    return plan_write(job);
  }

  /// The source's entries, in their order, with the boxes and owners that they have in the output
  /// of plan_write(). The chunks have no records, and a box that several ranks store is listed
  /// once, with the lowest of them. This adds no warnings, since plan_write() gives those.
  [[nodiscard]] virtual SavePlan plan_boxes(const WriteJob& job) const { return job.save_plan; }
  /// The bytes that a chunk takes in the output, uncompressed and with its headers.
  [[nodiscard]] virtual int64_t chunk_bytes(DType dtype, Dims sizes) const {
    return volume(sizes) * element_bytes(dtype);
  }
};

/// Whether the format's output is a folder that a model's library loads.
[[nodiscard]] inline bool is_a_model(const Format& format) {
  return format.traits().writes.value_or(WriteTraits()).is_a_model;
}

}  // namespace shardkit
