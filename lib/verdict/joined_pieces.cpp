#include "lib/verdict/joined_pieces.hpp"

#include <set>

#include "lib/check/index_check.hpp"
#include "lib/check/replicas.hpp"

namespace shardkit {
namespace {

/// Returns the warnings of copies that differ.
Findings require_sound_join(const StateDict& joined, ValidationLevel level,
                            const Runtime& runtime) {
  check_index(joined, runtime).require_no_errors();
  if (level < ValidationLevel::deep) return {};
  // Nothing says that the pieces have the same value for any other entry.
  std::set<const Entry*> skipped;
  for (const Entry& entry : joined.entries()) {
    if (entry.agreement != Agreement::drifting) skipped.insert(&entry);
  }
  Runtime alone = runtime;
  alone.team = &solo_team();
  Source source(joined, alone);
  return compare_replicas(source, skipped);
}

}  // namespace

Findings check_joined_pieces(const Checkpoint& checkpoint, ValidationLevel level,
                             const Runtime& runtime) {
  Findings findings;
  const Part* joined = checkpoint.joined_part();
  if (joined == nullptr) return findings;
  const std::optional<std::string> refusal = refusal_of([&] {
    try {
      findings = require_sound_join(*checkpoint.view(*joined).shown, level, runtime);
    } catch (const DamagedError& damage) {
      for (const Finding& finding : damage.findings()) findings.add(finding);
    }
  });
  if (refusal && names_a_model(checkpoint.options())) throw Error(*refusal);
  return findings;
}

}  // namespace shardkit
