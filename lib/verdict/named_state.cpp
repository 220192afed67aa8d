#include "lib/verdict/named_state.hpp"

#include <algorithm>
#include <array>
#include <map>

#include "lib/base/keys.hpp"
#include "lib/format/entry_roles.hpp"

namespace shardkit {
namespace {

/// "head.weight" for "optim.state.head.weight.exp_avg". It is empty if the key has no such form.
std::string_view name_of_parameter(std::string_view key) {
  const std::string_view rest = parameter_and_slot(key);
  const size_t begin = rest.find('.');
  const size_t end = rest.rfind('.');
  return begin == end ? std::string_view() : rest.substr(begin + 1, end - begin - 1);
}

/// The lengths of the prefixes that a wrapper may have added to all of the names, from 0 on.
std::vector<size_t> list_shared_prefixes(std::span<const NamedState> optimizer) {
  std::string_view shared = optimizer[0].name;
  for (const NamedState& state : optimizer) {
    shared = shared.substr(0, std::ranges::mismatch(shared, state.name).in1 - shared.begin());
  }
  std::vector<size_t> lengths{0};
  for (size_t at = 0; at < shared.size(); ++at) {
    if (shared[at] == '.') lengths.push_back(at + 1);
  }
  return lengths;
}

}  // namespace

bool is_named_state(const Entry& entry) {
  return entry.role == EntryRole::optimizer_state && entry.is_tensor && !entry.unusable() &&
         !std::ranges::all_of(name_of_parameter(entry.key), is_digit);
}

bool is_trainable(const Entry& entry) {
  // An empty tensor stands in for a weight that is kept elsewhere.
  return entry.role == EntryRole::weight && is_floating(entry.dtype) && !entry.shape.empty() &&
         entry.tensor_bytes() > 0;
}

std::vector<std::vector<NamedState>> list_named_state(const StateDict& state_dict) {
  struct Optimizer {
    std::vector<NamedState> states;
    PositionIndex by_name;
  };
  std::map<std::string_view, Optimizer> by_prefix;
  for (const Entry& entry : state_dict.entries()) {
    if (!is_named_state(entry)) continue;
    const std::string_view name = name_of_parameter(entry.key);
    Optimizer& optimizer = by_prefix[{entry.key.data(), name.data()}];
    std::vector<NamedState>& states = optimizer.states;
    const size_t position = optimizer.by_name.find_or_add(
        hash_text(name), states.size(), [&](size_t other) { return states[other].name == name; });
    if (position == states.size()) states.push_back({.name = name});
    states[position].tensors.push_back(&entry);
  }
  std::vector<std::vector<NamedState>> optimizers;
  optimizers.reserve(by_prefix.size());
  for (auto& [prefix, optimizer] : by_prefix) optimizers.push_back(std::move(optimizer.states));
  return optimizers;
}

const Entry* Naming::find(const StateDict& weights, std::string_view name) const {
  const Entry* entry = weights.find(std::string(prefix).append(name.substr(dropped_bytes)));
  return entry != nullptr && is_trainable(*entry) ? entry : nullptr;
}

std::vector<Naming> find_namings(std::span<const NamedState> optimizer, const StateDict& weights,
                                 size_t most) {
  // A few names are enough to find the prefixes, and one alone may be that of a tied weight.
  const auto length = [](const NamedState& state) { return state.name.size(); };
  const std::array samples = {std::ranges::max_element(optimizer, {}, length)->name,
                              optimizer.front().name, optimizer.back().name};
  std::vector<Naming> namings;
  for (const size_t dropped : list_shared_prefixes(optimizer)) {
    for (const Entry& entry : weights.entries()) {
      if (entry.role != EntryRole::weight) continue;
      for (const std::string_view sample : samples) {
        const std::string_view name = sample.substr(dropped);
        // Without its module, a name such as "weight" would fit every layer.
        if (!entry.key.ends_with(name) || (dropped > 0 && name.find('.') == std::string::npos)) {
          continue;
        }
        Naming naming{dropped, entry.key.substr(0, entry.key.size() - name.size())};
        if (!naming.prefix.empty() && !naming.prefix.ends_with('.')) continue;
        if (std::ranges::count(namings, naming) == 0) namings.push_back(std::move(naming));
        if (namings.size() == most) return namings;
      }
    }
    // Dropping more of the names would find the same weights again.
    if (!namings.empty()) break;
  }
  return namings;
}

}  // namespace shardkit
