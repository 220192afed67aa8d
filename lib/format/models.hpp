/// All that the jobs know of model families.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "lib/base/runtime.hpp"
#include "lib/state_dict/state_dict.hpp"
#include "shardkit/checkpoint.hpp"
#include "shardkit/formats.hpp"

namespace shardkit {

/// What a training framework starts from.
struct FrameworkOutput {
  /// It is to be written in the format that takes any layout.
  std::shared_ptr<const StateDict> state_dict;
  std::string folder;           ///< Where that goes: nothing, or a name and a slash.
  std::vector<DataFile> files;  ///< The others, by their paths in the output.
};

class Models {
 public:
  virtual ~Models() = default;

  /// The weights among `selected`, under the names and shapes of the options' model. `stored` is
  /// the checkpoint that they were selected from.
  [[nodiscard]] virtual StateDict view(const StateDict& selected, const StateDict& stored,
                                       const OpenOptions& options,
                                       const Runtime& runtime) const = 0;

  /// The frameworks that a model can be written for.
  [[nodiscard]] virtual std::vector<FormatInfo> targets() const = 0;

  /// Nothing unless `target` names one of those, with or without a colon and a dialect. A source
  /// that view() did not make must lie beside its config, and is dequantized to `dtype`.
  [[nodiscard]] virtual std::optional<FrameworkOutput> for_framework(
      const StateDict& source, const std::string& target, std::optional<DType> dtype,
      const Runtime& runtime) const = 0;

  /// For people: the family and the framework that the keys fit, if they fit any.
  [[nodiscard]] virtual std::optional<std::string> guess_family(
      const StateDict& state_dict) const = 0;
};

}  // namespace shardkit
