#include "lib/transform/fresh_state.hpp"

#include <algorithm>
#include <set>

#include "lib/format/entry_roles.hpp"
#include "lib/format/frameworks.hpp"

namespace shardkit {
namespace {

/// The next step would copy zeros in a master weight into the model.
bool is_copy_of_weight(std::string_view key) {
  for (;; key.remove_prefix(key.find('.') + 1)) {
    const Name name(key.substr(0, key.find('.')));
    if (frameworks().matches_word(WordList::weight_copy, name)) return true;
    if (key.find('.') == std::string_view::npos) return false;
  }
}

bool may_be_zeros(const Entry& entry) {
  const bool counts_for_a_parameter =
      entry.role == EntryRole::counter && !parameter_and_slot(entry.key).empty();
  return (entry.role == EntryRole::optimizer_state || counts_for_a_parameter) && entry.is_tensor &&
         !entry.unusable() && !is_copy_of_weight(entry.key) &&
         std::ranges::count(frameworks().words(WordList::nonzero_state), last_name_of(entry.key)) ==
             0;
}

}  // namespace

std::vector<const Entry*> state_that_starts_from_zero(std::vector<const Entry*> lacking,
                                                      const StateDict& source,
                                                      const StateDict& pattern) {
  // A count and its moments make sense only together, so a parameter gets all of them or none.
  std::set<std::string_view> trained;
  for (const Entry& entry : source.entries()) {
    if (parameter_and_slot(entry.key).empty()) continue;
    const std::string_view parameter = module_of(entry.key);
    if (pattern.find(std::string(parameter) + ".step") != nullptr) trained.insert(parameter);
  }
  std::erase_if(lacking, [&](const Entry* entry) {
    return !may_be_zeros(*entry) || trained.contains(module_of(entry->key));
  });
  return lacking;
}

}  // namespace shardkit
