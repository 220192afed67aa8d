#include "lib/verdict/shape_conflicts.hpp"

#include <algorithm>
#include <map>
#include <numeric>

#include "lib/base/keys.hpp"
#include "lib/base/limits.hpp"
#include "lib/base/text.hpp"
#include "lib/verdict/named_state.hpp"
#include "lib/verdict/selection.hpp"

namespace shardkit {
namespace {

using KeptPart = ShapeConflicts::KeptPart;

/// Among more optimizers than this in a part, or more models for one, a pairing would be a guess.
constexpr size_t kMostPairings = 16;

/// A weight that is smaller than its state on one dim, and like it on the others.
struct ShortWeight {
  const Entry* weight = nullptr;
  const Entry* state = nullptr;
  size_t dim = 0;
  size_t parameter = 0;  ///< Its position in the optimizer.

  [[nodiscard]] int64_t has() const { return weight->shape[dim]; }
  [[nodiscard]] int64_t needs() const { return state->shape[dim]; }
};

/// One model, held against one optimizer.
struct Pairing {
  const KeptPart* of_weights = nullptr;
  const KeptPart* of_state = nullptr;
  size_t optimizer = 0;
  int64_t compared = 0;
  std::vector<ShortWeight> short_weights;
  /// Some state has another form than its weight: it is factored, projected, blocked or flat.
  bool has_other_forms = false;
  /// Some state exceeds its weight on several dims, which no lost rank explains.
  bool is_of_another_model = false;
};

bool has_inferred_shapes(const KeptPart& part) {
  return part.view.stored->origin().has_inferred_shapes;
}

/// Whether the weight ends where one rank's share of the whole tensor would. `is_sharded` says that
/// even a weight of one chunk is known to be a rank's share.
bool ends_between_ranks(const ShortWeight& found, bool is_sharded) {
  const BoxList& of_state = found.state->boxes();
  for (size_t i = 0; i < of_state.size(); ++i) {
    if (!of_state[i].empty() && of_state[i].begin(found.dim) == found.has()) return true;
  }
  // The state may be cut in another way. Ranks have equal shares, but for the last.
  const BoxList& boxes = found.weight->boxes();
  int64_t share = 0;
  for (size_t i = 0; i < boxes.size(); ++i) {
    if (!boxes[i].empty()) share = std::max(share, boxes[i].size(found.dim));
  }
  const bool is_cut_there = share < found.has() || (is_sharded && boxes.size() == 1);
  return share > 0 && is_cut_there && found.has() % share == 0 &&
         ceil_div(found.needs(), ceil_div(found.needs(), share)) == share;
}

/// Whether the state's sizes may be the weights', rounded up a little to some common multiple.
bool may_be_padding(std::span<const ShortWeight> short_weights) {
  int64_t multiple = 0;
  for (const ShortWeight& found : short_weights) multiple = std::gcd(multiple, found.needs());
  return std::ranges::all_of(short_weights, [&](const ShortWeight& found) {
    const int64_t added = found.needs() - found.has();
    return added < multiple &&
           (4 * added < found.needs() || added < std::ssize(found.state->chunks()));
  });
}

/// Whether weights of several sizes have state of one size, which is then the rank of a projection.
/// Lost ranks take as much from one weight as from another of its size.
bool is_projected(std::span<const ShortWeight> short_weights) {
  const ShortWeight& first = short_weights[0];
  return std::ranges::count(short_weights, first.needs(), &ShortWeight::needs) ==
             std::ssize(short_weights) &&
         std::ranges::count(short_weights, first.has(), &ShortWeight::has) <
             std::ssize(short_weights);
}

class ShapeComparison {
 public:
  ShapeComparison(std::span<const KeptPart> parts, bool has_unseen_weights)
      : parts_(parts), has_unseen_weights_(has_unseen_weights) {
    for (const KeptPart& part : parts) {
      is_confirmed_.emplace_back(part.view.stored->entries().size());
    }
  }

  /// Returns false if the part has too many optimizers.
  bool add_optimizers_of(const KeptPart& of_state) {
    const auto optimizers = list_named_state(*of_state.view.stored);
    if (optimizers.size() > kMostPairings) return false;
    for (const std::vector<NamedState>& optimizer : optimizers) {
      has_its_weight_.emplace_back(optimizer.size());
      for (const KeptPart& of_weights : parts_) {
        if (!of_weights.has_weights) continue;
        const auto namings = find_namings(optimizer, *of_weights.view.stored, kMostPairings);
        has_unseen_weights_ = has_unseen_weights_ || namings.size() == kMostPairings;
        for (const Naming& naming : namings) pair_up(of_weights, of_state, optimizer, naming);
      }
    }
    return true;
  }

