#include "formats/models/weights.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <set>
#include <unordered_map>
#include <utility>

#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"
#include "lib/format/training_state.hpp"

namespace shardkit::models {
namespace {

bool is_wrapper(const std::string& step) {
  return step == "_orig_mod" || step == "_fsdp_wrapped_module" ||
         step == "_checkpoint_wrapped_module";
}

std::string without_wrappers(const std::string& key) {
  std::vector<std::string> steps = split(key, '.');
  std::erase_if(steps, is_wrapper);
  return join(steps, ".");
}

/// The prefix of the dict that holds the entry; nothing if no nesting is known.
std::optional<std::string> dict_of(const Entry& entry) {
  const NestingPath path = entry.unpack_path();
  if (path.empty()) return std::nullopt;
  const std::string parent = without_wrappers(join_path({path.begin(), path.end() - 1}));
  return parent.empty() ? "" : parent + ".";
}

/// The prefixes under which the most names are found.
std::vector<std::string> best_prefixes(std::span<const Weight> weights,
                                       const std::function<bool(std::string_view)>& is_known) {
  std::map<std::string_view, size_t> counts;
  size_t most = 0;
  for (const Weight& weight : weights) {
    const std::string_view name = weight.name;
    for (size_t start = 0; start < name.size();
         start = std::min(name.find('.', start), name.size()) + 1) {
      if (!is_known(name.substr(start))) continue;
      most = std::max(most, ++counts[name.substr(0, start)]);
    }
  }
  std::vector<std::string> best;
  for (const auto& [prefix, count] : counts) {
    if (count == most) best.emplace_back(prefix);
  }
  return best;
}

/// The weights among `others` that belong to the model under `prefix`. They are sought in the
/// model's whole `dict`, since a head may lie outside the prefix. Where no nesting is known, only
/// the prefixes of the model's `copies` are ruled out.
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
    const std::string own_dict = dict_of(*weight.entry).value_or("");
    return !is_counter && (own_dict.empty() || own_dict == dict);
  };
  std::vector<Weight> extras;
  for (const Weight* weight : others) {
    if (!belongs(*weight)) continue;
    const size_t cut = weight->name.starts_with(prefix) ? prefix.size() : container.size();
    extras.push_back({weight->name.substr(cut), weight->entry});
  }
  return extras;
}

/// A series stands for all keys that differ only in numbers, and has "#" for each number or axis.
using SeriesSet = std::set<std::string>;

std::string series_of(std::vector<std::string> steps) {
  for (std::string& step : steps) {
    const bool is_number = !step.empty() && std::ranges::all_of(step, is_digit);
    if (is_number || step.starts_with('{')) step = "#";
  }
  return join(steps, ".");
}

/// The series that one dialect of one family stores.
struct Signature {
  std::string title;
  SeriesSet series;
};

/// What a condition says of the model is not known here, so it is tried both ways.
bool may_apply(const Rule& rule, const Dialect& dialect) {
  if (!rule.condition) return true;
  const auto holds_if = [&](bool unknown_value) {
    return is_true(rule.condition->evaluate([&](const std::string& name) {
      return name == "dialect" ? Json(dialect.name) : Json(unknown_value);
    }));
  };
  return holds_if(/*unknown_value=*/true) || holds_if(/*unknown_value=*/false);
}

Signature signature_of(const Mapping& family, const Framework& framework, const Dialect& dialect) {
  Signature signature{
      .title = fmt::format("{}, as {}:{} saves it", family.family, framework.name, dialect.name)};
  for (const Rule& rule : framework.rules) {
    if (!may_apply(rule, dialect)) continue;
    for (const TensorPattern& tensor : rule.stored) {
      signature.series.insert(series_of(unstack(tensor.key, dialect).first.steps));
    }
    for (const KeyPattern& key : rule.also) {
      signature.series.insert(series_of(unstack(key, dialect).first.steps));
    }
  }
  return signature;
}

/// The smallest signatures come first, since a family with more rules also fits the keys of one
/// with fewer.
const std::vector<Signature>& signatures() {
  static const std::vector<Signature> all = [] {
    std::vector<Signature> made;
    for (const Mapping& family : built_in_families()) {
      for (const Framework& framework : family.frameworks) {
        const bool is_refused = std::ranges::any_of(framework.checks, [](const Check& check) {
          return check.refusal && !check.condition && check.refusal->names().empty();
        });
        if (framework.keeps_the_rest || is_refused) continue;
        for (const Dialect& dialect : framework.dialects) {
          made.push_back(signature_of(family, framework, dialect));
        }
      }
    }
    std::ranges::stable_sort(made, {}, [](const Signature& one) { return one.series.size(); });
    return made;
  }();
  return all;
}

/// Fewer series than this, such as an embedding and a head alone, tell nothing.
constexpr size_t kLeastSeries = 6;

SeriesSet series_in(const StateDict& state_dict) {
  SeriesSet series;
  for (const Weight& weight : possible_weights(state_dict)) {
    if (!weight.entry->shape.empty()) series.insert(series_of(split(weight.name, '.')));
  }
  return series;
}

}  // namespace

bool is_cache(const Entry& tensor) {
  constexpr std::array kEnds = {".rotary_emb.inv_freq", ".embeddings.position_ids", ".masked_bias",
                                ".freqs_cis", ".tokens_per_expert"};
  const std::string dotted = "." + tensor.key;
  // GPT-2 keeps its causal mask, of four dims, under a name that a parameter may have too.
  if (dotted.ends_with(".attn.bias")) return tensor.shape.size() == 4;
  return std::ranges::any_of(kEnds, [&](const char* end) { return dotted.ends_with(end); });
}

