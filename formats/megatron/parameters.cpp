#include "formats/megatron/parameters.hpp"

#include <algorithm>
#include <charconv>
#include <map>
#include <set>

#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"
#include "lib/format/frameworks.hpp"

namespace shardkit::megatron {
namespace {

const Json& order_table() {
  static const Json table = parse_json(
      std::ranges::find(built_in_mappings(), "megatron-order", &BuiltInFile::name)->text);
  return table;
}

/// Names that follow each other: once, or once for each expert.
struct Stretch {
  std::vector<std::string> names;
  bool is_of_experts = false;
};

void add_stretches(const Json& list, std::vector<Stretch>& stretches) {
  for (const Json& item : list) {
    Stretch& stretch = stretches.emplace_back(Stretch{.is_of_experts = item.is_array()});
    for (const Json& pattern : item.is_array() ? item : Json::array({item})) {
      std::string name = pattern.get<std::string>();
      if (name.ends_with('*')) {
        name.pop_back();
        stretch.names.push_back(name + "weight");
        name += "bias";
      }
      stretch.names.push_back(std::move(name));
    }
  }
}

const Stretch* stretch_with(std::span<const Stretch> stretches, std::string_view name) {
  const auto found = std::ranges::find_if(
      stretches, [&](const Stretch& one) { return std::ranges::count(one.names, name) > 0; });
  return found != stretches.end() ? &*found : nullptr;
}

/// The parameters of one layer, or those outside the layers, by their names and then by expert.
using Module = std::map<std::string, Parameters, std::less<>>;

/// A framework around Megatron may keep the model under a name of its own, such as "module.".
std::string_view prefix_of_model(std::span<const Entry* const> tensors) {
  const std::string layers = order_table()["layers"].get<std::string>();
  for (const Entry* tensor : tensors) {
    const size_t at = tensor->key.find(layers);
    if (at != std::string::npos) return std::string_view(tensor->key).substr(0, at);
  }
  return {};
}

class ModelSorter {
 public:
  ModelSorter(LayerOrder order, std::string_view prefix) : prefix_(prefix) {
    add_stretches(order_table()["first"], first_);
    add_stretches(order_table()["last"], last_);
    for (const Json& section : (*order.row)["layer"]) {
      add_stretches(order_table()["sections"][section.get<std::string>()], of_layer_);
    }
  }

  /// Returns false if the order does not know the tensor.
  bool add(const Entry& tensor) {
    std::string_view name = tensor.key;
    if (!name.starts_with(prefix_)) return false;
    name.remove_prefix(prefix_.size());
    if (stretch_with(first_, name) != nullptr || stretch_with(last_, name) != nullptr) {
      add_chunks(tensor, name, kOutside, /*is_of_experts=*/false);
      return true;
    }
    const std::string layers = order_table()["layers"].get<std::string>();
    if (!name.starts_with(layers)) return false;
    name.remove_prefix(layers.size());
    uint32_t number = 0;
    const auto [end, error] = std::from_chars(name.begin(), name.end(), number);
    const bool is_numbered = error == std::errc() && end != name.end() && *end == '.';
    if (is_numbered) name.remove_prefix(end - name.begin() + 1);
    const Stretch* stretch = stretch_with(of_layer_, name);
    if (stretch == nullptr) return false;
    add_chunks(tensor, name, is_numbered ? std::optional<int64_t>(number) : std::nullopt,
               stretch->is_of_experts);
    return true;
  }

  ModelOrder finish(bool has_pipeline) && {
    Module& outside = modules_[kOutside];
    for (const auto& tie : order_table()["tied"].items()) {
      const auto original = outside.find(tie.value().get<std::string>());
      if (has_pipeline && original != outside.end()) outside.emplace(tie.key(), original->second);
    }
    ModelOrder model{.first = list(outside, first_), .last = list(outside, last_)};
    modules_.erase(kOutside);
    for (auto& [layer, module] : modules_) {
      if (layer != std::ssize(model.layers)) {
        throw_cannot_run("it has no weights of layer {}", model.layers.size());
      }
      model.layers.push_back(list(module, of_layer_));
    }
    return model;
  }

