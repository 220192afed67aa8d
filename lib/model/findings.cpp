#include "lib/model/findings.hpp"

#include <algorithm>

#include "lib/support/gather.hpp"
#include "lib/text/format.hpp"
#include "lib/text/keys.hpp"

namespace shardkit {
namespace {

class NamedDamage : public DamagedError {
 public:
  using DamagedError::DamagedError;
};

}  // namespace

void Findings::add(Finding finding) {
  if (++totals_[finding.code] <= kListedPerCode) listed_.push_back(std::move(finding));
}

void Findings::add(const Findings& other) {
  for (const Finding& finding : other.listed_) add(finding);
  for (const auto& [code, total] : other.totals_) {
    totals_[code] += std::max<int64_t>(0, total - kListedPerCode);
  }
}

void Findings::warn_of_keys(Code code, std::string_view what, std::span<const std::string> keys) {
  if (!keys.empty())
    add(make_finding(code, {.message = fmt::format("{}: {}", what, summarize_keys(keys))}));
}

bool Findings::has_errors() const {
  return std::any_of(listed_.begin(), listed_.end(),
                     [](const Finding& finding) { return finding.severity == Severity::error; });
}

void Findings::require_no_errors() const {
  if (!has_errors()) return;
  std::vector<Finding> errors = listed_;
  std::erase_if(errors, [](const Finding& finding) { return finding.severity != Severity::error; });
  throw DamagedError(std::move(errors));
}

void Findings::pool(Team& team) {
  Findings all;
  gather(team, *this, [&](const Findings& some) { all.add(some); });
  *this = broadcast(team, std::move(all));
}

Finding wrong_ndim_finding(const EntryInfo& entry, Dims offsets, Dims sizes) {
  return make_finding(Code::rank_mismatch,
                      {.key = entry.key,
                       .message = fmt::format(
                           "a chunk has offsets {} and sizes {}, but the tensor's shape is {}",
                           format_shape(offsets), format_shape(sizes), format_shape(entry.shape))});
}

Finding suspect_callable_warning(const std::string& file, std::span<const std::string> names) {
  Finding finding =
      make_finding(Code::suspect_callable,
                   {.message = fmt::format("its pickle names {}, which no checkpoint needs",
                                           printable(join(names, ", ")))});
  finding.file = file;
  return finding;
}

Finding record_finding(const Checkpoint& checkpoint, ChunkRef chunk, const Fault& fault) {
  const Record& record = checkpoint.records[chunk.chunk().record];
  const DataFile& file = checkpoint.files[record.file];
  Finding finding =
      make_finding(fault.code_or(Code::bad_record), {.key = chunk.entry->key, .file = file.name});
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
      finding.message += fmt::format(" (in {})", printable(checkpoint.path));
    }
    throw NamedDamage(std::move(findings));
  }
}

}  // namespace shardkit