bool names_primary_copy(const std::string& key) {
  constexpr std::array kWords = {"ema", "ref", "reference", "teacher", "averaged"};
  std::string words = lower_case(key);
  std::ranges::replace(words, '_', '.');
  return std::ranges::none_of(split(words, '.'), [&](const std::string& word) {
    return std::ranges::count(kWords, word) > 0;
  });
}

std::vector<Weight> possible_weights(const StateDict& state_dict,
                                     const std::function<bool(std::string_view)>& is_loaded) {
  TrainingState state;
  std::vector<Weight> weights;
  for (const Entry& entry : state_dict.entries()) {
    if (!entry.is_tensor || state.has(entry)) continue;
    Weight weight{without_wrappers(entry.key), &entry};
    if (is_cache(entry) && (!is_loaded || best_prefixes({&weight, 1}, is_loaded).empty())) continue;
    weights.push_back(std::move(weight));
  }
  return weights;
}

std::vector<Weight> weights_of(const StateDict& model) {
  std::vector<Weight> weights;
  for (const Entry& entry : model.entries()) weights.push_back({entry.key, &entry});
  return weights;
}

std::set<const Entry*> used_entries(const Fit& fit) {
  std::set<const Entry*> used;
  for (const std::vector<const Entry*>& found : fit.found) used.insert(found.begin(), found.end());
  return used;
}

Fit fit_weights(std::span<const Weight> weights, std::span<const NamedTensor> wanted) {
  std::unordered_map<std::string_view, size_t> positions;
  for (size_t i = 0; i < wanted.size(); ++i) {
    for (const std::string& name : wanted[i].names) positions.emplace(name, i);
  }
  Fit fit{.found = std::vector<std::vector<const Entry*>>(wanted.size())};
  std::vector<std::string> copies =
      best_prefixes(weights, [&](std::string_view name) { return positions.contains(name); });
  const auto own_count = std::ranges::count_if(copies, names_primary_copy);
  if (copies.size() > 1 && own_count != 1) fit.ambiguous_prefixes = copies;
  std::stable_partition(copies.begin(), copies.end(), names_primary_copy);
  if (!copies.empty()) {
    fit.prefix = copies[0];
    copies.erase(copies.begin());
  }
  const std::string& prefix = fit.prefix;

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
    if (fit.found[i].empty() && !wanted[i].has_no_counterpart) {
      fit.missing.push_back(wanted[i].names[0]);
    }
  }

  if (first != nullptr) fit.extra = extras_among(others, prefix, dict_of(*first), copies);
  return fit;
}

std::vector<Weight> weights_with_known_names(
    std::span<const Weight> weights, const std::function<bool(std::string_view)>& is_known) {
  const std::vector<std::string> prefixes = best_prefixes(weights, is_known);
  std::vector<Weight> known;
  for (const Weight& weight : weights) {
    if (prefixes.empty() || !weight.name.starts_with(prefixes[0])) continue;
    std::string name = weight.name.substr(prefixes[0].size());
    if (is_known(name)) known.push_back({std::move(name), weight.entry});
  }
  return known;
}

std::vector<NamedTensor> as_tensors(std::span<const Weight> weights) {
  std::vector<NamedTensor> tensors;
  for (const Weight& weight : weights) tensors.push_back({{weight.name}, weight.entry->shape});
  return tensors;
}

std::vector<NamedTensor> tensors_of_largest_dict(std::span<const Weight> weights) {
  std::map<std::string, int64_t> bytes_by_dict;
  for (const Weight& weight : weights) {
    bytes_by_dict[dict_of(*weight.entry).value_or("")] += weight.entry->tensor_bytes();
  }
  if (bytes_by_dict.empty()) return {};
  // The model is preferred to a copy of it, and then the larger dict to the smaller.
  const auto preference = [](const auto& dict) {
    return std::pair(names_primary_copy(dict.first), dict.second);
  };
  std::string prefix = std::ranges::max_element(bytes_by_dict, {}, preference)->first;
  std::vector<const Weight*> inside;
  for (const Weight& weight : weights) {
    if (dict_of(*weight.entry).value_or("") == prefix) inside.push_back(&weight);
  }
  // A module of the model may be called as a copy is, but it is only a small part of the model.
  const auto is_of_copy = [](const Weight* one) { return !names_primary_copy(one->name); };
  const auto in_copies = std::ranges::count_if(inside, is_of_copy);
  if (3 * in_copies > std::ssize(inside) && in_copies < std::ssize(inside)) {
    std::erase_if(inside, is_of_copy);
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

std::optional<std::string> guess_family(const StateDict& state_dict) {
  // Most state dicts are ruled out here, without parsing the mappings or splitting every key.
  const bool may_fit = std::ranges::any_of(state_dict.entries(), [](const Entry& entry) {
    return entry.key.starts_with("layers.") || entry.key.starts_with("decoder.layers.");
  });
  if (!may_fit) return std::nullopt;
  const SeriesSet series = series_in(state_dict);
  if (series.size() < kLeastSeries) return std::nullopt;
  for (const Signature& signature : signatures()) {
    if (std::ranges::includes(signature.series, series)) return signature.title;
  }
  return std::nullopt;
}

bool has_framework_names(const StateDict& state_dict) {
  const SeriesSet series = series_in(state_dict);
  return std::ranges::any_of(signatures(), [&](const Signature& signature) {
    const auto is_known = [&](const std::string& one) { return signature.series.contains(one); };
    return std::cmp_greater_equal(std::ranges::count_if(series, is_known), kLeastSeries);
  });
}

}  // namespace shardkit::models
