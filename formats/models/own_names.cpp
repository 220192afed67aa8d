#include "formats/models/own_names.hpp"

#include <algorithm>
#include <utility>

namespace shardkit::models {
namespace {

/// A job may hold only a branch of its model, such as the body without a tied head, or the language
/// model without its towers. What the model has under `in_model`, that job has under `in_job`.
struct Branch {
  std::string in_job;
  std::string in_model;
};

std::vector<Branch> branches_of(const std::optional<Architecture>& architecture) {
  if (!architecture || architecture->body_prefix().empty()) return {{}};
  const std::string body = architecture->body_prefix() + ".";
  const std::string text = body + "language_model.";
  return {{}, {"", body}, {body, text}, {"", text}};
}

FoundModel find_branch(std::span<const Weight> weights, std::span<const NamedTensor> tensors,
                       const Branch& branch) {
  std::vector<NamedTensor> sought;
  for (const NamedTensor& tensor : tensors) {
    std::string name = tensor.names[0];
    if (name.starts_with(branch.in_model)) name.replace(0, branch.in_model.size(), branch.in_job);
    sought.push_back({.names = {std::move(name)}});
  }
  FoundModel found{fit_weights(weights, sought)};
  for (size_t i = 0; i < tensors.size(); ++i) {
    for (const Entry* entry : found.fit.found[i]) {
      found.weights.push_back({tensors[i].names[0], entry});
    }
  }
  found.weights.insert(found.weights.end(), found.fit.extra.begin(), found.fit.extra.end());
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

}  // namespace

FoundModel find_listed_model(std::span<const Weight> weights, const Correspondence& loading,
                             const std::optional<Architecture>& architecture,
                             bool is_likely_saved) {
  std::optional<FoundModel> best;
  std::pair<size_t, size_t> most;
  for (const Branch& branch : branches_of(architecture)) {
    for (const bool is_in_memory : {!is_likely_saved, is_likely_saved}) {
      const std::vector<NamedTensor>& tensors = is_in_memory ? loading.stored : loading.hf;
      FoundModel found = find_branch(weights, tensors, branch);
      found.is_in_memory = is_in_memory;
      const std::pair<size_t, size_t> counts = count_found(found.fit, tensors);
      if (counts.second == tensors.size()) return found;
      if (best && counts <= most) continue;
      best = std::move(found);
      most = counts;
    }
  }
  return std::move(best).value();
}

FoundModel find_unlisted_model(std::span<const Weight> weights,
                               const std::optional<Architecture>& architecture) {
  const std::vector<NamedTensor> largest = tensors_of_largest_dict(weights);
  for (const Branch& branch : branches_of(architecture)) {
    if (!architecture || !branch.in_job.empty()) break;
    const std::vector<NamedTensor> known =
        tensors_with_known_names(weights, [&](std::string_view name) {
          return architecture->has_tensor(branch.in_model + std::string(name));
        });
    // A few names, such as that of a head, say nothing about a model in another form.
    if (2 * known.size() > largest.size()) return find_branch(weights, known, {});
  }
  return find_branch(weights, largest, {});
}

}  // namespace shardkit::models
