#include "formats/models/ties.hpp"

#include <algorithm>

#include "formats/hugging_face/own_config.hpp"
#include "formats/models/expression.hpp"
#include "formats/models/transfer.hpp"
#include "formats/models/value_checks.hpp"
#include "lib/base/text.hpp"

namespace shardkit::models {

std::optional<std::string> Ties::original_of(const std::string& name) const {
  if (architecture_) return architecture_->tied_to(name);
  if (name == "lm_head.weight" && is_true(config_.value("tie_word_embeddings", Json()))) return "";
  return std::nullopt;
}

bool Ties::are_of_another_class() const {
  return architecture_ && !architecture_->knows_class() &&
         !config_.value("architectures", Json()).empty();
}

StateDict Ties::without_copies(const StateDict& model,
                               const std::function<bool(const std::string&)>& is_wanted,
                               Accounts& accounts, const Runtime& runtime) const {
  std::vector<Weight> kept;
  std::vector<std::pair<const Entry*, std::string>> copies;
  for (const Entry& entry : model.entries()) {
    const std::optional<std::string> original = original_of(entry.key);
    // Some savers keep the first name of a tied weight, and a base may have been written so.
    if (original && (original->empty() || is_wanted(*original) || !is_wanted(entry.key))) {
      copies.emplace_back(&entry, *original);
    } else {
      kept.push_back({entry.key, &entry});
    }
  }
  // Where one copy stays under its own name, it is the body's and not the head's.
  std::ranges::stable_sort(copies, std::greater(),
                           [](const auto& tie) { return std::ranges::count(tie.first->key, '.'); });
  for (const auto& [copy, original] : copies) {
    const auto named = std::ranges::find(kept, original, &Weight::name);
    std::vector<const Entry*> alike{copy};
    for (const Weight& weight : named == kept.end() ? std::span(kept) : std::span(&*named, 1)) {
      if (weight.entry->shape == copy->shape) alike.push_back(weight.entry);
    }
    const auto is_equal = [&](const Entry* one) {
      return have_same_bits(model, *one, *alike[0], runtime);
    };
    if (std::any_of(alike.begin() + 1, alike.end(), is_equal)) {
      accounts.leave_out(*copy, kTiedCopies);
    } else if (named == kept.end() && is_wanted(original)) {
      kept.push_back({original, copy});
    } else if ((named == kept.end() && are_of_another_class()) ||
               hugging_face::is_marked_untied(config_)) {
      kept.push_back({copy->key, copy});
    } else {
      require_undamaged(model, alike, runtime);
      throw_cannot_run(
          "the config disagrees with the checkpoint: it sets tie_word_embeddings, and {} is tied "
          "to no other weight; if the job trained them apart, give --model a config without that "
          "tie",
          printable(copy->key));
    }
  }
  StateDictBuilder builder = start_mapped_state_dict(model, nullptr);
  add_under_their_names(kept, builder);
  return std::move(builder).finish();
}

}  // namespace shardkit::models
