/// Where from_pretrained puts the tensors of a folder.
#pragma once

#include <map>
#include <set>

#include "formats/models/architecture.hpp"
#include "formats/models/correspondence.hpp"
#include "lib/state_dict/state_dict.hpp"

namespace shardkit::models {

using ShapesByName = std::map<std::string, Shape, std::less<>>;

struct LoadedTensors {
  /// `saved` is in the form of a folder or in that of a model in memory.
  LoadedTensors(std::span<const NamedTensor> saved, const Json& config,
                const Architecture& architecture);

  /// Whether a tensor that the class is not known to have lies in the module of this name.
  [[nodiscard]] bool has_others_in(const std::string& module) const;

  /// The tensors that the class is known to have, under its own names.
  ShapesByName known;
  /// The names of the rest, as the conversion leaves them, in sorted order.
  std::vector<std::string> others;
  /// For each counted list of layers, the numbers that have any tensor.
  std::map<std::string, std::set<int64_t>> layers;
  /// Whether the body's prefix had to be added, as for a model that was saved without its head.
  bool is_body_alone = false;

 private:
  std::string body_;  ///< The body's prefix, with its dot.
};

[[nodiscard]] std::vector<NamedTensor> named_tensors_of(const StateDict& weights);

/// A key without what the wrappers of libraries have put into it.
struct Unwrapped {
  std::string key;
  std::string_view library;  ///< One of those libraries. It is empty if the key had no wrapper.
};

[[nodiscard]] Unwrapped unwrap_key(std::string key);

/// A prefix that keeps tensors from loading.
struct SurplusPrefix {
  std::string text;
  size_t count = 0;  ///< How many tensors would load without it.
};

/// The prefix of `names` whose removal helps the most. Its count is 0 if none helps.
[[nodiscard]] SurplusPrefix find_surplus_prefix(std::span<const std::string> names,
                                                const Architecture& architecture);

}  // namespace shardkit::models
