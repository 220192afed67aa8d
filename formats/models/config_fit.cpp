#include "formats/models/config_fit.hpp"

#include <algorithm>

#include "formats/hugging_face/own_config.hpp"
#include "formats/models/certain_tensors.hpp"
#include "formats/models/conversion.hpp"
#include "formats/models/loaded_tensors.hpp"
#include "formats/models/value_checks.hpp"
#include "lib/base/codes.hpp"
#include "lib/base/errors.hpp"
#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"
#include "lib/numeric/cast.hpp"

namespace shardkit::models {
namespace {

/// Whether the config, or one within it, has a member of this name that is an object with members.
bool has_section(const Json& config, std::string_view member) {
  return dump_json(config).find(fmt::format("\"{}\":{{\"", member)) != std::string::npos;
}

/// Packed weights have names and shapes of their own. Some tools say nothing of them in the config.
bool looks_quantized(const StateDict& weights, const Json& config) {
  if (has_section(config, "quantization_config") || has_section(config, "compression_config")) {
    return true;
  }
  return std::ranges::any_of(weights.entries(), [](const Entry& entry) {
    return entry.is_tensor && entry.key.ends_with("weight") &&
           (!is_castable(entry.dtype) || element_bytes(entry.dtype) == 1);
  });
}

std::string module_of_tensor(const std::string& name) {
  const size_t dot = name.rfind('.');
  return dot == name.npos ? "" : name.substr(0, dot);
}

/// The checks go from causes to symptoms, and the first that finds something ends them.
class FitJudge {
 public:
  FitJudge(const StateDict& weights, const Json& config, const Architecture& architecture)
      : config_(config),
        architecture_(architecture),
        loaded_(named_tensors_of(weights), config, architecture),
        is_quantized_(looks_quantized(weights, config)),
        body_(architecture.body_prefix() + ".") {}

  std::vector<Finding> run() && {
    check_wrappers();
    if (!architecture_.holds_body()) return std::move(found_);
    if (!has_fault_ && loaded_.layers.empty()) check_that_names_load();
    if (has_fault_ || loaded_.known.empty()) return std::move(found_);
    if (!is_quantized_) check_for_flat_tensors();
    if (!has_fault_) check_layer_counts();
    if (!has_fault_) check_for_absent_lists();
    if (!has_fault_ && !is_quantized_) check_vocabulary();
    if (!has_fault_ && !is_quantized_) check_labels();
    const bool are_layers_alike =
        !has_section(config_, "per_layer_config") && !has_section(config_, "pruned_heads");
    if (!has_fault_ && !is_quantized_ && are_layers_alike) check_each_tensor();
    return std::move(found_);
  }

 private:
  void fault(std::string message) {
    found_.push_back(make_finding(Code::misfit, {.message = std::move(message)}));
    has_fault_ = true;
  }

  void warn(std::string message) {
    found_.push_back(as_warning(make_finding(Code::misfit, {.message = std::move(message)})));
  }

  /// If the config names no class, the head may be any.
  [[nodiscard]] bool is_judged(const std::string& name) const {
    return architecture_.knows_class() || name.starts_with(body_) || architecture_.is_bare();
  }

  void check_wrappers() {
    for (const std::string& name : loaded_.others) {
      const Unwrapped plain = unwrap_key(name);
      if (plain.library.empty()) continue;
      const std::optional<std::string> own = architecture_.loaded_as(plain.key);
      if (!own || loaded_.known.contains(*own)) continue;
      const std::string message = fmt::format(
          "from_pretrained would pass over keys such as {}, and leave those weights random. The "
          "model was saved inside the wrapper of {}; `shardkit convert --to hf` writes it under "
          "its own names",
          quote(name), plain.library);
      // A class of the user's may well have an attribute that is called as a wrapper's.
      return architecture_.holds_body() ? fault(message) : warn(message);
    }
  }

