#include "lib/format/agreement.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"
#include "lib/format/entry_roles.hpp"
#include "lib/format/frameworks.hpp"

namespace shardkit {
namespace {

/// The parameter, by its name or its number, that a key of an optimizer's state belongs to. It is
/// empty for other keys.
std::string_view parameter_of_state(std::string_view key) {
  std::string_view rest = parameter_and_slot(key);
  if (rest.empty()) return rest;
  rest.remove_prefix(rest.find('.') + 1);
  return rest.substr(0, rest.find('.') == rest.npos ? 0 : rest.rfind('.'));
}

/// An optimizer's state for a parameter that has no dims has the role of a counter too.
bool is_state_of_parameter(const Entry& entry) {
  return entry.role == EntryRole::optimizer_state ||
         (entry.role == EntryRole::counter && is_floating(entry.dtype));
}

bool is_step_count(const Entry& entry) {
  if (entry.role == EntryRole::per_rank_state || !ends_like_a_counter(entry.key)) {
    return false;
  }
  if (entry.is_tensor && volume(entry.shape) != 1) return false;
  const bool is_of_optimizer = is_state_of_parameter(entry) ||
                               (entry.role != EntryRole::weight && entry.key.ends_with(".step") &&
                                !parameter_of_state(entry.key).empty());
  if (is_of_optimizer) return true;
  // A tensor that lies deeper is some layer's buffer, even if no name says that it is in a model.
  const bool is_nested = entry.is_tensor && std::ranges::count(entry.key, '.') > 1;
  return !is_nested && counts_steps_of_job(entry.key);
}

bool may_be_parameter(const Entry& entry) {
  return entry.role == EntryRole::weight && is_floating(entry.dtype);
}

bool is_split_among_ranks(const Entry& entry) {
  return entry.traits().split_dim || entry.chunks().size() > 1;
}

/// Whether the key says that each rank may have another tensor under it, as under expert
/// parallelism. Copies of a shard are true replicas, whatever they are called.
bool is_named_rank_local(const Entry& entry) {
  return !is_split_among_ranks(entry) &&
         frameworks().has_word(WordList::rank_local, Name(entry.key));
}

/// A key of an optimizer's state without its last name, which all state of one parameter shares.
std::string_view owner_of_state(std::string_view key) { return key.substr(0, key.rfind('.')); }

/// Tells a model's parameters from its buffers, by what else the state dict holds.
class ParameterFinder {
 public:
  explicit ParameterFinder(std::span<const Entry> entries) {
    for (const Entry& entry : entries) {
      if (may_be_parameter(entry)) {
        ++weights_by_shape_[entry.shape];
        has_split_weights_ = has_split_weights_ || is_split_among_ranks(entry);
        if (is_split_among_ranks(entry) || ends_like_a_parameter(entry.key)) {
          widen_model(entry.key);
        }
        if (!entry.replicas().empty() && is_named_rank_local(entry)) {
          local_shapes_.insert(entry.shape);
        }
      } else if (is_state_of_parameter(entry) && !is_step_count(entry)) {
        add_state(entry);
      }
    }
    for (const Entry& entry : entries) {
      if (is_state_of_parameter(entry) && local_shapes_.contains(entry.shape) &&
          !is_split_among_ranks(entry) &&
          std::ranges::all_of(parameter_of_state(entry.key), is_digit)) {
        local_states_.insert(owner_of_state(entry.key));
      }
    }
  }

  /// State that is kept by number counts as a rank's own if it has the shape of such a parameter.
  [[nodiscard]] bool is_rank_local(const Entry& entry) const {
    return is_named_rank_local(entry) || local_states_.contains(owner_of_state(entry.key));
  }

  [[nodiscard]] bool is_parameter(const Entry& entry) const {
    if (!may_be_parameter(entry)) return false;
    // Sharding leaves buffers whole.
    if (is_split_among_ranks(entry)) return true;
    // A loss or an output that was not detached requires a gradient too, but lies beside the model.
    const bool is_in_model = model_ && !model_->empty() && entry.key.starts_with(*model_);
    if (entry.traits().requires_grad && is_in_model && !entry.shape.empty()) return true;
    if (has_named_state(entry) || has_numbered_state(entry)) return true;
    return !has_split_weights_ && named_.empty() && ends_like_a_parameter(entry.key);
  }

 private:
  void widen_model(std::string_view key) {
    if (model_) key = key.substr(0, std::ranges::mismatch(key, *model_).in1 - key.begin());
    model_ = key.substr(0, key.rfind('.') + 1);
  }

  void add_state(const Entry& state) {
    const std::string_view parameter = parameter_of_state(state.key);
    if (parameter.empty()) return;
    if (!std::ranges::all_of(parameter, is_digit)) {
      named_.emplace(parameter, state.shape);
    } else if (!state.traits().joined_from_ranks) {
      numbered_by_shape_[state.shape].insert(parameter);
    }
  }

  /// The optimizer's name for a parameter lacks the prefix that the model is stored under.
  [[nodiscard]] bool has_named_state(const Entry& entry) const {
    for (std::string_view name = entry.key;; name.remove_prefix(name.find('.') + 1)) {
      if (named_.contains({name, entry.shape})) return true;
      if (name.find('.') == name.npos) return false;
    }
  }

  /// State that is kept by number shows only how many parameters have each shape. If that is all
  /// the tensors of the shape, then none of them is a buffer.
  [[nodiscard]] bool has_numbered_state(const Entry& entry) const {
    const auto states = numbered_by_shape_.find(entry.shape);
    return states != numbered_by_shape_.end() &&
           states->second.size() >= weights_by_shape_.at(entry.shape);
  }

  std::set<std::pair<std::string_view, Shape>> named_;
  std::map<Shape, std::set<std::string_view>> numbered_by_shape_;
  std::map<Shape, size_t> weights_by_shape_;
  /// What the keys of all evident parameters start with, up to a dot.
  std::optional<std::string_view> model_;
  std::set<Shape> local_shapes_;
  std::set<std::string_view> local_states_;  ///< As owner_of_state() gives them.
  bool has_split_weights_ = false;
};

}  // namespace

bool counts_steps_of_job(std::string_view key) {
  if (!ends_like_a_counter(key)) return false;
  const Name owner(key.substr(0, key.size() - last_name_of(key).size()));
  return !frameworks().has_word(WordList::own_counters, owner);
}

void mark_agreements(StateDict& state_dict) {
  // Few state dicts have replicas, and the others need not pay for the finder.
  std::optional<ParameterFinder> finder;
  state_dict.mark_agreements([&](const Entry& entry) {
    if (entry.unusable()) return Agreement::none;
    if (entry.agreement == Agreement::drifting) return entry.agreement;
    const bool counts_steps = entry.shape.size() <= 1 && is_step_count(entry);
    if (entry.replicas().empty()) return counts_steps ? Agreement::counter : Agreement::none;
    if (!finder) finder.emplace(state_dict.entries());
    if (finder->is_rank_local(entry)) return Agreement::none;
    if (counts_steps) return Agreement::counter;
    const bool is_trained = is_state_of_parameter(entry) || finder->is_parameter(entry);
    return is_trained ? Agreement::parameter : Agreement::none;
  });
}

}  // namespace shardkit
