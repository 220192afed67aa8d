#include "lib/findings/blame.hpp"

#include "lib/text/format.hpp"

namespace shardkit {
namespace {

/// Damage whose messages already name their checkpoint.
class NamedDamage : public DamagedError {
 public:
  using DamagedError::DamagedError;
};

}  // namespace

Finding record_finding(const Checkpoint& checkpoint, ChunkRef chunk, const Fault& fault) {
  const Record& record = checkpoint.record(chunk.chunk().record);
  const DataFile& file = checkpoint.file(record.file);
  Finding finding =
      make_finding(fault.code_or(Code::bad_record), {.key = chunk.entry->key, .file = file.name});
  if (checkpoint.has_other_inputs()) {
    finding.file = checkpoint.origins()[file.origin].folder.path_of(file.name);
  }
  std::string subject = "the record";
  if (chunk.box().ndim() > 0) {
    finding.region = chunk.box().copy();
    subject = "chunk " + to_string(chunk.box());
  }
  if (!file.synthetic) {
    finding.bytes = record.stored;
    subject += fmt::format(" (bytes {} to {})", record.stored.offset,
                           record.stored.offset + record.stored.length);
  }
  finding.message = fmt::format("{}: {}", subject, fault.what());
  return finding;
}

void naming_checkpoint(const Checkpoint& checkpoint, const std::function<void()>& work) {
  try {
    work();
  } catch (const NamedDamage&) {
    throw;
  } catch (const DamagedError& damage) {
    std::vector<Finding> findings = damage.findings();
    for (Finding& finding : findings) {
      finding.message += fmt::format(" (in {})", printable(checkpoint.path()));
    }
    throw NamedDamage(std::move(findings));
  }
}

}  // namespace shardkit
