#include "lib/write/source_checks.hpp"

#include <algorithm>
#include <map>

#include "lib/check/master_weights.hpp"
#include "lib/verdict/series_counters.hpp"

namespace shardkit {
namespace {

bool needs_proof(const PartPlan& part) {
  return has_placed_masters(*part.view.stored) && part.has_optimizer_state();
}

/// A mean has no tiles of its sources, and a compressed record cannot be read from its middle.
bool can_prove_in_copy(const PartPlan& part) {
  return !part.state_dict().has_several_origins() && !part.state_dict().has_zstd();
}

/// Throws DamagedError on an error, and makes a loss of master weights that prove nothing.
Findings with_proof_required(Findings findings) {
  findings.require_no_errors();
  for (Finding& unlike : findings.take_out(Code::unlike_master)) {
    findings.add(make_finding(Code::unproven_state, {.message = std::move(unlike.message)}));
  }
  return findings;
}

/// Throws DamagedError if the files of `stored` are not of one save, and else returns the warnings.
/// Files are named as from the step of `source`.
Findings check_part_of(const Checkpoint& source, const Part& part, const StateDict& stored,
                       const PartPlan& planned, const Runtime& runtime) {
  const Inventory& step = source.inventory();
  const bool must_prove = needs_proof(planned) && has_placed_masters(stored);
  const Comparing comparing =
      must_prove && !can_prove_in_copy(planned) ? Comparing::everything : Comparing::samples_first;
  Findings findings = check_one_save(stored, comparing, runtime).findings;
  findings.edit([&](Finding& finding) { place_in_step(step, part, finding); });
  SeriesCounters of_pieces;
  for (const Part* piece : part.pieces) of_pieces.add_part(*piece, source.stored(*piece), runtime);
  of_pieces.report(findings);
  findings.require_no_errors();
  return must_prove ? with_proof_required(std::move(findings)) : findings;
}

/// Makes each weight that the output has the companion of its master weight.
void pair_items(const StateDict& stored, CopyPlan& copy) {
  std::map<std::string_view, CopyItem*> by_stored_key;
  for (CopyItem& item : copy.items) {
    if (!item.boxes.empty()) by_stored_key.emplace(item.entry->stored_key(), &item);
  }
  for (const WorkingCopy& pair : stored.working_copies()) {
    const auto master = by_stored_key.find(pair.master_key);
    const auto weight = by_stored_key.find(pair.weights.key);
    if (master == by_stored_key.end() || weight == by_stored_key.end()) continue;
    master->second->companion = weight->second;
  }
}

}  // namespace

void check_sources(WritePlan& plan) {
  for (const auto& other : plan.recipe.other_sources) {
    const std::shared_ptr<const StateDict> stored = other->stored(other->weights()).stored;
    with_path_context(*stored, [&] {
      plan.warnings.add(
          check_part_of(*other, other->weights(), *stored, plan.parts.at(0), plan.runtime));
    });
  }
  for (PartPlan& part : plan.parts) {
    const Findings findings = check_part_of(plan.recipe.source, *part.rewrite.part,
                                            *part.view.stored, part, plan.runtime);
    part.is_unproven = std::ranges::any_of(findings.listed(), [](const Finding& finding) {
      return has_code(finding, Code::unproven_state);
    });
    plan.warnings.add(findings);
  }
}

void proving_masters(WritePlan& plan, PartPlan& part, const std::function<void()>& copy) {
  if (!needs_proof(part) || !can_prove_in_copy(part) || part.is_unproven) return copy();
  const StateDict& stored = *part.view.stored;
  MasterWatch watch(stored, part.source.value());
  pair_items(stored, part.copy);
  part.copy.watch = std::bind_front(&MasterWatch::take, &watch);
  copy();
  part.copy.watch = nullptr;
  if (watch.all_were_equal()) return;
  const SaveCheck check = check_master_weights(stored, Comparing::everything, plan.runtime);
  Findings findings = with_proof_required(check.findings);
  if (!check.has_compared_all) {
    findings.add(make_finding(
        Code::unproven_state,
        {.message = "some weights cannot be read, so nothing proves that the optimizer's state is "
                    "shown under the right keys"}));
  }
  part.warnings.add(findings);
}

}  // namespace shardkit
