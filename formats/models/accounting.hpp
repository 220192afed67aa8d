/// What becomes of each key of a state dict that is seen as a model.
#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "formats/models/correspondence.hpp"
#include "lib/format/registry.hpp"
#include "lib/state_dict/builder.hpp"

namespace shardkit::models {

constexpr std::string_view kTiedCopies = "they are equal to weights that they are tied to";

/// Collects the entries that a mapping leaves out. For a writer they are lines of its plan, and the
/// trained ones are a loss too. Any other job is only warned of the trained ones.
class Accounts {
 public:
  /// `notes` is null unless the model is to be written.
  explicit Accounts(WriteNotes* notes) : notes_(notes) {}

  [[nodiscard]] bool is_for_writer() const { return notes_ != nullptr; }

  /// Leaves out an entry that the model can do without. The first reason for an entry counts.
  void leave_out(const Entry& entry, std::string_view reason);
  /// Leaves out trained weights that the model has no place for.
  void lose(std::span<const Entry* const> entries);
  /// Loses the rows of `entry` beyond the shape that is `wanted`, unless they can be padding. With
  /// `pads_to_multiples`, the framework is known to pad as Megatron does.
  void cut_rows(const Entry& entry, const NamedTensor& wanted, bool pads_to_multiples);

  /// Gives a writer's plan a line for what the output gains.
  void list_as_added(std::string reason, std::vector<std::string> keys) const;

  /// Passes a finding on. One whose code is a loss is only a warning, unless a writer asks.
  void report(Finding finding) { findings_.push_back(std::move(finding)); }

  /// Sorts the entries of `source` that are neither `used` nor left out yet.
  void sort_the_rest(const StateDict& source, const std::set<const Entry*>& used,
                     const Runtime& runtime);

  /// Lists as rewritten all the entries of `source` that were not left out.
  void list_as_mapped(const StateDict& source) const;

  /// Gives a writer its lines and its losses.
  void report_to_writer() const;
  /// Gives any other job its warnings.
  void report_to_reader(StateDictBuilder& builder) const;

 private:
  [[nodiscard]] std::vector<std::string> describe_losses() const;

  WriteNotes* notes_;
  std::set<std::string> left_out_;  ///< By their stored keys.
  std::map<std::string, std::vector<std::string>, std::less<>> stored_keys_by_reason_;
  std::vector<std::string> unplaced_;
  std::vector<std::string> cuts_;  ///< A message for each tensor that loses rows.
  std::vector<Finding> findings_;
};

}  // namespace shardkit::models
