#include "lib/copy/engine.hpp"

#include "lib/base/gather.hpp"
#include "lib/base/huge_pages.hpp"
#include "lib/copy/compress.hpp"
#include "lib/copy/upload_rounds.hpp"
#include "lib/io/direct_io.hpp"
#include "lib/io/output_files.hpp"

namespace shardkit {
namespace {

/// The plan's files with the sizes to reserve. Compressed slots have no size yet.
std::vector<OutputFile> files_to_create(const CopyPlan& plan) {
  std::vector<OutputFile> files = plan.files;
  if (plan.zstd_level) {
    for (const Slot& slot : plan.slots) files[slot.file].size = 0;
  }
  return files;
}

int64_t bytes_to_move(const CopyPlan& plan) {
  int64_t total = 0;
  for (const CopyItem& item : plan.items) {
    if (!item.boxes.empty()) total += item.entry->tensor_bytes();
    for (size_t i = 0; i < item.excerpts.size(); ++i) {
      total += plan.slots[item.first_slot + i].data.length;
    }
  }
  for (const Attachment& attachment : plan.attachments) total += attachment.content->size();
  return total;
}

CopyOutcome copy_at_offsets(Source& source, const CopyPlan& plan, OutputFiles& files) {
  const Runtime& runtime = source.runtime();
  Team& team = *runtime.team;
  WholePages guard(files, page_bytes());
  Writable& shared = team.size() > 1 ? static_cast<Writable&>(guard) : files;
  // Compressing takes far longer than copying, so it shows the progress.
  const Runtime of_copy = plan.zstd_level ? without_progress(runtime) : runtime;
  ProgressMeter progress(of_copy, bytes_to_move(plan) / team.size());
  Copier copier(source, plan, progress);
  CopyResult result;
  if (plan.zstd_level) {
    result.stored = copy_compressed(source, copier, plan, runtime,
                                    {.write = std::bind_front(&Writable::write_bytes, &files)});
  } else {
    copier.copy_items(shared);
    result.stored = planned_ranges(plan);
  }
  copier.copy_attachments(shared);
  copier.finish();

  // The leader writes the shared pages last, when no other host holds a dirty page.
  if (team.size() > 1) {
    files.sync(runtime);
    wait_for_members(team);
  }
  guard.hand_over(team);
  if (!team.leads()) return {};
  result.crcs = copier.sums().crcs();
  if (plan.finish) plan.finish(result, files);
  if (plan.index_file) {
    int64_t offset = 0;
    plan.make_index(plan, result, [&](std::string_view piece) {
      files.write_bytes(*plan.index_file, offset, piece);
      offset += std::ssize(piece);
    });
  }
  files.sync(runtime);
  return {.written_bytes = files.total_bytes(), .losses = copier.sums().losses()};
}

}  // namespace

CopyOutcome run_copy_plan(Source& source, const CopyPlan& plan, Sink& sink,
                          const std::string& folder) {
  // Planning many slots has left much behind.
  constexpr size_t kManySlots = 100'000;
  if (plan.slots.size() >= kManySlots) release_freed_memory();
  const SinkFiles files = sink.create(folder, files_to_create(plan), planned_bytes(plan.files));
  if (const auto* local = std::get_if<std::unique_ptr<OutputFiles>>(&files)) {
    return copy_at_offsets(source, plan, **local);
  }
  return copy_in_upload_parts(source, plan, *std::get<std::unique_ptr<UploadFiles>>(files));
}

}  // namespace shardkit
