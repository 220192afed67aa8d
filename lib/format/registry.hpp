/// The formats and the model families that this build knows.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "lib/format/format.hpp"
#include "lib/format/joiner.hpp"
#include "shardkit/reshard.hpp"

namespace shardkit {

/// A model in the form that a training framework loads.
struct FrameworkOutput {
  /// The weights, which are to be written in the format that takes any layout.
  std::shared_ptr<const StateDict> state_dict;
  std::string folder;           ///< Where the weights go: nothing, or a name and a slash.
  std::vector<DataFile> files;  ///< The other files, by their paths in the output.
};

/// Where a model that is to be written says what becomes of each key of its source.
struct WriteNotes {
  KeyActions& key_actions;
  Findings& losses;
};

/// What tells which model a part's weights are of.
struct ModelRequest {
  const OpenOptions& options;
  const StateDict& stored;  ///< The state dict that the weights were selected from.
  /// The step's own config, tokenizer and settings, under the names that they would have in a
  /// model's folder.
  std::span<const DataFile> own_files;
  WriteNotes* notes;  ///< Null unless a writer asks.
  const Runtime& runtime;
};

/// All that the jobs know of model families.
class Models {
 public:
  virtual ~Models() = default;

  /// The weights among `selected`, under the names and shapes of the options' model.
  [[nodiscard]] virtual StateDict view(const StateDict& selected,
                                       const ModelRequest& request) const = 0;

  /// The same for an export whose options name no model, so that the step's own files must. Returns
  /// nothing if the keys are to be written as they are stored.
  [[nodiscard]] virtual std::optional<StateDict> view_for_export(
      const StateDict& selected, const ModelRequest& request) const = 0;

  /// The frameworks that a model can be written for.
  [[nodiscard]] virtual std::vector<FormatInfo> targets() const = 0;

  /// The weights as the framework `target` loads them. Returns nothing unless `target` is one of
  /// targets(), with or without a colon and a dialect. view() must have made the source.
  /// `cast_to` is the dtype that the writer will give the weights, if it casts them.
  [[nodiscard]] virtual std::optional<FrameworkOutput> for_framework(
      const StateDict& source, const std::string& target, std::optional<DType> cast_to,
      WriteNotes& notes, const Runtime& runtime) const = 0;

  /// `weights`, with a mark on each tensor that their model keeps in float32 when the others are
  /// cast to `dtype`. Returns nothing if there is none. Unless view() made the weights, `configs`
  /// tell their model.
  [[nodiscard]] virtual std::optional<StateDict> mark_float32(const StateDict& weights,
                                                              std::span<const DataFile> configs,
                                                              DType dtype) const = 0;

  /// Whether a file that has the name of a config is one, and not the settings of a job.
  [[nodiscard]] virtual bool describes_a_model(const DataFile& config) const = 0;

  /// A model's config with `dtype` as that of its weights. Null if the file is no model's config,
  /// or needs no change.
  [[nodiscard]] virtual std::shared_ptr<const Readable> config_with_dtype(const Readable& config,
                                                                          DType dtype) const = 0;

  /// The config, the tokenizer and the like for weights that view() made, among which
  /// their own `side_files` win. Empty for any other weights.
  [[nodiscard]] virtual std::vector<DataFile> files_of_model(const StateDict& weights,
                                                             std::span<const DataFile> side_files,
                                                             const Cast& cast) const = 0;

  /// How a whole part fails to fit the config beside it. Empty unless its files are those that a
  /// library loads a model or an adapter from. With `reads_values`, its data must be sound.
  [[nodiscard]] virtual std::vector<Finding> check_fit(const StateDict& stored, bool reads_values,
                                                       const Runtime& runtime) const = 0;

  /// For people: the family and the framework that the keys fit, if they fit any.
  [[nodiscard]] virtual std::optional<std::string> guess_family(
      const StateDict& state_dict) const = 0;
};

struct Registry {
  std::vector<std::unique_ptr<const Format>> formats;
  std::unique_ptr<const Models> models;
  std::vector<std::unique_ptr<const Joiner>> joiners = {};

  /// The format of that name; null if there is none.
  [[nodiscard]] const Format* find(std::string_view name) const;

  /// The first format that takes any layout. Weights that have no ranks are resharded to it.
  [[nodiscard]] const Format& default_target() const;

  /// The format with the strongest evidence; null if none has any.
  [[nodiscard]] const Format* best_by(const std::function<Evidence(const Format&)>& evidence) const;

  /// The first format that gives the name this role; null if none does.
  [[nodiscard]] const Format* first_with_role(const std::string& name, FileRole role) const;

  /// Whether a file of this name can be a part by itself, in any format.
  [[nodiscard]] bool names_whole_file(const std::string& name) const {
    return first_with_role(name, FileRole::whole) != nullptr;
  }

  /// Whether any format owns a file of this name; see Format::owns_file().
  [[nodiscard]] bool owns_file(const std::string& name) const;
};

/// The built-in formats, and then those that have been registered.
[[nodiscard]] const Registry& registry();

/// Adds a format whose name is new. No job may be running.
void register_format(std::unique_ptr<const Format> format);

/// The table of formats. It is defined in formats/, since lib/ includes no format.
[[nodiscard]] Registry built_in_registry();

}  // namespace shardkit