  void report(Findings& findings) {
    for (Pairing& pairing : pairings_) {
      // Models may have equal names, so a weight that fits one optimizer is none of another's.
      std::erase_if(pairing.short_weights, [&](const ShortWeight& found) {
        return is_confirmed(*pairing.of_weights, *found.weight);
      });
    }
    std::erase_if(pairings_, [](const Pairing& pairing) {
      return pairing.is_of_another_model || pairing.short_weights.empty();
    });
    for (const KeptPart& part : parts_) {
      std::optional<Finding> gravest;
      for (const Pairing& pairing : pairings_) {
        if (pairing.of_weights != &part || (gravest && gravest->severity == Severity::error)) {
          continue;
        }
        const std::optional<Severity> severity = judge(pairing);
        if (!severity) continue;
        if (std::optional<Finding> finding = describe(pairing, *severity)) gravest = finding;
      }
      if (gravest) findings.add(std::move(*gravest));
    }
  }

 private:
  std::vector<bool>::reference is_confirmed(const KeptPart& part, const Entry& weight) {
    return is_confirmed_[&part - parts_.data()][part.view.stored->position_of(weight)];
  }

  void pair_up(const KeptPart& of_weights, const KeptPart& of_state,
               std::span<const NamedState> optimizer, const Naming& naming) {
    Pairing pairing{&of_weights, &of_state, has_its_weight_.size() - 1};
    for (size_t parameter = 0; parameter < optimizer.size(); ++parameter) {
      const Entry* weight = naming.find(*of_weights.view.stored, optimizer[parameter].name);
      // A vector may be a flat parameter, of which the weights and the state hold other shares.
      if (weight == nullptr || (weight->shape.size() < 2 && !has_inferred_shapes(of_weights))) {
        continue;
      }
      ++pairing.compared;
      const std::vector<const Entry*>& tensors = optimizer[parameter].tensors;
      const auto fits = [&](const Entry* state) { return state->shape == weight->shape; };
      if (std::ranges::any_of(tensors, fits)) {
        is_confirmed(of_weights, *weight) = true;
        has_its_weight_.back()[parameter] = true;
      } else {
        note_difference({.weight = weight, .parameter = parameter}, tensors, pairing);
      }
    }
    pairings_.push_back(std::move(pairing));
  }

  static void note_difference(ShortWeight found, std::span<const Entry* const> tensors,
                              Pairing& pairing) {
    const Shape& shape = found.weight->shape;
    // Tensors that differ among themselves are factors or preconditioners, and state no shape.
    bool agree = true;
    for (const Entry* state : tensors) {
      if (state->shape.size() != shape.size() || volume(state->shape) == 1) continue;
      agree = agree && (found.state == nullptr || found.state->shape == state->shape);
      found.state = state;
    }
    int larger = 0;
    int smaller = 0;
    for (size_t dim = 0; agree && found.state != nullptr && dim < shape.size(); ++dim) {
      if (found.state->shape[dim] < shape[dim]) ++smaller;
      if (found.state->shape[dim] <= shape[dim]) continue;
      ++larger;
      found.dim = dim;
    }
    if (larger == 1 && smaller == 0) {
      pairing.short_weights.push_back(found);
    } else if (larger > 1) {
      pairing.is_of_another_model = true;
    } else {
      pairing.has_other_forms = true;
    }
  }

