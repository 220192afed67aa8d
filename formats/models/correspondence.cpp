#include "formats/models/correspondence.hpp"

#include <algorithm>
#include <set>
#include <unordered_map>

#include "lib/base/limits.hpp"
#include "lib/base/text.hpp"

namespace shardkit::models {
namespace {

/// This is ten times what the largest models have, and few enough to make in seconds.
constexpr int64_t kMostLinks = 2'000'000;

std::string spell(const KeyPattern& key, const Indexes& indexes) {
  std::vector<std::string> steps = key.steps;
  for (std::string& step : steps) {
    const std::string_view axis = KeyPattern::axis_of(step);
    if (!axis.empty()) step = std::to_string(indexes.find(axis)->second);
  }
  return join(steps, ".");
}

/// A rule's tensor with its sizes filled in.
struct SizedPattern {
  /// Where an axis lies: its first index is at `start` on the step's dim.
  struct Place {
    AxisMap::Step step;
    int64_t start = 0;
  };

  std::vector<KeyPattern> keys;
  NamedTensor tensor;
  std::map<std::string, Place, std::less<>> places;

  [[nodiscard]] TensorCut cut_on(const std::string& axis, int64_t size) const {
    const AxisMap::Step& step = places.at(axis).step;
    return {step.dim, tensor.shape[step.dim] / std::max<int64_t>(size * step.length, 1)};
  }

  /// Places a link in this tensor. `free_axes` are the axes that the link runs along, and `indexes`
  /// fixes the axes that either side has in its key.
  [[nodiscard]] AxisMap map_of(std::span<const std::string> free_axes, const Indexes& indexes,
                               std::span<const std::string> link_axes) const {
    AxisMap map{.origin = Shape(tensor.shape.size())};
    for (const std::string& axis : link_axes) {
      const auto place = places.find(axis);
      if (place == places.end()) continue;
      const auto index = indexes.find(axis);
      const AxisMap::Step& step = place->second.step;
      map.origin[step.dim] +=
          place->second.start + (index != indexes.end() ? index->second * step.length : 0);
    }
    for (const std::string& axis : free_axes) map.steps.push_back(places.at(axis).step);
    return map;
  }
};

/// The tensors of one side, each with the rule that gave it and how much of it links have filled.
class Side {
 public:
  explicit Side(std::vector<NamedTensor>& tensors) : tensors_(tensors) {}

  size_t find_or_add(const SizedPattern& pattern, const Indexes& indexes, const Rule& rule) {
    NamedTensor tensor = pattern.tensor;
    for (const KeyPattern& key : pattern.keys) tensor.names.push_back(spell(key, indexes));
    const auto known = positions_.find(tensor.names[0]);
    if (known != positions_.end() && tensors_[known->second].shape == tensor.shape &&
        tensors_[known->second].names == tensor.names) {
      return known->second;
    }
    for (const std::string& name : tensor.names) {
      const auto [other, is_new] = positions_.emplace(name, tensors_.size());
      if (!is_new) throw_given_twice(name, rule, other->second);
    }
    tensors_.push_back(std::move(tensor));
    filled_.push_back(0);
    rules_.push_back(&rule);
    return tensors_.size() - 1;
  }

  /// Within one rule no element is given twice. Two rules may share only a stack, and then each
  /// must fill other tensors of it.
  void fill(size_t position, const AxisMap& map, int64_t count, const Rule& rule) {
    const NamedTensor& tensor = tensors_[position];
    Shape slot(map.origin.begin(), map.origin.begin() + static_cast<int64_t>(tensor.stacked_dims));
    const auto [owner, is_new] = owners_.try_emplace({position, std::move(slot)}, &rule);
    filled_[position] += count;
    if (owner->second != &rule || filled_[position] > volume(tensor.shape)) {
      throw_given_twice(tensor.names[0], rule, position);
    }
  }

  [[nodiscard]] bool has_holes() const {
    for (size_t i = 0; i < tensors_.size(); ++i) {
      if (!tensors_[i].has_no_counterpart && filled_[i] != volume(tensors_[i].shape)) return true;
    }
    return false;
  }