  void check_that_names_load() {
    const SurplusPrefix prefix = find_surplus_prefix(loaded_.others, architecture_);
    if (prefix.count > loaded_.known.size()) {
      fault(fmt::format(
          "from_pretrained would pass over the keys that start with {}, and leave those weights "
          "random. A module that holds the model was saved in its place; `shardkit convert --to "
          "hf` takes the model out",
          quote(prefix.text)));
    } else if (architecture_.knows_class() && loaded_.known.empty() && !loaded_.others.empty()) {
      fault(fmt::format(
          "a model of the model_type {} has none of these names, such as {}, so from_pretrained "
          "would leave it random. They are a training framework's, which `shardkit convert --to "
          "hf` maps, or the config is of another model",
          quote(model_type_of(config_)), quote(loaded_.others[0])));
    }
  }

  void check_for_flat_tensors() {
    const auto is_flat = [](const auto& tensor) { return tensor.second.size() < 2; };
    bool has_flat_ones = std::ranges::all_of(loaded_.known, is_flat) && !loaded_.layers.empty();
    for (const auto& counted : architecture_.vocabulary_rows()) {
      const auto tensor = loaded_.known.find(counted.first);
      has_flat_ones = has_flat_ones || (tensor != loaded_.known.end() && is_flat(*tensor));
    }
    if (!has_flat_ones) return;
    fault(
        fmt::format("its matrices are flat. They are one rank's shards, saved under FSDP or "
                    "ZeRO-3 without gathering; {}",
                    kExportTheShards));
  }

  void check_layer_counts() {
    for (const auto& [list, numbers] : loaded_.layers) {
      const StatedSize& count = architecture_.layer_counts().at(list);
      const int64_t first_absent = first_hole(numbers).value_or(std::ssize(numbers));
      if (first_absent < count.size) {
        fault(fmt::format(
            "the config has {} = {}, and there is no tensor of {}.{}, which from_pretrained would "
            "leave random. Only one pipeline stage was saved, or the config is of a deeper model",
            count.member, count.size, list, first_absent));
      } else if (first_absent > count.size && is_plain_layer(list, count.size)) {
        warn(fmt::format(
            "the config has {} = {}, so from_pretrained would drop the last {} of {}. If they "
            "were trained with the rest, set it to {}",
            count.member, count.size, count_of(first_absent - count.size, "layer"), list,
            first_absent));
      }
    }
  }

  /// A layer for multi-token prediction follows the model's own, and has further tensors.
  [[nodiscard]] bool is_plain_layer(const std::string& list, int64_t number) const {
    const std::string end = fmt::format("{}.{}.", split(list, '.').back(), number);
    return std::ranges::none_of(
        loaded_.others, [&](const std::string& name) { return name.find(end) != name.npos; });
  }

  /// Whether every config gives the class a module of this name.
  [[nodiscard]] bool is_certain_module(const std::string& name) const {
    const std::string start = name.empty() ? "" : name + ".";
    const auto first = architecture_.certain_tensors().lower_bound(start);
    return first != architecture_.certain_tensors().end() && first->first.starts_with(start);
  }

  void check_for_absent_lists() {
    for (const auto& [list, count] : architecture_.layer_counts()) {
      if (loaded_.layers.contains(list) || count.size <= 0 ||
          !is_certain_module(module_of_tensor(list))) {
        continue;
      }
      lacks_tower_ = true;
      if (!architecture_.knows_class()) continue;
      const std::string lack =
          fmt::format("there is no tensor of {}, which from_pretrained would leave random", list);
      if (loaded_.layers.empty()) {
        return fault(lack +
                     ". The layers have a training framework's names, which `shardkit convert "
                     "--to hf` maps, or only the trained tensors were saved");
      }
      // Serving only the language model is a use too, so this is no damage.
      warn(lack +
           ". If the job never had that part, name its class under \"architectures\"; for a tower, "
           "`shardkit convert --to hf --model BASE` takes the base's");
    }
  }

  void check_vocabulary() {
    for (const auto& [name, rows] : architecture_.vocabulary_rows()) {
      const auto tensor = loaded_.known.find(name);
      if (tensor == loaded_.known.end()) {
        if (std::ranges::count(architecture_.untied(), name) == 0 || !must_be_stored(name)) {
          continue;
        }
        fault(fmt::format(
            "there is no {}, and the config does not tie it, so from_pretrained would leave it "
            "random. If the job tied it to the embedding, set tie_word_embeddings; if it had no "
            "head, "
            "name its class under \"architectures\"",
            name));
      } else if (tensor->second[0] != rows.size && is_judged(name)) {
        return fault(fmt::format(
            "{} has {} rows, and the config has {} = {}, so from_pretrained refuses it. {}", name,
            tensor->second[0], rows.member, rows.size,
            tensor->second[0] > rows.size
                ? "Tokens or padding were added; set that member to the number of rows"
                : "It is one rank's share, or the config is of another model"));
      }
    }
  }

