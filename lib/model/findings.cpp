#include "lib/model/findings.hpp"

#include <algorithm>

#include "lib/support/bytes.hpp"
#include "lib/text/format.hpp"
#include "lib/text/keys.hpp"

namespace shardkit {
namespace {

class NamedDamage : public DamagedError {
 public:
  using DamagedError::DamagedError;
};

void append_optional(std::string& out, const std::optional<std::string>& text) {
  append(out, text.has_value());
  if (text) append_sized(out, *text);
}

std::optional<std::string> take_optional(ByteReader& reader) {
  if (!reader.take<bool>()) return std::nullopt;
  return std::string(reader.take_sized());
}

void append_finding(std::string& out, const Finding& finding) {
  append(out, finding.severity);
  append_sized(out, finding.code);
  append_optional(out, finding.key);
  append_optional(out, finding.file);
  append_sized(out, finding.message);
  append(out, finding.bytes.value_or(ByteRange{-1, -1}));
  append<int64_t>(out, finding.region ? std::ssize(finding.region->sizes) : -1);
  for (size_t dim = 0; finding.region && dim < finding.region->sizes.size(); ++dim) {
    append(out, finding.region->offsets[dim]);
    append(out, finding.region->sizes[dim]);
  }
}

Finding take_finding(ByteReader& reader) {
  Finding finding{.severity = reader.take<Severity>(),
                  .code = std::string(reader.take_sized()),
                  .key = take_optional(reader),
                  .file = take_optional(reader),
                  .message = std::string(reader.take_sized())};
  if (const auto bytes = reader.take<ByteRange>(); bytes.length >= 0) finding.bytes = bytes;
  const auto ndim = reader.take<int64_t>();
  if (ndim >= 0) finding.region.emplace();
  for (int64_t dim = 0; dim < ndim; ++dim) {
    finding.region->offsets.push_back(reader.take<int64_t>());
    finding.region->sizes.push_back(reader.take<int64_t>());
  }
  return finding;
}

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

void Findings::warn_of_keys(const char* code, std::string_view what,
                            std::span<const std::string> keys) {
  if (!keys.empty()) add(make_warning(code, fmt::format("{}: {}", what, summarize_keys(keys))));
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

std::string Findings::serialize() const {
  std::string out;
  append(out, listed_.size());
  for (const Finding& finding : listed_) append_finding(out, finding);
  for (const auto& [code, total] : totals_) {
    append_sized(out, code);
    append(out, total);
  }
  return out;
}

Findings Findings::deserialize(std::string_view bytes) {
  ByteReader reader(bytes, "a message");
  Findings findings;
  findings.listed_.resize(reader.take<size_t>());
  for (Finding& finding : findings.listed_) finding = take_finding(reader);
  while (!reader.done()) {
    const std::string code(reader.take_sized());
    findings.totals_[code] = reader.take<int64_t>();
  }
  return findings;
}

void Findings::pool(Team& team) {
  Findings all;
  team.collect(serialize(), [&](std::string_view message) { all.add(deserialize(message)); });
  *this = deserialize(team.broadcast(all.serialize()));
}

Finding make_warning(std::string code, std::string message) {
  return {.severity = Severity::warning, .code = std::move(code), .message = std::move(message)};
}

Finding wrong_ndim_finding(const EntryInfo& entry, Dims offsets, Dims sizes) {
  return {.code = "rank-mismatch",
          .key = entry.key,
          .message =
              fmt::format("a chunk has offsets {} and sizes {}, but the tensor's shape is {}",
                          format_shape(offsets), format_shape(sizes), format_shape(entry.shape))};
}

Finding suspect_callable_warning(const std::string& file, std::span<const std::string> names) {
  Finding finding = make_warning(
      "suspect-callable",
      fmt::format("its pickle names {}, which no checkpoint needs", printable(join(names, ", "))));
  finding.file = file;
  return finding;
}

Finding record_finding(const Checkpoint& checkpoint, ChunkRef chunk, const Fault& fault) {
  const Record& record = checkpoint.records[chunk.chunk().record];
  const DataFile& file = checkpoint.files[record.file];
  Finding finding{.code = fault.code_or("bad-record"), .key = chunk.entry->key, .file = file.name};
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

std::string_view next_step(std::string_view code) {
  constexpr std::string_view kCopyAgain =
      "copy the file again from where it was saved, or use an earlier step";
  constexpr std::string_view kBadSave =
      "the job saved it wrongly: use another step, or leave the key out with --exclude";
  static const std::map<std::string_view, std::string_view> steps = {
      {"missing-metadata", "if the save has ended, it did not finish: use an earlier step"},
      {"bad-metadata", kCopyAgain},
      {"missing-file", kCopyAgain},
      {"truncated-file", kCopyAgain},
      {"bad-record", kCopyAgain},
      {"checksum", kCopyAgain},
      {"rank-mismatch", kBadSave},
      {"out-of-bounds", kBadSave},
      {"overlap", kBadSave},
      {"gap", kBadSave},
      {"missing-storage", kBadSave},
      {"record-mismatch", kBadSave},
      {"replica-mismatch", "the ranks disagree on it: leave the key out with --exclude"},
      {"limit", "no real checkpoint comes near this limit, so suspect the index"},
      {"unsafe-path", "do not load this checkpoint unless you trust where it came from"},
      {"suspect-callable", "do not load this checkpoint unless you trust where it came from"},
      {"unknown-transform", "load it with the extension that wrote it, and save it without"},
      {"non-finite", "if the run diverged, use an earlier step; if it is a mask, pass --exclude"},
      {"missing-key", "map the names with --rename, or pass --allow-partial"},
      {"size-mismatch", "check that both come from the same model configuration"},
      {"dtype-change", "PyTorch casts without a word; check that this is meant"},
      {"no-checksum", "compare it with a trusted copy, using diff --values"},
      {"not-portable", "`shardkit convert --to dcp` writes an index that every version opens"},
      {"rank-hole", "check that every rank took part in the save"},
  };
  const auto found = steps.find(code);
  return found == steps.end() ? "" : found->second;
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
