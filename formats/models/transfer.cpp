#include "formats/models/transfer.hpp"

#include <algorithm>
#include <set>

#include "formats/models/misfit_causes.hpp"
#include "formats/models/value_checks.hpp"
#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"
#include "lib/check/index_check.hpp"
#include "lib/transform/computed.hpp"
#include "lib/transform/select.hpp"

namespace shardkit::models {
namespace {

void require_shape(const Entry& entry, const NamedTensor& wanted) {
  Shape unpadded = entry.shape;
  for (const size_t dim : wanted.padded_dims) {
    if (dim < unpadded.size()) unpadded[dim] = std::min(unpadded[dim], wanted.shape[dim]);
  }
  if (unpadded == wanted.shape) return;
  throw_cannot_run(
      "the config disagrees with the checkpoint: {} is {}, and by the model it is {}; {}",
      quote(entry.stored_key()), format_shape(entry.shape), format_shape(wanted.shape),
      cause_of_other_shape(entry.shape, wanted.shape));
}

void require_equal_copies(const StateDict& source, std::span<const Entry* const> copies,
                          const Runtime& runtime) {
  for (const Entry* copy : copies.subspan(1)) {
    if (have_same_bits(source, *copies[0], *copy, runtime)) continue;
    require_undamaged(source, copies, runtime);
    throw_cannot_run(
        "the config disagrees with the checkpoint: by the model {} and {} are one tied weight, and "
        "they differ",
        quote(copies[0]->key), quote(copy->key));
  }
}

/// "qkv.weight[3]" for a layer of a stack.
std::string describe_source(const Move& move) {
  std::set<size_t> moving_dims;
  for (const AxisMap::Step& step : move.from.steps) moving_dims.insert(step.dim);
  const size_t fixed = moving_dims.empty() ? move.from.origin.size() : *moving_dims.begin();
  const std::string& earlier = move.source->traits().made_from;
  return (earlier.empty() ? move.source->stored_key() : earlier) +
         (fixed == 0 ? "" : format_shape(Dims(move.from.origin).first(fixed)));
}

void finish_rearrangement(Rearrangement& tensor) {
  std::vector<std::string> sources;
  tensor.info.dtype = tensor.moves[0].source->dtype;
  for (const Move& move : tensor.moves) {
    sources.push_back(describe_source(move));
    tensor.traits.is_kept_in_float32 |= move.source->traits().is_kept_in_float32;
    if (move.source->dtype == tensor.info.dtype) continue;
    throw_cannot_run("{} and {} differ in dtype, and {} must hold both",
                     quote(tensor.moves[0].source->key), quote(move.source->key),
                     quote(tensor.info.key));
  }
  tensor.traits.made_from = sources.size() == 1 ? sources[0] : summarize_keys(sources);
}

}  // namespace

void transfer(const StateDict& source, const Correspondence& correspondence, const Fit& fit,
              Direction direction, Accounts& accounts, const Runtime& runtime,
              StateDictBuilder& builder) {
  const bool is_to_hf = direction == Direction::to_hf;
  const std::vector<NamedTensor>& from = is_to_hf ? correspondence.stored : correspondence.hf;
  const std::vector<NamedTensor>& to = is_to_hf ? correspondence.hf : correspondence.stored;
  for (size_t i = 0; i < from.size(); ++i) {
    for (const Entry* entry : fit.found[i]) require_shape(*entry, from[i]);
  }
  for (size_t i = 0; i < from.size(); ++i) {
    const std::span<const Entry* const> copies = fit.found[i];
    if (copies.empty()) continue;
    require_equal_copies(source, copies, runtime);
    for (const Entry* copy : copies.subspan(1)) accounts.leave_out(*copy, kTiedCopies);
    if (!from[i].has_no_counterpart) continue;
    if (is_all_zeros(source, *copies[0], runtime)) {
      accounts.leave_out(*copies[0], "they are zeros, which the model does without");
    } else {
      accounts.lose(copies.first(1));
    }
  }

  std::vector<Rearrangement> tensors(to.size());
  std::vector<bool> is_unfilled(to.size());
  for (const Link& link : correspondence.links) {
    const std::vector<const Entry*>& found = fit.found[is_to_hf ? link.stored : link.hf];
    if (found.empty()) {
      is_unfilled[is_to_hf ? link.hf : link.stored] = true;
    } else if (is_to_hf) {
      tensors[link.hf].moves.push_back({found[0], link.sizes, link.in_stored, link.in_hf});
    } else {
      tensors[link.stored].moves.push_back({found[0], link.sizes, link.in_hf, link.in_stored});
    }
  }
  for (size_t i = 0; i < to.size(); ++i) {
    if (is_unfilled[i]) tensors[i].moves.clear();
    tensors[i].info = {.key = to[i].names[0], .shape = to[i].shape};
    tensors[i].traits.stacked_dims = to[i].stacked_dims;
    if (!to[i].shape.empty()) tensors[i].traits.split_dim = 0;
    if (!tensors[i].moves.empty()) finish_rearrangement(tensors[i]);
  }
  std::erase_if(tensors, [](const Rearrangement& tensor) { return tensor.moves.empty(); });
  // Layer by layer is the order in which a loader wants them.
  std::ranges::sort(tensors, natural_less,
                    [](const Rearrangement& one) -> std::string_view { return one.info.key; });
  add_rearranged(source, tensors, runtime, builder);

  for (const NamedTensor& tensor : to) {
    if (tensor.zeros) {
      Entry made =
          zeros(builder, {.key = tensor.names[0], .dtype = *tensor.zeros, .shape = tensor.shape});
      made.set_made_from("zeros");
      builder.add_entry(std::move(made));
    }
    for (size_t i = 1; i < tensor.names.size() && (tensor.zeros || !tensor.has_no_counterpart);
         ++i) {
      Entry copy =
          builder.so_far().entry(tensor.names[0]).copied_to(tensor.names[i], {tensor.names[i]});
      copy.set_path({});
      builder.add_entry(std::move(copy));
    }
  }
}

void require_one_model(const Fit& fit) {
  if (fit.ambiguous_prefixes.empty()) return;
  throw_cannot_run("the model is there under each of {}; choose one with --include",
                   summarize_keys(fit.ambiguous_prefixes));
}

void require_exact_fit(const Fit& fit, const std::string& subject, Accounts& accounts,
                       const std::string& cause) {
  require_one_model(fit);
  std::vector<std::string> faults;
  if (!fit.missing.empty()) faults.push_back("nothing fills " + summarize_keys(fit.missing));
  if (faults.empty() && accounts.is_for_writer()) {
    for (const Weight& weight : fit.extra) accounts.lose({&weight.entry, 1});
  } else if (!fit.extra.empty()) {
    std::vector<std::string> keys;
    for (const Weight& weight : fit.extra) keys.push_back(weight.entry->stored_key());
    faults.push_back(fmt::format("the model has no place for {}, which --exclude can leave out",
                                 summarize_keys(keys)));
  }
  if (!fit.missing.empty() && !cause.empty()) faults.push_back(cause);
  if (!faults.empty()) throw_cannot_run("{}: {}", subject, join(faults, "; "));
}

StateDictBuilder start_mapped_state_dict(const StateDict& source,
                                         std::shared_ptr<const FormatExtras> extras) {
  StateDictBuilder builder = StateDictBuilder::sharing_storage_of(source);
  builder.set_empty_containers({});
  for (const IndexFinding& found : source.findings()) builder.report(found.finding, {});
  Origin& origin = builder.first_origin();
  origin.extras = std::move(extras);
  origin.loads_in_any_layout = false;
  origin.partly_read_files.clear();
  return builder;
}

StateDictBuilder start_with_weights_of(const StateDict& source, const Fit& fit,
                                       const Runtime& runtime) {
  std::set<std::string_view> keys;
  for (const Entry* entry : used_entries(fit)) keys.insert(entry->key);
  for (const Weight& weight : fit.extra) keys.insert(weight.entry->key);
  const StateDict weights =
      select_keys(source, [&](const std::string& key) { return keys.contains(key); });
  check_index(weights, runtime).require_no_errors();
  return start_mapped_state_dict(weights, nullptr);
}

void add_under_their_names(std::span<const Weight> weights, StateDictBuilder& builder) {
  for (const Weight& weight : weights) {
    Entry entry = *weight.entry;
    if (builder.so_far().find(weight.name) == nullptr) entry.rename(weight.name, {weight.name});
    entry.set_path({});
    builder.add_entry(std::move(entry));
  }
}

}  // namespace shardkit::models