  /// Returns nothing if a sound step may have such a pairing.
  [[nodiscard]] std::optional<Severity> judge(const Pairing& pairing) const {
    const std::vector<ShortWeight>& short_weights = pairing.short_weights;
    if (is_projected(short_weights)) return std::nullopt;
    const bool fits_other_weights =
        has_unseen_weights_ || std::ranges::any_of(short_weights, [&](const ShortWeight& found) {
          return has_its_weight_[pairing.optimizer][found.parameter];
        });
    const bool ends_at_ranks = std::ranges::all_of(short_weights, [&](const ShortWeight& found) {
      return ends_between_ranks(found, has_inferred_shapes(*pairing.of_weights));
    });
    // A rank has a share of most weights, while a head or a vocabulary may differ by itself.
    const bool lacks_ranks = ends_at_ranks && 2 * std::ssize(short_weights) > pairing.compared;
    const bool is_padded = may_be_padding(short_weights);

    if (has_inferred_shapes(*pairing.of_weights)) {
      if (lacks_ranks) {
        const bool is_spare =
            fits_other_weights && pairing.of_weights->part->role == PartRole::further;
        return is_spare ? Severity::warning : Severity::error;
      }
      if (ends_at_ranks && !fits_other_weights && !is_padded && !pairing.has_other_forms) {
        return Severity::error;
      }
    }
    // Several models that are each too small for one optimizer may be its pieces.
    const bool is_piece = std::ranges::count(pairings_, pairing.optimizer, &Pairing::optimizer) > 1;
    if (fits_other_weights || is_piece || pairing.has_other_forms || is_padded) return std::nullopt;
    return lacks_ranks ? Severity::error : Severity::warning;
  }

  /// Returns nothing if the options leave out all of the short weights.
  static std::optional<Finding> describe(const Pairing& pairing, Severity severity) {
    const Selection selection(pairing.of_weights->view);
    std::vector<std::string> keys;
    const ShortWeight* first = nullptr;
    for (const ShortWeight& found : pairing.short_weights) {
      if (!selection.has(*found.weight)) continue;
      if (first == nullptr) {
        first = &found;
      } else {
        keys.push_back(found.weight->key);
      }
    }
    if (first == nullptr) return std::nullopt;
    const bool is_apart = pairing.of_state != pairing.of_weights;
    std::string message =
        fmt::format("its shape is {}, but that of {}{} is {}", format_shape(first->weight->shape),
                    quote(first->state->key),
                    is_apart ? " in " + printable(pairing.of_state->part->label()) : "",
                    format_shape(first->state->shape));
    if (severity == Severity::error) message += ", so the last ranks' shares of it are lost";
    if (!keys.empty()) {
      message += fmt::format("; {} smaller than the optimizer's state too: {}",
                             keys.size() == 1 ? "1 more weight is"
                                              : count_of(std::ssize(keys), "more weight") + " are",
                             summarize_keys(keys));
    }
    const Part& part = *pairing.of_weights->part;
    Finding finding =
        make_finding(Code::shape_conflict, {.key = first->weight->key, .message = message});
    if (part.name != ".") finding.file = part.name;
    return severity == Severity::error ? finding : as_warning(finding);
  }

  std::span<const KeptPart> parts_;
  bool has_unseen_weights_;
  std::vector<Pairing> pairings_;
  /// By part and entry: whether some optimizer has state in the weight's shape.
  std::vector<std::vector<bool>> is_confirmed_;
  /// By optimizer and parameter: whether some model has a weight in the shape of its state.
  std::vector<std::vector<bool>> has_its_weight_;
};

}  // namespace

void ShapeConflicts::add_part(const Part& part, const PartView& view) {
  // A piece or a rank's own file has shapes of its own. A part with a damaged index has a finding.
  if (part.kind != PartKind::ordinary || !view.stored || view.stored->incomplete()) {
    has_unseen_weights_ = has_unseen_weights_ || part.may_hold_weights();
    return;
  }
  const std::span<const Entry> entries = view.stored->entries();
  const KeptPart seen{
      .part = &part,
      .view = view,
      .has_weights = part.may_hold_weights() && std::ranges::any_of(entries, is_trainable),
      .has_named_state = std::ranges::any_of(entries, is_named_state)};
  if (!seen.has_weights && !seen.has_named_state) return;
  kept_.push_back(seen);
  if (kept_.size() <= kMostPartsKeptOpen) return;

  has_unseen_weights_ = true;
  const auto least_needed = std::ranges::min_element(kept_, {}, [](const KeptPart& kept) {
    return std::pair(kept.has_named_state, has_inferred_shapes(kept));
  });
  has_unseen_state_ = has_unseen_state_ || least_needed->has_named_state;
  kept_.erase(least_needed);
}

void ShapeConflicts::report(Findings& findings) const {
  if (has_unseen_state_ || std::ranges::none_of(kept_, &KeptPart::has_weights)) return;
  ShapeComparison comparison(kept_, has_unseen_weights_);
  for (const KeptPart& part : kept_) {
    if (part.has_named_state && !comparison.add_optimizers_of(part)) return;
  }
  comparison.report(findings);
}

}  // namespace shardkit
