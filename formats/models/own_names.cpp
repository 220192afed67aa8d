#include "formats/models/own_names.hpp"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "formats/models/conversion.hpp"

namespace shardkit::models {
namespace {

/// A job may hold only a branch of its model, such as the body without a tied head, or the language
/// model without its towers. What the model has under `in_model`, that job has under `in_job`.
struct Branch {
  std::string in_job;
  std::string in_model;

  [[nodiscard]] std::string name_in_job(const std::string& name) const {
    return name.starts_with(in_model) ? in_job + name.substr(in_model.size()) : name;
  }

  [[nodiscard]] std::string name_in_model(std::string_view name) const {
    return name.starts_with(in_job) ? in_model + std::string(name.substr(in_job.size()))
                                    : std::string(name);
  }
};

std::string first_step_of(const std::string& name) { return name.substr(0, name.find('.')); }

std::vector<Branch> branches_of(const std::optional<Architecture>& architecture) {
  if (!architecture || architecture->body_prefix().empty()) return {{}};
  const std::string body = architecture->body_prefix() + ".";
  // Where a type has no usual head, and the config names no class, the job's head may be any.
  if (architecture->is_bare()) {
    if (architecture->knows_class()) return {{}};
    return {{body, ""}, {}};
  }
  const std::string text = body + "language_model.";
  return {{}, {"", body}, {body, text}, {"", text}};
}

FoundModel find_branch(std::span<const Weight> weights, std::span<const NamedTensor> tensors,
                       const Branch& branch) {
  std::vector<NamedTensor> sought;
  std::set<std::string> modules;
  for (const NamedTensor& tensor : tensors) {
    sought.push_back({.names = {branch.name_in_job(tensor.names[0])}});
    if (tensor.names[0].starts_with(branch.in_model)) {
      modules.insert(first_step_of(sought.back().names[0]));
    }
  }
  FoundModel found{fit_weights(weights, sought)};
  for (size_t i = 0; i < tensors.size(); ++i) {
    for (const Entry* entry : found.fit.found[i]) {
      found.weights.push_back({tensors[i].names[0], entry});
    }
  }
  for (const Weight& extra : found.fit.extra) {
    const bool is_in_branch = modules.contains(first_step_of(extra.name));
    found.weights.push_back(
        {is_in_branch ? branch.name_in_model(extra.name) : extra.name, extra.entry});
  }
  return found;
}

/// How many of the tensors were found, and how many of those with their shapes.
std::pair<size_t, size_t> count_found(const Fit& fit, std::span<const NamedTensor> tensors) {
  std::pair<size_t, size_t> counts;
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (fit.found[i].empty()) continue;
    ++counts.first;
    if (fit.found[i][0]->shape == tensors[i].shape) ++counts.second;
  }
  return counts;
}

/// The prefixes that most of the tensors have, from the empty one to the longest.
std::vector<std::string> majority_prefixes(std::span<const NamedTensor> tensors) {
  std::map<std::string, size_t> counts;
  for (const NamedTensor& tensor : tensors) {
    const std::string& name = tensor.names[0];
    for (size_t dot = name.find('.'); dot != name.npos; dot = name.find('.', dot + 1)) {
      ++counts[name.substr(0, dot + 1)];
    }
  }
  std::vector<std::string> prefixes{""};
  for (const auto& [prefix, count] : counts) {
    if (2 * count > tensors.size()) prefixes.push_back(prefix);
  }
  return prefixes;
}

/// Those of `tensors` that from_pretrained would load, beneath the prefix that has the most of
/// them.
std::vector<NamedTensor> tensors_that_load(std::span<const NamedTensor> tensors, const Json& config,
                                           const Architecture& architecture) {
  std::vector<NamedTensor> best;
  for (const std::string& prefix : majority_prefixes(tensors)) {
    std::vector<NamedTensor> inner;
    for (const NamedTensor& tensor : tensors) {
      if (!tensor.names[0].starts_with(prefix)) continue;
      inner.push_back({{tensor.names[0].substr(prefix.size())}, tensor.shape});
    }
    const Correspondence loading = conversion_on_load(config, inner);
    std::set<size_t> known;
    for (const Link& link : loading.links) {
      if (architecture.has_tensor(loading.stored[link.stored].names[0])) known.insert(link.hf);
    }
    if (known.size() <= best.size()) continue;
    best.clear();
    for (const size_t position : known) best.push_back(inner[position]);
  }
  return best;
}

}  // namespace

FoundModel find_listed_model(std::span<const Weight> weights, const WantedTensors& wanted,
                             const std::optional<Architecture>& architecture, ModelForm likely) {
  const ModelForm other = likely == ModelForm::saved ? ModelForm::in_memory : ModelForm::saved;
  FoundModel best;
  std::optional<std::pair<size_t, size_t>> most;
  for (const Branch& branch : branches_of(architecture)) {
    for (const ModelForm form : {likely, other}) {
      const std::vector<NamedTensor>& tensors = wanted.in_form(form);
      FoundModel found = find_branch(weights, tensors, branch);
      found.form = form;
      const std::pair<size_t, size_t> counts = count_found(found.fit, tensors);
      if (counts.second == tensors.size()) return found;
      if (counts <= most) continue;
      best = std::move(found);
      most = counts;
    }
  }
  return best;
}

FoundModel find_unlisted_model(std::span<const Weight> weights, const Json& config,
                               const std::optional<Architecture>& architecture, ModelForm likely) {
  const std::vector<NamedTensor> largest = tensors_of_largest_dict(weights);
  if (!architecture) return find_branch(weights, largest, {});
  std::vector<NamedTensor> known;
  Branch best;
  for (const Branch& branch : branches_of(architecture)) {
    const auto is_known = [&](std::string_view name) {
      const std::string in_model = branch.name_in_model(name);
      return architecture->has_tensor(in_model) && branch.name_in_job(in_model) == name;
    };
    std::vector<NamedTensor> tensors = as_tensors(weights_with_known_names(weights, is_known));
    if (tensors.size() <= known.size()) continue;
    for (NamedTensor& tensor : tensors) tensor.names[0] = branch.name_in_model(tensor.names[0]);
    known = std::move(tensors);
    best = branch;
  }
  const std::vector<NamedTensor> saved = tensors_that_load(largest, config, *architecture);
  // A few names, such as that of a head, say nothing about a model under other names.
  constexpr size_t kTellingNames = 16;
  const size_t most = std::max(known.size(), saved.size());
  if (2 * most <= largest.size() && most < kTellingNames) return find_branch(weights, largest, {});
  const bool is_saved =
      saved.size() == known.size() ? likely == ModelForm::saved : saved.size() > known.size();
  FoundModel found = is_saved ? find_branch(weights, saved, {}) : find_branch(weights, known, best);
  if (is_saved) found.form = ModelForm::saved;
  // What lies beside the model would be written under a name that no class loads.
  std::set<const Entry*> beside;
  for (const Weight& weight : weights) {
    if (!weight.name.starts_with(found.fit.prefix)) beside.insert(weight.entry);
  }
  std::erase_if(found.weights, [&](const Weight& weight) {
    return beside.contains(weight.entry) && !architecture->has_tensor(weight.name);
  });
  return found;
}

}  // namespace shardkit::models
