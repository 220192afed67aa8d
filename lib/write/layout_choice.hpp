/// From a user's layout options to each part's layout.
#pragma once

#include <functional>
#include <map>

#include "lib/inventory/checkpoint.hpp"
#include "lib/layout/layout_file.hpp"
#include "lib/layout/save_plan.hpp"

namespace shardkit {

/// What the options ask of one part.
struct PartLayout {
  /// The options as the part's format takes them. Where only the ranks can change, --like and
  /// --plan have become a world size, a mesh or a layout file.
  LayoutOptions options;
  /// `options.layout_file` as it was read and parsed; empty and null if there is none.
  std::string layout_text;
  std::shared_ptr<const LayoutFile> layout_file;
  /// The part of --like or --plan that this one is to be laid out as.
  std::shared_ptr<const StateDict> pattern;
  bool is_planned = false;  ///< The pattern is a plan, and so must have just the same keys.

  /// How many pieces flat parameters are cut into. It needs no state dict, since they are padded
  /// before they are laid out.
  [[nodiscard]] int flat_shards(const Format& format, int old_world_size) const;
  [[nodiscard]] Layout lay_out(const StateDict& state_dict, Findings& warnings) const;
  /// For a format that makes its own boxes: throws Error if they are not those of the pattern.
  void require_boxes_of_pattern(const SavePlan& boxes, const Format& format) const;
};

/// Opens what the options name, once for all parts.
class LayoutChoice {
 public:
  /// Throws Error if the options contradict each other, or name what cannot be read.
  LayoutChoice(const LayoutOptions& options, const Inventory& source, const Runtime& runtime);

  /// `stands_for_all` says that the part holds the weights or is the only one written. If no part
  /// of --like or --plan has its name, it then follows the weights there.
  [[nodiscard]] PartLayout of_part(const Part& part, const Format& format,
                                   bool stands_for_all) const;
  /// The number of ranks that the options ask for; nothing if they name no layout.
  [[nodiscard]] std::optional<int> world_size() const;

 private:
  [[nodiscard]] std::shared_ptr<const StateDict> read_pattern(const Part& part) const;

  LayoutOptions options_;
  std::string layout_text_;
  std::shared_ptr<const LayoutFile> layout_file_;
  std::shared_ptr<const Checkpoint> like_;  ///< The checkpoint of --like or --plan.
  std::map<const Part*, const Part*> counterparts_;
  const Runtime& runtime_;
};

/// The plan for a format that takes any layout. Quantized tensors, and those that `is_foreign`,
/// keep their chunks, with a warning.
[[nodiscard]] SavePlan plan_save(const StateDict& state_dict, const Layout& layout,
                                 const LayoutOptions& options, Findings& warnings,
                                 const std::function<bool(const Entry&)>& is_foreign);

}  // namespace shardkit
