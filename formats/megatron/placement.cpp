#include "formats/megatron/placement.hpp"

#include <algorithm>
#include <ranges>

#include "formats/megatron/parameters.hpp"
#include "lib/base/text.hpp"
#include "lib/numeric/dtype.hpp"

namespace shardkit::megatron {
namespace {

/// One model-parallel rank of one optimizer.
struct Holder {
  size_t optimizer = 0;
  int64_t number = 0;
  int64_t tp_rank = 0;
  int64_t tp = 1;
  int64_t ep_rank = 0;
};

/// The chunks of a parameter that a TP rank has, which lie end to end in its bucket. Under TP 2 a
/// gated layer has four: two of its gate, and two of its up projection.
std::vector<uint32_t> chunks_of_rank(const Parameter& parameter, const Holder& holder) {
  const auto count = std::ssize(parameter.chunks);
  if (count == 1) return parameter.chunks;
  if (count != holder.tp && count != 2 * holder.tp) {
    throw_cannot_run("{} is not cut as TP {} cuts it", quote(parameter.weight->key), holder.tp);
  }
  std::vector<uint32_t> chunks;
  for (int64_t i = holder.tp_rank; i < count; i += holder.tp) chunks.push_back(parameter.chunks[i]);
  return chunks;
}

class Placer {
 public:
  Placer(const ModelOrder& model, std::span<const Optimizer> optimizers, const Parallelism& sizes,
         int64_t chunk_count)
      : model_(model),
        optimizers_(optimizers),
        sizes_(sizes),
        budget_(chunk_count * sizes.tp, "the search for the stages") {}

  std::vector<Spot> place() && {
    const int64_t stages = sizes_.pp * sizes_.virtual_pp;
    for (int64_t stage = 0; stage < stages; ++stage) {
      budget_.spend(1);
      const std::vector<Holder> holders = holders_of(stage % sizes_.pp);
      if (sizes_.empty_stages.contains(stage) || buffers_of(holders[0]).empty()) continue;
      place_stage(holders, stage == 0, stage == stages - 1);
    }
    require_all_placed();
    return std::move(spots_);
  }

 private:
  std::vector<Holder> holders_of(int64_t pp_rank) {
    const int64_t of_experts = optimizers_.size() > 1 ? sizes_.ep * sizes_.expert_tp : 0;
    budget_.spend(sizes_.tp + of_experts);
    std::vector<Holder> holders;
    for (int64_t i = 0; i < sizes_.tp; ++i) {
      holders.push_back({0, i + sizes_.tp * pp_rank, i, sizes_.tp});
    }
    for (int64_t i = 0; i < of_experts; ++i) {
      holders.push_back({1, i + of_experts * pp_rank, i % sizes_.expert_tp, sizes_.expert_tp,
                         i / sizes_.expert_tp});
    }
    return holders;
  }

  [[nodiscard]] std::span<const GradientBuffer> buffers_of(const Holder& holder) const {
    const Optimizer& ranks = optimizers_[holder.optimizer];
    const auto rank = ranks.find(holder.number);
    return rank != ranks.end() ? std::span(rank->second.buffers) : std::span<GradientBuffer>();
  }

  [[nodiscard]] bool holds(const Holder& holder, const Parameter& parameter) const {
    const bool is_apart = parameter.expert_count > 0 && optimizers_.size() > 1;
    if (!is_apart || holder.optimizer == 0) return is_apart == (holder.optimizer == 1);
    return parameter.expert * sizes_.ep / parameter.expert_count == holder.ep_rank;
  }

  /// Stages may be uneven, and only one count of layers fills the first rank's next buffer.
  void place_stage(std::span<const Holder> holders, bool is_first, bool is_last) {
    const size_t left = model_.layers.size() - next_layer_;
    for (size_t count = is_last ? left : 0; count <= left; ++count) {
      std::vector<const Parameters*> modules;
      if (is_first) modules.push_back(&model_.first);
      for (size_t i = 0; i < count; ++i) modules.push_back(&model_.layers[next_layer_ + i]);
      if (is_last) modules.push_back(&model_.last);
      if (modules.empty() || !fill(holders[0], modules)) continue;
      for (const Holder& holder : holders.subspan(1)) {
        if (!fill(holder, modules)) throw_misfit(holder);
      }
      next_layer_ += count;
      has_first_ = has_first_ || is_first;
      has_last_ = has_last_ || is_last;
      return;
    }
    throw_misfit(holders[0]);
  }

