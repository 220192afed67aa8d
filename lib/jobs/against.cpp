#include "lib/jobs/against.hpp"

#include "lib/check/index_check.hpp"
#include "lib/plan/load_plan.hpp"
#include "lib/text/format.hpp"

namespace shardkit {

void check_against(const Checkpoint& checkpoint, const Checkpoint& reference, bool allow_partial,
                   const Runtime& runtime, Findings& findings) {
  const Findings of_reference = check_structure(reference, runtime);
  if (reference.incomplete() && of_reference.has_errors()) {
    throw_cannot_run("the reference {} cannot be read: {}", printable(reference.path()),
                     DamagedError(of_reference.listed()).what());
  }
  // A lost file has been reported already, and its keys need not each be reported as missing.
  if (checkpoint.incomplete() && findings.has_errors()) return;
  std::vector<Entry> wanted;
  for (const Entry& entry : reference.entries()) wanted.push_back(entry.emptied());
  findings.add(make_load_plan(checkpoint, wanted, allow_partial).findings);
}

}  // namespace shardkit