 private:
  [[noreturn]] void throw_given_twice(const std::string& name, const Rule& rule,
                                      size_t position) const {
    const Rule* other = position < rules_.size() ? rules_[position] : &rule;
    throw_cannot_run("{}: it gives {}, and so does {}", rule.where, quote(name),
                     other == &rule ? "that rule itself once more" : other->where);
  }

  std::vector<NamedTensor>& tensors_;
  std::unordered_map<std::string, size_t> positions_;
  std::vector<int64_t> filled_;
  std::vector<const Rule*> rules_;
  std::map<std::pair<size_t, Shape>, const Rule*> owners_;
};

class RuleExpander {
 public:
  RuleExpander(const Dialect& dialect, Scope& scope, Correspondence& made)
      : dialect_(dialect), scope_(scope), made_(made), stored_(made.stored), hf_(made.hf) {}

  void add(const Rule& rule) {
    if (rule.hf.empty()) {
      add_pair(rule, rule.stored[0], nullptr);
      return;
    }
    for (const TensorPattern& stored : rule.stored) {
      for (const TensorPattern& hf : rule.hf) add_pair(rule, stored, &hf);
    }
  }

  [[nodiscard]] bool has_holes() const { return stored_.has_holes() || hf_.has_holes(); }

 private:
  SizedPattern fill_in(const Rule& rule, const TensorPattern& pattern, const Dialect& dialect,
                       std::span<const KeyPattern> also) {
    auto [key, stacked] = unstack(pattern.key, dialect);
    SizedPattern sized{.keys = {std::move(key)}, .tensor = {.stacked_dims = stacked.size()}};
    for (const KeyPattern& other : also) sized.keys.push_back(unstack(other, dialect).first);
    std::vector<Dim> dims;
    for (const std::string& axis : stacked) dims.push_back({.factors = {{axis}}});
    dims.insert(dims.end(), pattern.dims.begin(), pattern.dims.end());

    Shape factor_sizes;
    for (size_t dim = 0; dim < dims.size(); ++dim) {
      int64_t length = 1;
      for (auto factor = dims[dim].factors.rbegin(); factor != dims[dim].factors.rend(); ++factor) {
        int64_t size = 0;
        for (const std::string& axis : *factor) {
          const int64_t count = std::min(scope_.size_of(axis), limits::kTensorBytes);
          factor_sizes.push_back(size + count);
          if (checked_volume(factor_sizes).value_or(limits::kTensorBytes) >= limits::kTensorBytes) {
            throw_cannot_run("{}: its tensor is past the limit of a size", rule.where);
          }
          factor_sizes.pop_back();
          sized.places[axis] = {{dim, length}, size * length};
          size += count;
        }
        factor_sizes.push_back(std::max<int64_t>(size, 1));
        length *= size;
      }
      sized.tensor.shape.push_back(length);
      if (dims[dim].is_padded) sized.tensor.padded_dims.push_back(dim);
    }
    return sized;
  }

  /// Visits each choice of indexes for the axes in the keys, for which the rule's condition holds.
  void for_each_instance(const Rule& rule, const std::set<std::string>& key_axes,
                         const std::function<void(const Indexes&)>& visit) {
    // A rule for experts has no sizes in a model that has none, so its condition comes first.
    const auto names_index = [&](const std::string& name) {
      return !name.starts_with("config.") && !name.starts_with("args.") && name != "dialect";
    };
    if (rule.condition && std::ranges::none_of(rule.condition->names(), names_index) &&
        !scope_.holds(rule.where, *rule.condition)) {
      return;
    }
    Shape counts;
    for (const std::string& axis : key_axes) counts.push_back(scope_.size_of(axis));
    visited_ += std::min(checked_volume(counts).value_or(kMostLinks), kMostLinks);
    if (visited_ >= kMostLinks) {
      throw_cannot_run("{}: the model has more tensors than the limit of {}", rule.where,
                       format_count(kMostLinks));
    }
    const Box all = whole_box(counts);
    Indexes indexes;
    for (int64_t i = 0; i < volume(counts); ++i) {
      const Shape position = position_in(all, i);
      size_t next = 0;
      for (const std::string& axis : key_axes) indexes[axis] = position[next++];
      if (!rule.condition || scope_.holds(rule.where, *rule.condition, indexes)) visit(indexes);
    }
  }