  /// Fills the holder's next buffers, one for each dtype. Changes nothing if they do not fit.
  bool fill(const Holder& holder, std::span<const Parameters* const> modules) {
    std::vector<std::vector<const Parameter*>> by_dtype;
    for (const Parameters* module : modules) {
      budget_.spend(module->size() / sizes_.ep + 1);
      for (const Parameter& parameter : *module) {
        if (!holds(holder, parameter)) continue;
        auto same = std::ranges::find(by_dtype, parameter.weight->dtype,
                                      [](const auto& list) { return list[0]->weight->dtype; });
        if (same == by_dtype.end()) same = by_dtype.emplace(same);
        same->push_back(&parameter);
      }
    }
    size_t& used = used_buffers_[{holder.optimizer, holder.number}];
    const std::span<const GradientBuffer> buffers = buffers_of(holder).subspan(used);
    const size_t known_spots = spots_.size();
    for (size_t i = 0; i < by_dtype.size(); ++i) {
      if (i < buffers.size() && fill_buffer(buffers[i], by_dtype[i], holder)) continue;
      spots_.resize(known_spots);
      return false;
    }
    used += by_dtype.size();
    return true;
  }

  bool fill_buffer(const GradientBuffer& buffer, std::span<const Parameter* const> parameters,
                   const Holder& holder) {
    if (!buffer.is_of(parameters[0]->weight->dtype)) return false;
    auto bucket = buffer.buckets.begin();
    int64_t at = 0;
    for (size_t i = parameters.size(); i-- > 0;) {
      if (bucket == buffer.buckets.end()) return false;
      const Entry& weight = *parameters[i]->weight;
      const int64_t begin = at;
      for (const uint32_t chunk : chunks_of_rank(*parameters[i], holder)) {
        spots_.push_back({&weight, chunk, &*bucket, at});
        at += volume(weight.boxes()[chunk].sizes());
      }
      const FlatArray& masters = bucket->slots.at(kMasterSlot);
      if (at > bucket->length || !masters.has_edge_at(begin) || !masters.has_edge_at(at)) {
        return false;
      }
      // A bucket that comes before a tied embedding ends with the gap between the two.
      const int64_t aligned = ceil_div(at, kAlignment) * kAlignment;
      const bool is_full = at == bucket->length || aligned == bucket->length;
      if (is_full) ++bucket;
      at = is_full ? 0 : aligned;
    }
    return bucket == buffer.buckets.end();
  }

  void require_all_placed() {
    for (size_t i = 0; i < optimizers_.size(); ++i) {
      for (const auto& [number, rank] : optimizers_[i]) {
        if (used_buffers_[{i, number}] != rank.buffers.size()) throw_misfit({i, number});
      }
    }
    if (!has_first_ || !has_last_) throw_cannot_run("it lacks the buckets of some stage");
  }

  [[noreturn]] void throw_misfit(const Holder& holder) const {
    std::string dtypes;
    for (const GradientBuffer& buffer : buffers_of(holder)) {
      if (dtypes.find(buffer.dtype) == dtypes.npos) dtypes += ", " + buffer.dtype;
    }
    throw_cannot_run(
        "the weights do not fill those of {}dp_group_idx_{}{}, as when some are frozen or in fp8, "
        "or when the index was cut anew",
        holder.optimizer > 0 ? "the experts' " : "", holder.number, printable(dtypes));
  }

  const ModelOrder& model_;
  std::span<const Optimizer> optimizers_;
  const Parallelism& sizes_;
  WorkBudget budget_;
  size_t next_layer_ = 0;
  bool has_first_ = false;
  bool has_last_ = false;
  std::map<std::pair<size_t, int64_t>, size_t> used_buffers_;  ///< By optimizer and rank.
  std::vector<Spot> spots_;
};

}  // namespace

std::vector<Spot> place_weights(std::span<const Entry* const> tensors,
                                std::span<const Optimizer> optimizers, const Json& settings) {
  const Parallelism sizes = parallelism_of(settings);
  int64_t chunk_count = 0;
  for (const Entry* tensor : tensors) chunk_count += std::ssize(tensor->chunks());
  std::optional<std::vector<Spot>> found;
  std::optional<std::string> first_refusal;
  // A config may name layers that the job's own spec did not use, so the other orders are tried
  // too.
  for (const LayerOrder order : layer_orders_for(settings)) {
    std::vector<Spot> spots;
    const std::optional<std::string> refusal = refusal_of([&] {
      const ModelOrder model = order_parameters(tensors, order, sizes.pp > 1);
      spots = Placer(model, optimizers, sizes, chunk_count).place();
    });
    if (refusal) {
      first_refusal = first_refusal.value_or(*refusal);
      continue;
    }
    if (order.is_stated) return spots;
    if (found && *found != spots) {
      throw_cannot_run(
          "the weights fill them in more than one order, and the job's transformer_impl and "
          "moe_grouped_gemm do not say which it had");
    }
    found = std::move(spots);
  }
  if (!found) throw Error(first_refusal.value());
  return std::move(*found);
}

}  // namespace shardkit::megatron
