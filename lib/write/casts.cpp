#include "lib/write/casts.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <set>
#include <unordered_map>

#include "lib/base/gather.hpp"
#include "lib/base/keys.hpp"
#include "lib/base/limits.hpp"
#include "lib/base/text.hpp"
#include "lib/format/quantization.hpp"
#include "lib/format/registry.hpp"

namespace shardkit {
namespace {

struct SparedKind {
  std::string_view subject;
  std::string_view harm;  ///< What follows from narrowing it.
};

/// By the values of Spared.
constexpr auto kSparedKinds = std::to_array<SparedKind>(
    {{},
     {"optimizer state", "the next updates will differ, and may be far too large"},
     {"training state", "training will not resume exactly"},
     {"the scales of quantized tensors", "all the values that they scale change"},
     {"what the model keeps in float32", "the model will compute something else"}});

/// Whether some value of `from` is none of `to`. Neither type of 16 bits holds the other.
bool narrows(DType from, DType to) {
  return from != to && element_bytes(to) <= element_bytes(from);
}

/// Returns the keys that keep another dtype only because they are spared.
std::vector<std::string> plan_spared(PartPlan& part, const Cast& cast, DType dtype) {
  std::map<Spared, std::vector<std::string>> by_reason;
  for (const Entry& entry : part.state_dict().entries()) {
    const bool matters = cast.includes_spared ? narrows(entry.dtype, dtype) : entry.dtype != dtype;
    const Spared reason =
        matters && Cast::can_reach(entry) ? cast.reason_to_spare(entry) : Spared::no;
    if (reason != Spared::no) by_reason[reason].push_back(entry.key);
  }
  std::vector<std::string> spared;
  for (auto& [reason, keys] : by_reason) {
    const SparedKind& kind = kSparedKinds.at(static_cast<size_t>(reason));
    if (cast.includes_spared) {
      part.warnings.warn_of_keys(Code::narrowed_state,
                                 fmt::format("--dtype narrows {}, so {}", kind.subject, kind.harm),
                                 keys);
      continue;
    }
    spared.insert(spared.end(), keys.begin(), keys.end());
    part.view.key_actions.add(FileAction::Kind::copy,
                              fmt::format("--dtype spares {}", kind.subject), std::move(keys));
  }
  return spared;
}

/// Lists the part's quantized weights, and returns whether there are any.
bool plan_quantized_weights(PartPlan& part) {
  const StateDict& state_dict = part.state_dict();
  const std::vector<InQuantization> found = find_quantization(state_dict.entries());
  std::vector<std::string> keys = keys_where(state_dict, [&](const Entry& entry) {
    return found[state_dict.position_of(entry)] == InQuantization::codes &&
           entry.role == EntryRole::weight;
  });
  const bool has_any = !keys.empty();
  part.view.key_actions.add(FileAction::Kind::copy, "--dtype spares quantized weights",
                            std::move(keys));
  return has_any;
}

/// Whether a part is only copied because its weights have the cast's dtype already.
bool copies_weights_of_that_dtype(const WritePlan& plan, const Cast& cast) {
  std::set<const Part*> not_copied(plan.emptied.begin(), plan.emptied.end());
  for (const PartPlan& part : plan.parts) not_copied.insert(part.rewrite.part);
  return std::ranges::any_of(plan.step().parts, [&](const Part& part) {
    if (!plan.recipe.copies(part.prefix) || not_copied.contains(&part)) return false;
    const std::shared_ptr<const StateDict> stored = plan.recipe.source.stored(part).stored;
    return stored && cast.reaches_weights_of(*stored);
  });
}

/// The prefix of the files that a config speaks of. A framework may keep the config in a subfolder.
std::string prefix_described_by(const std::string& config) {
  std::string folder = parent_of(config);
  if (frameworks().says(Named::model_folder, folder) != nullptr) folder = parent_of(folder);
  return folder == "." ? "" : folder + "/";
}

/// Finds the entries that are made of a computed record in which a value became infinite.
class OverflowedRecords {
 public:
  explicit OverflowedRecords(const StateDict& state_dict) : state_dict_(state_dict) {}

  bool are_in(const Entry& entry) {
    return std::ranges::any_of(entry.chunks(), [&](const Chunk& chunk) {
      const ComputedRecord* computed = state_dict_.computed(chunk.record);
      if (computed == nullptr) return false;
      if (const auto known = known_.find(chunk.record); known != known_.end()) return known->second;
      const bool has_overflowed =
          computed->computation->has_overflowed() ||
          std::ranges::any_of(computed->inputs, [&](const Entry& input) { return are_in(input); });
      return known_[chunk.record] = has_overflowed;
    });
  }