  void check_labels() {
    const int64_t labels = hugging_face::count_labels(config_);
    for (const std::string& name : architecture_.label_rows()) {
      const auto tensor = loaded_.known.find(name);
      if (tensor == loaded_.known.end() || tensor->second.empty() || tensor->second[0] == labels ||
          !is_judged(name)) {
        continue;
      }
      return fault(fmt::format(
          "{} has {}, and the config has {}, so from_pretrained refuses it. Give id2label the "
          "job's labels",
          name, count_of(tensor->second[0], "row"), count_of(labels, "label")));
    }
  }

  void check_each_tensor() {
    for (const auto& [name, dims] : tensors_by_constructors(architecture_, loaded_)) {
      const Shape* shape = look_for(name);
      for (size_t dim = 0; shape != nullptr && dim < dims.size(); ++dim) {
        if (dims[dim].member.empty() || (dim < shape->size() && (*shape)[dim] == dims[dim].size)) {
          continue;
        }
        reshaped_.emplace(name, fmt::format("has {} = {}", dims[dim].member, dims[dim].size));
      }
    }
    for (const auto& counted : architecture_.vocabulary_rows()) look_for_tied(counted.first);
    // The rules know the tensors that depend on settings, and every dim.
    if (missing_.empty() && reshaped_.empty() && !loaded_.layers.empty()) check_by_family_rules();
    report_each_tensor();
  }

  void check_by_family_rules() {
    for (const auto& [name, wanted] : tensors_by_family_rules(config_, architecture_)) {
      // The rules follow neither ties nor the switches for biases.
      const bool may_be_absent = name.ends_with("bias") || architecture_.tied_to(name) ||
                                 architecture_.stand_ins(name) ||
                                 std::ranges::count(architecture_.untied(), name) > 0;
      if (may_be_absent && !loaded_.known.contains(name)) continue;
      const Shape* shape = look_for(name);
      if (shape != nullptr && *shape != wanted) {
        reshaped_.emplace(name, "makes it " + format_shape(wanted));
      }
    }
  }

  /// Notes a tensor that is missing. Null unless it is stored and its shape can be judged.
  const Shape* look_for(const std::string& name) {
    const auto tensor = loaded_.known.find(name);
    if (tensor != loaded_.known.end()) return is_judged(name) ? &tensor->second : nullptr;
    if (must_be_stored(name)) missing_.insert(name);
    return nullptr;
  }

  /// Any of the tensors that are tied together may be the one that was saved.
  void look_for_tied(const std::string& name) {
    const std::optional<std::vector<std::string>> copies = architecture_.stand_ins(name);
    const auto is_stored = [&](const std::string& copy) { return loaded_.known.contains(copy); };
    if (copies && std::ranges::none_of(*copies, is_stored)) look_for(name);
  }

  [[nodiscard]] bool must_be_stored(const std::string& name) const {
    // A module may keep its weight in another form, as one with weight_norm does.
    if (!is_judged(name) || loaded_.has_others_in(module_of_tensor(name))) return false;
    // What belongs to an absent tower is not known: it may have a projector elsewhere.
    if (lacks_tower_) {
      return std::ranges::any_of(
          loaded_.layers, [&](const auto& list) { return name.starts_with(list.first + "."); });
    }
    if (name.starts_with(body_) || architecture_.is_bare() ||
        !is_certain_module(architecture_.body_prefix())) {
      return true;
    }
    // A folder may well hold the body alone, or with a head of its own, under the base's config.
    return !loaded_.is_body_alone &&
           std::ranges::all_of(loaded_.others,
                               [&](const std::string& other) { return other.starts_with(body_); });
  }