 private:
  static constexpr int64_t kOutside = -1;

  /// `layer` is absent if the layers are stacked on the first dim. Experts are stacked on the next.
  void add_chunks(const Entry& tensor, std::string_view name, std::optional<int64_t> layer,
                  bool is_of_experts) {
    const size_t stacked_dims = size_t{!layer} + size_t{is_of_experts};
    const BoxList& boxes = tensor.boxes();
    std::vector<uint32_t> chunks;
    for (uint32_t chunk = 0; chunk < boxes.size(); ++chunk) {
      if (!boxes[chunk].empty()) chunks.push_back(chunk);
    }
    std::ranges::sort(chunks, [&](uint32_t a, uint32_t b) { return box_less(boxes[a], boxes[b]); });
    for (const uint32_t chunk : chunks) {
      const BoxView box = boxes[chunk];
      if (box.ndim() <= stacked_dims || volume(box.sizes().first(stacked_dims)) != 1) {
        throw_cannot_run("{} is no longer cut as its job saved it", quote(tensor.key));
      }
      Parameters& experts = modules_[layer.value_or(box.begin(0))][std::string(name)];
      const int64_t expert = is_of_experts ? box.begin(stacked_dims - 1) : 0;
      if (expert == std::ssize(experts)) {
        experts.push_back({.weight = &tensor,
                           .expert = expert,
                           .expert_count = is_of_experts ? tensor.shape[stacked_dims - 1] : 0});
      }
      if (experts.back().weight != &tensor) {
        throw_cannot_run("{} and {} are one parameter", quote(experts.back().weight->key),
                         quote(tensor.key));
      }
      experts.back().chunks.push_back(chunk);
    }
  }

  static Parameters list(const Module& module, std::span<const Stretch> stretches) {
    Parameters listed;
    for (const Stretch& stretch : stretches) {
      const auto start = std::ssize(listed);
      for (const std::string& name : stretch.names) {
        const auto found = module.find(name);
        if (found != module.end()) std::ranges::copy(found->second, std::back_inserter(listed));
      }
      std::ranges::stable_sort(listed.begin() + start, listed.end(), {}, &Parameter::expert);
    }
    return listed;
  }

  std::string_view prefix_;
  std::vector<Stretch> first_;
  std::vector<Stretch> of_layer_;
  std::vector<Stretch> last_;
  std::map<int64_t, Module> modules_;  ///< By layer.
};

bool has_no_state(const Entry& tensor) {
  return std::ranges::any_of(order_table()["without_state"], [&](const Json& glob) {
    return glob_matches(glob.get<std::string>(), tensor.key);
  });
}

}  // namespace

std::vector<LayerOrder> layer_orders_for(const Json& settings) {
  for (const auto& required : order_table()["requires"].items()) {
    const Json value = settings.value(required.key(), Json());
    if (value.is_null() || value == required.value()) continue;
    throw_cannot_run("the job's {} is {}", required.key(), dump_json(value));
  }
  std::vector<LayerOrder> orders;
  for (const Json& row : order_table()["orders"]) {
    bool is_stated = true;
    for (const auto& item : row["when"].items()) {
      is_stated = is_stated && settings.value(item.key(), Json()) == item.value();
    }
    orders.insert(is_stated ? orders.begin() : orders.end(), {&row, is_stated});
  }
  return orders;
}

ModelOrder order_parameters(std::span<const Entry* const> tensors, LayerOrder order,
                            bool has_pipeline) {
  ModelSorter sorter(order, prefix_of_model(tensors));
  std::vector<std::string> unknown;
  for (const Entry* tensor : tensors) {
    if (!has_no_state(*tensor) && !sorter.add(*tensor)) unknown.push_back(tensor->key);
  }
  if (!unknown.empty()) {
    throw_cannot_run("it is not known where these lie in them: {}", summarize_keys(unknown));
  }
  return std::move(sorter).finish(has_pipeline);
}

}  // namespace shardkit::megatron
