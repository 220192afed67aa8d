#include "lib/state_dict/findings.hpp"

#include <algorithm>

#include "lib/base/gather.hpp"
#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"

namespace shardkit {
namespace {

/// Damage whose messages already name their state dict.
class NamedDamage : public DamagedError {
 public:
  using DamagedError::DamagedError;
};

std::string kind_of(const Finding& finding) {
  return fmt::format("{} {}", finding.code, to_string(finding.severity));
}

}  // namespace

void Findings::add(Finding finding) {
  ++totals_[finding.code];
  // Each severity has its own room, lest many warnings hide an error of the same code.
  int64_t& count = listed_counts_[kind_of(finding)];
  if (count == kListedPerCode) return;
  ++count;
  listed_.push_back(std::move(finding));
}

void Findings::add(const Findings& other) {
  for (const auto& [code, total] : other.totals_) totals_[code] += total;
  for (const Finding& finding : other.listed_) {
    --totals_[finding.code];
    add(finding);
  }
}

void Findings::warn_of_keys(Code code, std::string_view what, std::span<const std::string> keys) {
  if (!keys.empty()) {
    add(make_finding(code, {.message = fmt::format("{}: {}", what, summarize_keys(keys))}));
  }
}

std::vector<Finding> Findings::take_out(Code code) {
  const auto first = std::stable_partition(
      listed_.begin(), listed_.end(), [&](const Finding& one) { return !has_code(one, code); });
  std::vector<Finding> taken(first, listed_.end());
  listed_.erase(first, listed_.end());
  for (const Finding& finding : taken) {
    totals_.erase(finding.code);
    listed_counts_.erase(kind_of(finding));
  }
  return taken;
}

void Findings::edit(const std::function<void(Finding&)>& change) {
  for (Finding& finding : listed_) change(finding);
}

bool Findings::has_errors() const {
  return std::any_of(listed_.begin(), listed_.end(),
                     [](const Finding& finding) { return finding.severity == Severity::error; });
}

std::vector<Finding> Findings::errors() const {
  std::vector<Finding> errors = listed_;
  std::erase_if(errors, [](const Finding& finding) { return finding.severity != Severity::error; });
  return errors;
}

void Findings::require_no_errors() const {
  if (has_errors()) throw DamagedError(errors());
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

Finding record_finding(const StateDict& state_dict, ChunkRef chunk, const Fault& fault) {
  const Record& record = state_dict.record(chunk.chunk().record);
  const DataFile& file = state_dict.file(record.file);
  Finding finding =
      make_finding(fault.code_or(Code::bad_record), {.key = chunk.entry->key, .file = file.name});
  if (state_dict.has_several_origins()) {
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

void with_path_context(const StateDict& state_dict, const std::function<void()>& work) {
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
