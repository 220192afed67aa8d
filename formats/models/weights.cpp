#include "formats/models/weights.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <unordered_map>

#include "lib/base/text.hpp"

namespace shardkit::models {
namespace {

bool is_wrapper(const std::string& step) {
  return step == "_orig_mod" || step == "_fsdp_wrapped_module" ||
         step == "_checkpoint_wrapped_module";
}

bool is_training_step(const std::string& step) {
  constexpr std::array kStarts = {"optimizer", "optim_", "rng", "exp_avg", "_extra_state"};
  constexpr std::array kWholes = {"optim", "lr_scheduler", "train_state", "dataloader",
                                  "momentum_buffer"};
  return std::ranges::any_of(kStarts, [&](const char* start) { return step.starts_with(start); }) ||
         std::ranges::count(kWholes, step) > 0;
}

/// Some versions of a library save these buffers and others do not, and none loads them.
bool is_cache(const std::string& name) {
  constexpr std::array kEnds = {".rotary_emb.inv_freq", ".embeddings.position_ids",
                                ".attn.bias",           ".masked_bias",
                                ".freqs_cis",           ".tokens_per_expert"};
  const std::string dotted = "." + name;
  return std::ranges::any_of(kEnds, [&](const char* end) { return dotted.ends_with(end); });
}

std::string without_wrappers(const std::string& key) {
  std::vector<std::string> steps = split(key, '.');
  std::erase_if(steps, is_wrapper);
  return join(steps, ".");
}

/// What the names of the items of the entry's own dict start with; nothing if no nesting is known.
std::optional<std::string> dict_of(const Entry& entry) {
  const NestingPath path = entry.unpack_path();
  if (path.empty()) return std::nullopt;
  const std::string parent = without_wrappers(join_path({path.begin(), path.end() - 1}));
  return parent.empty() ? "" : parent + ".";
}

/// Tells a model from a copy of it, such as its moving average.
bool names_the_model(const std::string& prefix) {
  constexpr std::array kWords = {"ema", "ref", "reference", "teacher", "averaged"};
  std::string words = lower_case(prefix);
  std::ranges::replace(words, '_', '.');
  return std::ranges::none_of(split(words, '.'), [&](const std::string& word) {
    return std::ranges::count(kWords, word) > 0;
  });
}

/// The prefixes under which the most names are found.
std::vector<std::string> best_prefixes(std::span<const Weight> weights,
                                       const std::unordered_map<std::string_view, size_t>& names) {
  std::map<std::string_view, size_t> counts;
  size_t most = 0;
  for (const Weight& weight : weights) {
    const std::string_view name = weight.name;
    for (size_t start = 0; start < name.size();
         start = std::min(name.find('.', start), name.size()) + 1) {
      if (!names.contains(name.substr(start))) continue;
      most = std::max(most, ++counts[name.substr(0, start)]);
    }
  }
  std::vector<std::string> best;
  for (const auto& [prefix, count] : counts) {
    if (count == most) best.emplace_back(prefix);
  }
  return best;
}

/// Those of `others` that belong to the model under `prefix`. Its own `dict` bounds it, since a
/// head may lie outside the prefix. Where no nesting is known, only the model's `copies` do.
std::vector<Weight> extras_among(std::span<const Weight* const> others, const std::string& prefix,
                                 const std::optional<std::string>& dict,
                                 std::span<const std::string> copies) {
  const bool has_own_dict = dict && prefix.starts_with(*dict);
  const std::string container = has_own_dict || !dict ? dict.value_or("") : prefix;
  const auto belongs = [&](const Weight& weight) {
    const bool is_in_copy = std::ranges::any_of(copies, [&](const std::string& copy) {
      return !prefix.starts_with(copy) && weight.name.starts_with(copy);
    });
    if (is_in_copy || !weight.name.starts_with(container)) return false;
    if (!container.empty()) return true;
    const bool is_counter = weight.entry->shape.empty();
    return !is_counter && dict_of(*weight.entry).value_or("").empty();
  };
  std::vector<Weight> extras;
  for (const Weight* weight : others) {
    if (!belongs(*weight)) continue;
    const size_t cut = weight->name.starts_with(prefix) ? prefix.size() : container.size();
    extras.push_back({weight->name.substr(cut), weight->entry});
  }
  return extras;
}

}  // namespace

std::vector<Weight> possible_weights(const StateDict& state_dict) {
  std::vector<Weight> weights;
  for (const Entry& entry : state_dict.entries()) {
    if (!entry.is_tensor || std::ranges::any_of(split(entry.key, '.'), is_training_step)) continue;
    std::string name = without_wrappers(entry.key);
    if (!is_cache(name)) weights.push_back({std::move(name), &entry});
  }
  return weights;
}

Fit fit_weights(std::span<const Weight> weights, std::span<const NamedTensor> wanted) {
  std::unordered_map<std::string_view, size_t> positions;
  for (size_t i = 0; i < wanted.size(); ++i) {
    for (const std::string& name : wanted[i].names) positions.emplace(name, i);
  }
  Fit fit{.found = std::vector<std::vector<const Entry*>>(wanted.size())};
  std::vector<std::string> copies = best_prefixes(weights, positions);
  const auto own_count = std::ranges::count_if(copies, names_the_model);
  if (copies.size() > 1 && own_count != 1) fit.rivals = copies;
  std::stable_partition(copies.begin(), copies.end(), names_the_model);
  const std::string prefix = copies.empty() ? "" : copies[0];
  if (!copies.empty()) copies.erase(copies.begin());

  std::vector<const Weight*> others;
  const Entry* first = nullptr;
  for (const Weight& weight : weights) {
    const auto position = weight.name.starts_with(prefix)
                              ? positions.find(std::string_view(weight.name).substr(prefix.size()))
                              : positions.end();
    if (position == positions.end()) {
      others.push_back(&weight);
      continue;
    }
    fit.found[position->second].push_back(weight.entry);
    if (first == nullptr) first = weight.entry;
  }
  for (size_t i = 0; i < wanted.size(); ++i) {
    if (fit.found[i].empty() && !wanted[i].stands_alone) fit.missing.push_back(wanted[i].names[0]);
  }

  if (first != nullptr) fit.extra = extras_among(others, prefix, dict_of(*first), copies);
  return fit;
}

std::vector<NamedTensor> guess_tensors(std::span<const Weight> weights) {
  std::map<std::string, int64_t> bytes_by_dict;
  for (const Weight& weight : weights) {
    bytes_by_dict[dict_of(*weight.entry).value_or("")] += weight.entry->tensor_bytes();
  }
  if (bytes_by_dict.empty()) return {};
  // The model is preferred to a copy of it, and then the larger dict to the smaller.
  const auto preference = [](const auto& dict) {
    return std::pair(names_the_model(dict.first), dict.second);
  };
  std::string prefix = std::ranges::max_element(bytes_by_dict, {}, preference)->first;
  std::vector<const Weight*> inside;
  for (const Weight& weight : weights) {
    if (dict_of(*weight.entry).value_or("") == prefix) inside.push_back(&weight);
  }
  // DistributedDataParallel puts this before every key.
  const std::string wrapped = prefix + "module.";
  if (std::ranges::all_of(inside,
                          [&](const Weight* one) { return one->name.starts_with(wrapped); })) {
    prefix = wrapped;
  }
  std::vector<NamedTensor> tensors;
  for (const Weight* weight : inside) {
    tensors.push_back({.names = {weight->name.substr(std::min(prefix.size(), weight->name.size()))},
                       .shape = weight->entry->shape});
  }
  return tensors;
}

}  // namespace shardkit::models
