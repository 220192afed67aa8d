#include "formats/models/loaded_tensors.hpp"

#include <algorithm>
#include <array>

#include "formats/models/conversion.hpp"
#include "lib/base/text.hpp"

namespace shardkit::models {
namespace {

/// What a library puts into the keys of a module that it wraps.
struct WrapperMark {
  std::string_view text;
  std::string_view library;
  bool is_anywhere = false;  ///< Otherwise a model may have a module of that name further in.
};

constexpr std::array kWrapperMarks = {
    WrapperMark{"base_layer.", "PEFT", true},
    WrapperMark{"base_model.model.", "PEFT"},
    WrapperMark{"_orig_mod.", "torch.compile", true},
    WrapperMark{"_fsdp_wrapped_module.", "FSDP", true},
    WrapperMark{"_checkpoint_wrapped_module.", "activation checkpointing", true},
    WrapperMark{"module.", "DistributedDataParallel or DeepSpeed"},
};

/// The forms of a name that from_pretrained takes for the same, beginning with the name itself.
std::vector<std::string> with_and_without(const std::string& prefix, const std::string& name) {
  std::vector<std::string> forms = {name, prefix + name};
  if (name.starts_with(prefix)) forms.push_back(name.substr(prefix.size()));
  return forms;
}

/// Any name counts, since a quantized layer may have none that we know.
std::set<int64_t> layers_beneath(std::string_view prefix, std::span<const NamedTensor> tensors) {
  std::set<int64_t> numbers;
  for (const NamedTensor& tensor : tensors) {
    std::string_view name = tensor.names[0];
    if (!name.starts_with(prefix)) continue;
    name.remove_prefix(prefix.size());
    if (const auto number = parse_integer(name.substr(0, name.find('.')))) numbers.insert(*number);
  }
  return numbers;
}

template <class Loads>
SurplusPrefix commonest_prefix(std::span<const std::string> names, const Loads& loads) {
  std::map<std::string_view, size_t> counts;
  for (const std::string_view name : names) {
    for (size_t dot = name.find('.'); dot != name.npos; dot = name.find('.', dot + 1)) {
      if (loads(name.substr(dot + 1))) ++counts[name.substr(0, dot + 1)];
    }
  }
  SurplusPrefix best;
  for (const auto& [prefix, count] : counts) {
    if (count > best.count) best = {std::string(prefix), count};
  }
  return best;
}

}  // namespace

LoadedTensors::LoadedTensors(std::span<const NamedTensor> saved, const Json& config,
                             const Architecture& architecture)
    : body_(architecture.body_prefix() + ".") {
  const std::vector<NamedTensor> in_memory = conversion_on_load(config, saved).stored;
  for (const NamedTensor& tensor : in_memory) {
    const std::string& name = tensor.names[0];
    if (std::optional<std::string> own = architecture.loaded_as(name)) {
      known.emplace(std::move(*own), tensor.shape);
    } else {
      others.push_back(name);
    }
  }
  std::ranges::sort(others);
  is_body_alone = std::ranges::any_of(saved, [&](const NamedTensor& tensor) {
    return !known.contains(tensor.names[0]) && known.contains(body_ + tensor.names[0]);
  });
  for (const auto& counted : architecture.layer_counts()) {
    std::set<int64_t> numbers;
    for (const std::string& list : with_and_without(body_, counted.first + ".")) {
      if (numbers.empty()) numbers = layers_beneath(list, in_memory);
    }
    if (!numbers.empty()) layers[counted.first] = std::move(numbers);
  }
}

bool LoadedTensors::has_others_in(const std::string& module) const {
  return std::ranges::any_of(with_and_without(body_, module + "."), [&](const std::string& start) {
    const auto first = std::ranges::lower_bound(others, start);
    return !start.empty() && first != others.end() && first->starts_with(start);
  });
}

std::vector<NamedTensor> named_tensors_of(const StateDict& weights) {
  std::vector<NamedTensor> tensors;
  for (const Entry& entry : weights.entries()) {
    if (entry.is_tensor) tensors.push_back({.names = {entry.key}, .shape = entry.shape});
  }
  return tensors;
}

Unwrapped unwrap_key(std::string key) {
  std::string_view library;
  for (size_t before = 0; before != key.size();) {
    before = key.size();
    for (const WrapperMark& mark : kWrapperMarks) {
      const size_t at = key.find(mark.text);
      if (at == key.npos || (at > 0 && !(mark.is_anywhere && key[at - 1] == '.'))) continue;
      key.erase(at, mark.text.size());
      if (library.empty()) library = mark.library;
    }
  }
  return {std::move(key), library};
}

SurplusPrefix find_surplus_prefix(std::span<const std::string> names,
                                  const Architecture& architecture) {
  const SurplusPrefix exact =
      commonest_prefix(names, [&](std::string_view rest) { return architecture.has_tensor(rest); });
  const SurplusPrefix loose = commonest_prefix(
      names, [&](std::string_view rest) { return architecture.loaded_as(rest).has_value(); });
  return exact.count >= loose.count ? exact : loose;
}

}  // namespace shardkit::models
