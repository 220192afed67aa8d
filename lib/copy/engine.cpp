#include "lib/copy/engine.hpp"

#include <unistd.h>

#include "lib/copy/compress.hpp"
#include "lib/io/shared_pages.hpp"
#include "lib/read/scan.hpp"
#include "lib/support/gather.hpp"

namespace shardkit {
namespace {

/// What to reserve: compressed slots have no size yet.
std::vector<OutputFile> files_to_create(const CopyPlan& plan) {
  std::vector<OutputFile> files = plan.files;
  if (plan.zstd_level) {
    for (const Slot& slot : plan.slots) files[slot.file].size = 0;
  }
  return files;
}

}  // namespace

CopyOutcome run_copy_plan(Source& source, const CopyPlan& plan, const std::string& root,
                          const std::string& shown_root) {
  const Runtime& runtime = source.runtime();
  Team& team = *runtime.team;
  // The others look at no path until the leader has made it, since NFS remembers a missing name.
  if (!team.leads()) wait_for_leader(team);
  OutputFiles files(*runtime.posix, root, shown_root, files_to_create(plan),
                    planned_bytes(plan.files));
  if (team.leads()) {
    files.create(runtime);
    wait_for_leader(team);
  }

  SharedPageGuard guard(files, sysconf(_SC_PAGESIZE));
  Writable& shared = team.size() > 1 ? static_cast<Writable&>(guard) : files;
  Copier copier(source, plan);
  CopyResult result;
  if (plan.zstd_level) {
    result.stored = copy_compressed(copier, plan, runtime, shared);
  } else {
    copier.copy_items(0, plan.items.size(), shared);
    for (const Slot& slot : plan.slots) result.stored.push_back(slot.framed());
  }
  copier.copy_attachments(shared);
  verify_rest(source);

  // The leader writes the shared pages last, when no other host holds a dirty page.
  if (team.size() > 1) files.sync(runtime);
  copier.pool_results();
  guard.hand_over(team);
  if (!team.leads()) return {};
  result.crcs = copier.crcs();
  if (plan.finish) plan.finish(result, files);
  files.sync(runtime);
  return {.written_bytes = files.total_bytes(), .losses = copier.losses()};
}

}  // namespace shardkit