  void report_each_tensor() {
    if (!missing_.empty()) {
      fault(fmt::format(
          "it lacks {}, which from_pretrained would leave random. The save dropped them as shared "
          "or frozen, or the config is of another model; {}",
          summarize_keys(std::vector(missing_.begin(), missing_.end())), kExportTheShards));
    }
    if (reshaped_.empty()) return;
    const auto& [name, wish] = *reshaped_.begin();
    fault(fmt::format(
        "{} is {}, and the config {}, so from_pretrained refuses it ({} in all). The config is of "
        "another model, or the tensors are one rank's shares; use the config that the job had, or "
        "export its sharded state",
        name, format_shape(loaded_.known.at(name)), wish,
        count_of(std::ssize(reshaped_), "tensor")));
  }

  const Json& config_;
  const Architecture& architecture_;
  LoadedTensors loaded_;
  bool is_quantized_;
  std::string body_;  ///< The body's prefix, with its dot.
  bool lacks_tower_ = false;
  std::set<std::string> missing_;
  /// For each tensor of a wrong shape, what the config says of it.
  std::map<std::string, std::string> reshaped_;
  std::vector<Finding> found_;
  bool has_fault_ = false;
};

}  // namespace

std::optional<Finding> find_placeholders(const StateDict& weights) {
  std::vector<std::string> keys;
  for (const Entry& entry : weights.entries()) {
    // A matrix that truly has no rows keeps its other dim.
    if (entry.is_tensor && entry.shape == Shape{0} && entry.key.ends_with(".weight")) {
      keys.push_back(entry.key);
    }
  }
  if (keys.empty()) return std::nullopt;
  return make_finding(Code::misfit,
                      {.message = fmt::format("it has empty placeholders for {}. It was saved "
                                              "under ZeRO-3 or FSDP without gathering; {}",
                                              summarize_keys(keys), kExportTheShards)});
}

std::vector<Finding> judge_fit(const StateDict& weights, const Json& config) {
  if (model_type_of(config).empty()) return {};
  Json without_code = config;
  without_code.erase("auto_map");
  const std::optional<Architecture> architecture = Architecture::of(without_code);
  std::vector<Finding> findings;
  if (std::optional<Finding> placeholders = find_placeholders(weights)) {
    findings.push_back(std::move(*placeholders));
  } else if (architecture) {
    const std::optional<std::string> refusal =
        refusal_of([&] { findings = FitJudge(weights, config, *architecture).run(); });
    if (refusal) {
      return {make_finding(Code::unverified,
                           {.message = "its fit to the config was not checked, since transformers "
                                       "converts its tensors in a way that shardkit cannot"})};
    }
  }
  if (!findings.empty() && !Architecture::of(config)) {
    for (Finding& finding : findings) finding = as_warning(finding);
  }
  return findings;
}

std::vector<std::string> find_misfits(const StateDict& weights, const Json& config) {
  if (!Architecture::of(config)) return {};
  std::vector<std::string> messages;
  for (Finding& finding : judge_fit(weights, config)) {
    if (has_code(finding, Code::misfit)) messages.push_back(std::move(finding.message));
  }
  return messages;
}

std::vector<Finding> judge_ties(const StateDict& weights, const Json& config,
                                const Runtime& runtime) {
  const std::optional<Architecture> architecture = Architecture::of(config);
  if (!architecture || !architecture->has_optional_ties()) return {};
  const StateDict model = as_in_memory(weights, config, runtime);
  std::vector<Finding> findings;
  for (const Entry& copy : model.entries()) {
    const std::optional<std::string> name = architecture->tied_to(copy.key);
    const Entry* source = name ? model.find(*name) : nullptr;
    if (source == nullptr || source->dtype != copy.dtype || source->shape != copy.shape ||
        !copy.is_tensor || !source->is_tensor || have_same_bits(model, *source, copy, runtime)) {
      continue;
    }
    // transformers unties the two as it loads, so the folder is of use.
    findings.push_back(as_warning(make_finding(
        Code::misfit,
        {.message = fmt::format("the config ties {} to {}, and their values differ. Loaders that "
                                "trust the config, such as vLLM, drop the first; if the job "
                                "trained them apart, set tie_word_embeddings to false",
                                copy.key, *name)})));
  }
  return findings;
}

}  // namespace shardkit::models
