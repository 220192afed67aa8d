#include "lib/jobs/edits.hpp"

#include "lib/base/text.hpp"
#include "lib/check/index_check.hpp"
#include "lib/jobs/open.hpp"
#include "lib/jobs/steps/parts.hpp"

namespace shardkit {

Edits::Edits(const Step& step, std::span<const std::string> set) : step_(step) {
  for (const std::string& text : set) sets_.push_back({.rule = parse_set_rule(text)});
}

std::shared_ptr<const StateDict> Edits::apply(const Part& part,
                                              std::shared_ptr<const StateDict> state_dict,
                                              const Runtime& runtime) {
  if (!step_.options.copy.empty()) stored_.push_back(read_part(step_, part, runtime).stored);
  if (!sets_.empty()) check_index(*state_dict, runtime).require_no_errors();
  for (Progress& set : sets_) {
    if (std::optional<StateDict> changed = set_values(*state_dict, set.rule, runtime)) {
      state_dict = std::make_shared<StateDict>(std::move(*changed));
      set.has_matched = true;
    } else if (set.hint.empty()) {
      set.hint = hint_for_unmatched(*state_dict, set.rule.glob);
    }
  }
  return state_dict;
}

void Edits::require_all_applied() const {
  for (const Progress& set : sets_) {
    if (set.has_matched) continue;
    throw_cannot_run("--set {} matches no key{}{}", quote(set.rule.glob),
                     step_.parts.size() > 1 ? " in the parts that are written anew" : "", set.hint);
  }
  if (step_.options.copy.empty()) return;
  if (stored_.empty()) throw_cannot_run("--copy matches no key, since no part is written anew");
  std::vector<const StateDict*> stored;
  for (const std::shared_ptr<const StateDict>& one : stored_) stored.push_back(one.get());
  require_copied_keys(stored, step_.options);
}

}  // namespace shardkit