  void add_pair(const Rule& rule, const TensorPattern& stored, const TensorPattern* hf) {
    std::set<std::string> key_axes;
    for (const std::string& axis : stored.key.axes()) key_axes.insert(axis);
    for (const std::string& axis : (hf != nullptr ? hf : &stored)->key.axes()) {
      key_axes.insert(axis);
    }
    // The side without the sum has just the axes that the two share.
    const std::vector<std::string> link_axes =
        hf == nullptr || rule.stored.size() > 1 ? stored.axes() : hf->axes();
    std::vector<std::string> free_axes = link_axes;
    std::erase_if(free_axes, [&](const std::string& axis) { return key_axes.contains(axis); });

    std::optional<SizedPattern> sized_stored;
    std::optional<SizedPattern> sized_hf;
    for_each_instance(rule, key_axes, [&](const Indexes& indexes) {
      if (!sized_stored) {
        sized_stored = fill_in(rule, stored, dialect_, rule.also);
        sized_stored->tensor.has_no_counterpart = hf == nullptr;
        sized_stored->tensor.zeros = rule.zeros;
        if (!rule.cut.empty()) {
          sized_stored->tensor.cut = sized_stored->cut_on(rule.cut, scope_.size_of(rule.cut));
          sized_stored->tensor.cut->is_optional = rule.may_be_whole;
        }
      }
      Link link{.stored = stored_.find_or_add(*sized_stored, indexes, rule)};
      if (hf == nullptr) return;
      if (!sized_hf) sized_hf = fill_in(rule, *hf, Dialect(), {});
      link.hf = hf_.find_or_add(*sized_hf, indexes, rule);
      for (const std::string& axis : free_axes) link.sizes.push_back(scope_.size_of(axis));
      link.in_stored = sized_stored->map_of(free_axes, indexes, link_axes);
      link.in_hf = sized_hf->map_of(free_axes, indexes, link_axes);
      stored_.fill(link.stored, link.in_stored, volume(link.sizes), rule);
      hf_.fill(link.hf, link.in_hf, volume(link.sizes), rule);
      made_.links.push_back(std::move(link));
    });
  }

  const Dialect& dialect_;
  Scope& scope_;
  Correspondence& made_;
  Side stored_;
  Side hf_;
  int64_t visited_ = 0;
};

}  // namespace

std::pair<KeyPattern, std::vector<std::string>> unstack(const KeyPattern& key,
                                                        const Dialect& dialect) {
  KeyPattern rest;
  std::vector<std::string> stacked;
  for (const std::string& step : key.steps) {
    const std::string axis(KeyPattern::axis_of(step));
    if (!axis.empty() && std::ranges::count(dialect.stacked, axis) > 0) {
      stacked.push_back(axis);
    } else {
      rest.steps.push_back(step);
    }
  }
  return {std::move(rest), std::move(stacked)};
}

void Correspondence::link_unchanged(std::span<const NamedTensor> tensors) {
  std::set<std::string> linked;
  for (const NamedTensor& tensor : hf) linked.insert(tensor.names[0]);
  for (const NamedTensor& tensor : tensors) {
    if (linked.contains(tensor.names[0])) continue;
    AxisMap same{.origin = Shape(tensor.shape.size())};
    for (size_t dim = 0; dim < tensor.shape.size(); ++dim) same.steps.push_back({.dim = dim});
    links.push_back({stored.size(), hf.size(), tensor.shape, same, same});
    stored.push_back(tensor);
    hf.push_back(tensor);
  }
}

Correspondence apply_config(const Framework& framework, const Dialect& dialect, Scope& scope) {
  Correspondence made;
  RuleExpander expander(dialect, scope, made);
  for (const Rule& rule : framework.rules) expander.add(rule);
  made.has_holes = expander.has_holes();
  return made;
}

}  // namespace shardkit::models