 private:
  const StateDict& state_dict_;
  std::unordered_map<uint32_t, bool> known_;
};

/// Collective. The keys in which dequantising or averaging has overflowed, on the leader.
std::vector<std::string> gather_computed_overflows(const StateDict& state_dict, Team& team) {
  if (state_dict.computed_depth() == 0) return {};
  OverflowedRecords records(state_dict);
  std::set<std::string> keys;
  gather(team, keys_where(state_dict, [&](const Entry& entry) { return records.are_in(entry); }),
         [&](const std::vector<std::string>& some) { keys.insert(some.begin(), some.end()); });
  return {keys.begin(), keys.end()};
}

}  // namespace

std::vector<DataFile> find_model_configs(const Inventory& step) {
  std::vector<DataFile> configs;
  for (const StepFile& file : step.files) {
    if (file.role != StepFile::Role::side) continue;
    if (frameworks().says(Named::config, file.name) == nullptr) continue;
    configs.push_back({file.name, step.folder.open_existing(file.name)});
  }
  return configs;
}

void plan_casts(WritePlan& plan) {
  const Cast cast = cast_of(plan.recipe.options);
  if (!cast.dtype) return;
  bool has_weights = false;
  bool has_spared = false;
  std::vector<std::string> spared;
  for (PartPlan& part : plan.parts) {
    const std::vector<std::string> keys = plan_spared(part, cast, *cast.dtype);
    spared.insert(spared.end(), keys.begin(), keys.end());
    has_weights =
        plan_quantized_weights(part) || has_weights || cast.reaches_weights_of(part.state_dict());
    has_spared = has_spared || std::ranges::any_of(part.state_dict().entries(), Cast::can_reach);
  }
  if (has_weights || copies_weights_of_that_dtype(plan, cast)) return;
  if (!has_spared) {
    plan.warnings.add(make_finding(
        Code::unused_flag,
        {.message =
             "--dtype finds nothing to cast; it reaches no integer, no scalar, and no tensor "
             "inside an object such as a pickled module"}));
  }
  plan.warnings.warn_of_keys(Code::narrowed_state,
                             "--dtype finds no weights to cast, but only what it spares", spared);
}

std::shared_ptr<const Readable> config_after_cast(const WritePlan& plan, const StepFile& file) {
  const Cast cast = cast_of(plan.recipe.options);
  if (!cast.dtype || frameworks().says(Named::config, file.name) == nullptr) return nullptr;
  const std::string prefix = prefix_described_by(file.name);
  const bool describes_cast_weights = std::ranges::any_of(plan.parts, [&](const PartPlan& part) {
    return part.rewrite.part->prefix.starts_with(prefix) &&
           cast.reaches_weights_of(part.state_dict());
  });
  if (!describes_cast_weights) return nullptr;
  return registry().models->config_with_dtype(*plan.step().folder.open_existing(file.name),
                                              *cast.dtype);
}

void stop_early_on_overflow(PartPlan& part) {
  // A short copy runs to its end, so that its refusal names every key. So does a team's, since only
  // its leader can remove the output.
  constexpr int64_t kLongCopyBytes = 1024 * kMiB;
  if (allows(part.options, "overflow") || part.source.value().runtime().team->size() > 1 ||
      planned_bytes(part.copy.files) < kLongCopyBytes) {
    return;
  }
  part.copy.on_overflow = [](const CopyItem& item) {
    throw LossError({as_damage(make_finding(
        Code::overflow,
        {.message = fmt::format("values became infinite in {}, and the copy stopped there",
                                printable(item.entry->key))}))});
  };
}

void warn_of_cast_losses(PartPlan& part, std::span<const CastLosses> losses) {
  Team& team = *part.source.value().runtime().team;
  const std::vector<std::string> computed = gather_computed_overflows(part.state_dict(), team);
  if (!team.leads()) return;
  part.warnings.warn_of_keys(Code::overflow, "values are too large for their dtype", computed);
  const auto warn = [&](Code code, int64_t CastLosses::*field, std::string_view outcome) {
    int64_t total = 0;
    std::vector<std::string> keys;
    for (size_t i = 0; i < losses.size(); ++i) {
      total += losses[i].*field;
      if (losses[i].*field > 0) keys.push_back(part.copy.items[i].entry->key);
    }
    part.warnings.warn_of_keys(code, fmt::format("{} became {}", count_of(total, "value"), outcome),
                               keys);
  };
  warn(Code::overflow, &CastLosses::overflows, "infinite");
  warn(Code::underflow, &CastLosses::underflows, "zero");
}

}  // namespace shardkit
