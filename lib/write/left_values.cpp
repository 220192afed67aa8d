#include "lib/write/left_values.hpp"

#include <algorithm>
#include <set>
#include <unordered_set>

#include "lib/base/text.hpp"
#include "lib/format/wrappers.hpp"

namespace shardkit {
namespace {

/// A writer keeps a wrapper by copying its record, so one whose elements it copies is unwrapped.
void account_for_wrappers(PartPlan& part) {
  const Source& source = part.source.value();
  std::vector<std::string> plain;
  std::map<std::string, std::vector<std::string>> unknown;
  for (const CopyItem& item : part.copy.items) {
    if (item.boxes.empty()) continue;
    const std::string& type = source.storage_layout_of(*item.entry).wrapper_type;
    if (type.empty()) continue;
    (is_plain_wrapper(type) ? plain : unknown[type]).push_back(item.entry->stored_key());
  }
  part.view.key_actions.add(FileAction::Kind::rewrite,
                            "its wrapper subclass is known to stand for just the tensor in it",
                            std::move(plain));
  for (const auto& [type, keys] : unknown) {
    part.warnings.warn_of_keys(
        Code::unwrapped,
        fmt::format("the class {} may give its elements another meaning, and the output has only "
                    "the plain tensors in these",
                    printable(type)),
        keys);
  }
}

class KeylessAccount {
 public:
  explicit KeylessAccount(PartPlan& part)
      : part_(part),
        stored_(*part.view.stored),
        writes_(part.rewrite.format->traits().writes.value()),
        is_model_(part.view.is_model),
        can_resume_(writes_.holds_objects && !is_model_) {
    for (const Entry& entry : part.state_dict().entries()) {
      const std::string* original = part.view.edits.original_of(entry);
      written_.insert(original != nullptr ? *original : entry.stored_key());
    }
  }

  void add(const KeylessValue& value) {
    const Entry* entry = stored_.find(value.key);
    if (value.kind == KeylessKind::without_layout || is_carried(value, entry) ||
        !is_selected(value, entry)) {
      return;
    }
    const bool is_of_tensor = entry != nullptr && value.kind != KeylessKind::copy;
    std::string name = value.kind == KeylessKind::attributes || is_of_tensor
                           ? "the attributes of " + value.key
                           : value.key;
    if (value.rank > 0 || value.kind == KeylessKind::copy) {
      name = fmt::format("rank {}'s own {}", value.rank, value.key);
    }
    const char* reason = why_no_loss(value, entry);
    (reason != nullptr ? left_out_[reason] : lost_).insert(std::move(name));
  }

  void report() {
    for (const auto& [reason, names] : left_out_) {
      part_.view.key_actions.leave_out(reason, {names.begin(), names.end()});
    }
    part_.warnings.warn_of_keys(Code::keyless,
                                "these values have no key, and the output has no place for them",
                                std::vector(lost_.begin(), lost_.end()));
  }

 private:
  [[nodiscard]] bool is_carried(const KeylessValue& value, const Entry* entry) const {
    // A writer takes a tensor's attributes from the first rank that has the tensor.
    const bool is_of_later_rank =
        entry != nullptr && !entry->chunks().empty() && entry->chunks()[0].rank != value.rank;
    if (writes_.sharding == Sharding::as_saved) {
      return value.kind != KeylessKind::attributes || !is_of_later_rank;
    }
    const std::vector<NestedFile>& files = stored_.origin().nested_files;
    return writes_.holds_attributes && !is_model_ &&
           std::ranges::count(files, value.file, &NestedFile::name) > 0;
  }

  [[nodiscard]] bool is_selected(const KeylessValue& value, const Entry* entry) const {
    // A model's keys are made anew of the weights.
    if (entry != nullptr && !is_model_) return written_.contains(value.key);
    if (entry != nullptr && entry->role != EntryRole::weight) return false;
    return !part_.view.edits.is_selected || part_.view.edits.is_selected(value.key);
  }

  /// Returns null if the value is a loss.
  [[nodiscard]] const char* why_no_loss(const KeylessValue& value, const Entry* entry) const {
    if (value.kind == KeylessKind::setting) return "a job has this from its own config or code";
    if (value.kind == KeylessKind::attributes) return nullptr;
    if (!can_resume_) return "it only serves to resume, and the output has only the weights";
    const bool is_buffer = entry != nullptr && entry->is_tensor &&
                           (entry->role == EntryRole::buffer || entry->role == EntryRole::weight);
    return is_buffer ? "each rank keeps its own buffers, and rank 0's stand for all" : nullptr;
  }

  PartPlan& part_;
  const StateDict& stored_;
  WriteTraits writes_;
  bool is_model_;
  bool can_resume_;
  std::unordered_set<std::string_view> written_;           ///< The stored keys that the output has.
  std::map<std::string, std::set<std::string>> left_out_;  ///< By the reason.
  std::set<std::string> lost_;
};

}  // namespace

void warn_of_stale_names(PartPlan& part) {
  if (!part.rewrite.format->traits().writes.value().holds_objects) return;
  std::vector<std::string> keys = part.view.edits.stale_names;
  std::erase_if(keys,
                [&](const std::string& key) { return part.state_dict().find(key) == nullptr; });
  part.warnings.warn_of_keys(
      Code::stale_names,
      "--rename gives a parameter a new name in only some of the keys of its weight, its state and "
      "its settings, so the optimizer will not find all that these name",
      keys);
}

void warn_of_optimizer_doubts(PartPlan& part) {
  for (const OptimizerDoubt& doubt : part.view.doubts) {
    const std::unordered_set<std::string_view> doubted(doubt.keys.begin(), doubt.keys.end());
    const auto is_open = [&](const Entry& entry) {
      return doubted.contains(entry.stored_key()) && part.view.edits.new_value_of(entry) == nullptr;
    };
    part.warnings.warn_of_keys(Code::unmapped_optimizer, doubt.reason,
                               keys_where(part.state_dict(), is_open));
  }
}

void account_for_left_values(PartPlan& part) {
  account_for_wrappers(part);
  const std::vector<KeylessValue>& values = part.view.stored->origin().keyless_values;
  if (values.empty()) return;
  KeylessAccount account(part);
  for (const KeylessValue& value : values) account.add(value);
  account.report();
}

}  // namespace shardkit
