/// An open checkpoint: the inventory of a path, and its parts as the options show them.
#pragma once

#include <map>
#include <mutex>

#include "lib/inventory/inventory.hpp"
#include "lib/transform/transforms.hpp"
#include "shardkit/checkpoint.hpp"

namespace shardkit {

/// Parts are read and transformed when they are first asked for, and a few are then kept.
class Checkpoint {
 public:
  /// Throws Error if an option is malformed.
  Checkpoint(Inventory inventory, const OpenOptions& options, Runtime runtime);

  [[nodiscard]] const Inventory& inventory() const { return inventory_; }
  [[nodiscard]] const OpenOptions& options() const { return request_.keys; }
  /// The transforms that the options ask for, to which a writer adds its own.
  [[nodiscard]] const TransformRequest& request() const { return request_; }

  /// The model that the step's pieces are together; null unless a joiner knows them. It is not
  /// among the inventory's parts, and a view of it throws Error if they cannot be joined.
  [[nodiscard]] const Part* joined_part() const;

  /// The part with no transform applied.
  [[nodiscard]] PartView stored(const Part& part) const;
  /// The part as the options show it. Only the weights are seen as a model. Throws Error only if
  /// the options cannot be applied.
  [[nodiscard]] PartView view(const Part& part) const;
  /// The same, but it throws Error too if the part cannot be read.
  [[nodiscard]] PartView readable_view(const Part& part) const;

  /// The parts that may be the one with the weights, or with the keys that the options select.
  /// There are several only if nothing decides among them.
  [[nodiscard]] const std::vector<const Part*>& candidates_for_weights() const;
  /// Null if there are several candidates, or if the one is a piece of a model.
  [[nodiscard]] const Part* find_weights() const;
  /// The joined part, or else that of find_weights(). Throws Error if both are null.
  [[nodiscard]] const Part& weights() const;
  /// The part with the weights if it has the key, and else the one other part that does. If none
  /// does, it is the part with the weights, which can say what it has instead.
  [[nodiscard]] const Part& part_with_key(const std::string& key) const;

 private:
  [[nodiscard]] PartView selected(const Part& part) const;
  [[nodiscard]] bool joined_part_has(const std::string& key) const;
  [[nodiscard]] std::vector<const Part*> narrow_candidates() const;

  Inventory inventory_;
  Runtime runtime_;
  TransformRequest request_;
  Transforms key_transforms_;

  mutable std::recursive_mutex mutex_;
  mutable std::vector<std::pair<const Part*, PartView>> stored_;
  mutable std::vector<std::pair<const Part*, PartView>> selected_;
  mutable std::optional<PartView> model_;
  mutable bool has_sought_pieces_ = false;
  mutable std::optional<Part> joined_part_;
  mutable std::optional<PartView> joined_;
  mutable std::vector<const Part*> candidates_;
  mutable std::map<std::string, const Part*> other_keys_;  ///< Found outside the weights' part.
};

/// open_checkpoint(), with `runtime` in the place of the options' resources. Several checkpoints
/// that share a `store` share its connections.
[[nodiscard]] std::shared_ptr<const Checkpoint> open_checkpoint(
    const std::string& path, const OpenOptions& options, const Runtime& runtime,
    std::shared_ptr<const Store> store = nullptr);

/// The message of a job that needs a part whose view has only a refusal.
[[nodiscard]] std::string cannot_read(const Part& part, const PartView& view);

/// Throws Error if any of the parts is a model-parallel piece.
void refuse_pieces(const Checkpoint& checkpoint, std::span<const Part* const> parts);

/// What every job's user should know of a part: about the options, and about its version.
void warn_of_opening(const PartView& view, UnmatchedInAll& unmatched, Findings& warnings);

/// Collective. As make_runtime(), for a job that reads `source`.
[[nodiscard]] Runtime runtime_for(const Checkpoint& source, const Resources& resources, Team* team);

}  // namespace shardkit
