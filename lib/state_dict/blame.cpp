#include "lib/state_dict/blame.hpp"

#include "lib/base/text.hpp"

namespace shardkit {
namespace {

/// Damage whose messages already name their checkpoint.
class NamedDamage : public DamagedError {
 public:
  using DamagedError::DamagedError;
};

}  // namespace

Finding record_finding(const StateDict& state_dict, ChunkRef chunk, const Fault& fault) {
  const Record& record = state_dict.record(chunk.chunk().record);
  const DataFile& file = state_dict.file(record.file);
  Finding finding =
      make_finding(fault.code_or(Code::bad_record), {.key = chunk.entry->key, .file = file.name});
  if (state_dict.has_other_inputs()) {
    finding.file = state_dict.origins()[file.origin].folder.path_of(file.name);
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

void naming_checkpoint(const StateDict& state_dict, const std::function<void()>& work) {
  try {
    work();
  } catch (const NamedDamage&) {
    throw;
  } catch (const DamagedError& damage) {
    std::vector<Finding> findings = damage.findings();
    for (Finding& finding : findings) {
      finding.message += fmt::format(" (in {})", printable(state_dict.path()));
    }
    throw NamedDamage(std::move(findings));
  }
}

}  // namespace shardkit
