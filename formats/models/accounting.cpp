#include "formats/models/accounting.hpp"

#include <algorithm>
#include <array>

#include "formats/models/weights.hpp"
#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"
#include "lib/format/entry_roles.hpp"
#include "lib/format/training_state.hpp"
#include "lib/numeric/dtype.hpp"

namespace shardkit::models {
namespace {

/// Beside a model, a scalar is a count or a score, and integers are positions in the data.
bool may_be_trained(const Entry& tensor) {
  if (tensor.role == EntryRole::buffer || tensor.tensor_bytes() == 0) return false;
  return ends_like_a_parameter(tensor.key) || (tensor.role != EntryRole::per_rank_state &&
                                               is_floating(tensor.dtype) && !tensor.shape.empty());
}

/// Megatron pads a vocabulary to a multiple of a power of two, mostly 128, times the number of
/// tensor-parallel ranks. Tokens that were added to a vocabulary end anywhere.
bool is_next_multiple(int64_t stored_rows, int64_t cut_rows) {
  const int64_t power_of_two = stored_rows & -stored_rows;
  const auto fits_ranks = [&](int64_t odd_factor) {
    return stored_rows % odd_factor == 0 && cut_rows < power_of_two * odd_factor;
  };
  return power_of_two > 1 && std::ranges::any_of(std::array{1, 3, 5, 7}, fits_ranks);
}

}  // namespace

void Accounts::leave_out(const Entry& entry, std::string_view reason) {
  if (!left_out_.insert(entry.stored_key()).second) return;
  stored_keys_by_reason_[std::string(reason)].push_back(entry.stored_key());
}

void Accounts::lose(std::span<const Entry* const> entries) {
  for (const Entry* entry : entries) {
    unplaced_.push_back(entry->stored_key());
    leave_out(*entry, "the model has no place for them");
  }
}

void Accounts::list_as_added(std::string reason, std::vector<std::string> keys) const {
  if (!is_for_writer()) return;
  notes_->key_actions.add(FileAction::Kind::create, std::move(reason), std::move(keys));
}

void Accounts::cut_rows(const Entry& entry, const NamedTensor& wanted, bool pads_to_multiples) {
  constexpr int64_t kLongestPadding = int64_t{128} * 8;
  for (const size_t dim : wanted.padded_dims) {
    const int64_t cut = entry.shape[dim] - wanted.shape[dim];
    const bool is_padding =
        cut < kLongestPadding && (!pads_to_multiples || is_next_multiple(entry.shape[dim], cut));
    if (cut == 0 || is_padding) continue;
    cuts_.push_back(fmt::format(
        "{} has {} more than the config says, which padding does not explain; if tokens were "
        "added, the config's vocab_size must count them",
        quote(entry.key), count_of(cut, "row")));
  }
}

void Accounts::sort_the_rest(const StateDict& source, const std::set<const Entry*>& used,
                             const Runtime& runtime) {
  TrainingState state;
  std::vector<const Entry*> objects;
  std::vector<const Entry*> trained;
  for (const Entry& entry : source.entries()) {
    if (used.contains(&entry) || left_out_.contains(entry.stored_key())) continue;
    if (state.has(entry)) {
      leave_out(entry, "they are training state");
    } else if (!names_primary_copy(entry.key)) {
      leave_out(entry, "they are of another copy of the model, which --include can choose");
    } else if (!entry.is_tensor) {
      objects.push_back(&entry);
    } else if (is_cache(entry) || !may_be_trained(entry)) {
      leave_out(entry, "they are no weights of the model");
    } else {
      trained.push_back(&entry);
    }
  }
  if (is_for_writer()) {
    for (const std::string& key : objects_with_weights(source, objects, runtime)) {
      trained.push_back(&source.entry(key));
    }
  }
  lose(trained);
  for (const Entry* object : objects) leave_out(*object, "they are no weights of the model");
}

void Accounts::list_as_mapped(const StateDict& source) const {
  if (!is_for_writer()) return;
  std::vector<std::string> keys;
  for (const Entry& entry : source.entries()) {
    if (!left_out_.contains(entry.stored_key())) keys.push_back(entry.stored_key());
  }
  notes_->key_actions.add(FileAction::Kind::rewrite, "they become the model's weights",
                          std::move(keys));
}

std::vector<std::string> Accounts::describe_losses() const {
  std::vector<std::string> messages = cuts_;
  if (!unplaced_.empty()) {
    messages.push_back("the model has no place for " + summarize_keys(unplaced_) +
                       ", and may compute something else without them");
  }
  return messages;
}

void Accounts::report_to_reader(StateDictBuilder& builder) const {
  if (is_for_writer()) return;
  for (const Finding& finding : findings_) builder.report(finding);
  for (const std::string& message : describe_losses()) {
    builder.report(make_finding(Code::unverified, {.message = message}));
  }
}

void Accounts::report_to_writer() const {
  if (!is_for_writer()) return;
  for (const Finding& finding : findings_) notes_->losses.add(finding);
  for (const std::string& message : describe_losses()) {
    notes_->losses.add(make_finding(Code::unplaced, {.message = message}));
  }
  for (const auto& [reason, keys] : stored_keys_by_reason_) {
    notes_->key_actions.leave_out(reason, keys);
  }
}

}  // namespace shardkit::models
