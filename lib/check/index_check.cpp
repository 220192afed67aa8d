#include "lib/check/index_check.hpp"

#include <algorithm>
#include <map>

#include "lib/base/text.hpp"
#include "lib/geometry/coverage.hpp"

namespace shardkit {
namespace {

/// The records of one file that cannot be reached. They get one finding, however many they are.
struct FileTrouble {
  ChunkRef first;
  const Entry* latest = nullptr;
  int64_t keys = 0;
  int64_t needed_bytes = 0;

  void add(ChunkRef chunk, ByteRange record) {
    if (keys == 0) first = chunk;
    if (chunk.entry != latest) ++keys;
    latest = chunk.entry;
    needed_bytes = std::max(needed_bytes, record.offset + record.length);
  }
};

Finding file_finding(const DataFile& file, const FileTrouble& trouble) {
  const std::string lost =
      trouble.keys == 1 ? quote(trouble.first.entry->key)
                        : fmt::format("{}, the first being {}", count_of(trouble.keys, "key"),
                                      quote(trouble.first.entry->key));
  if (!is_safe_path(file.name)) {
    return make_finding(
        Code::unsafe_path,
        {.file = file.name,
         .message = "the path leads outside the checkpoint; it is given for " + lost});
  }
  if (!file.content) {
    return make_finding(
        Code::missing_file,
        {.file = file.name, .message = "the file is missing; it holds data of " + lost});
  }
  constexpr int64_t kLargestLfsPointer = 200;
  const int64_t size = file.content->size();
  return make_finding(
      Code::truncated_file,
      {.file = file.name,
       .message = fmt::format(
           "the index needs {} bytes, but the file has {}{}; that cuts off data of {}",
           trouble.needed_bytes, size,
           size > 0 && size < kLargestLfsPointer ? " (is it a Git LFS pointer?)" : "", lost),
       .bytes = ByteRange{size, trouble.needed_bytes - size}});
}

void check_storage(const StateDict& state_dict, std::span<const Entry> entries,
                   Findings& findings) {
  std::map<uint32_t, FileTrouble> unreachable;
  for (const Entry* entry : state_dict.with_inputs(entries)) {
    if (entry->unusable()) continue;
    bool transform_reported = false;
    for_each_copy(*entry, [&](ChunkRef chunk) {
      const uint32_t number = chunk.chunk().record;
      if (state_dict.computed(number) != nullptr) return;
      if (state_dict.can_read(number) || (number == kNone && chunk.box().empty())) return;
      if (number == kNone) {
        Finding finding = make_finding(
            Code::missing_storage,
            {.key = entry->key, .message = "the index does not say where it is stored"});
        if (chunk.box().ndim() > 0) {
          finding.region = chunk.box().copy();
          finding.message = fmt::format("the index does not say where chunk {} is stored",
                                        to_string(chunk.box()));
        }
        findings.add(std::move(finding));
      } else if (const Record& record = state_dict.record(number); record.codec != Codec::unknown) {
        unreachable[record.file].add(chunk, record.stored);
      } else if (!transform_reported) {
        transform_reported = true;
        findings.add(record_finding(
            state_dict, chunk,
            Fault(Code::unknown_transform, "it went through a stream transform other than zstd")));
      }
    });
  }
  for (const auto& [file, trouble] : unreachable) {
    findings.add(file_finding(state_dict.file(file), trouble));
  }
}

/// If a lost file has been reported, the gaps that it leaves need no findings of their own. Its
/// finding may have been excluded along with some keys, though, and then they do.
bool gaps_are_explained(const StateDict& state_dict, const Findings& of_opening) {
  return state_dict.incomplete() && of_opening.has_errors();
}

}  // namespace

void check_geometry(const Entry& entry, bool report_gaps, Findings& findings) {
  if (!entry.is_tensor || entry.unusable()) return;
  Coverage coverage;
  try {
    coverage = find_coverage(entry.shape, entry.boxes());
  } catch (const Fault& fault) {
    findings.add(
        make_finding(fault.code_or(Code::limit), {.key = entry.key, .message = fault.what()}));
    return;
  }
  const auto named = [&](uint32_t chunk) {
    return fmt::format("{} of rank {}", to_string(entry.boxes()[chunk]),
                       entry.chunks()[chunk].rank);
  };
  const auto add = [&](Code code, Box region, std::string message) {
    findings.add(make_finding(
        code, {.key = entry.key, .message = std::move(message), .region = std::move(region)}));
  };
  for (const uint32_t chunk : coverage.out_of_bounds) {
    add(Code::out_of_bounds, entry.boxes()[chunk].copy(),
        fmt::format("chunk {} lies outside the shape {}", named(chunk), format_shape(entry.shape)));
  }
  for (const auto& [first, second] : coverage.overlaps) {
    const Box shared = intersection(entry.boxes()[first], entry.boxes()[second]);
    add(Code::overlap, shared,
        fmt::format("chunks {} and {} both hold {}", named(first), named(second),
                    to_string(shared)));
  }
  if (!report_gaps) return;
  for (const Box& gap : coverage.gaps) {
    add(Code::gap, gap,
        fmt::format("no chunk holds {} of the shape {}", to_string(gap),
                    format_shape(entry.shape)));
  }
}

Findings check_structure(const StateDict& state_dict, const Resources& resources) {
  constexpr size_t kEntriesPerTask = 128;
  Findings findings;
  for (const IndexFinding& found : state_dict.findings()) findings.add(found.finding);
  const bool report_gaps = !gaps_are_explained(state_dict, findings);

  const std::vector<const Entry*> entries = state_dict.with_inputs(state_dict.entries());
  std::vector<Findings> by_task(entries.size() / kEntriesPerTask + 1);
  parallel_for(by_task.size(), thread_count(resources), [&](int, size_t task) {
    const std::span<const Entry* const> rest = std::span(entries).subspan(task * kEntriesPerTask);
    for (const Entry* entry : rest.first(std::min(rest.size(), kEntriesPerTask))) {
      check_geometry(*entry, report_gaps, by_task[task]);
    }
  });
  for (const Findings& some : by_task) findings.add(some);
  return findings;
}

Findings check_index(const StateDict& state_dict, const Resources& resources) {
  Findings findings = check_structure(state_dict, resources);
  if (state_dict.has_data()) check_storage(state_dict, state_dict.entries(), findings);
  return findings;
}

Findings check_entry(const StateDict& state_dict, const Entry& entry) {
  Findings findings;
  const std::vector<const Entry*> needed = state_dict.with_inputs({&entry, 1});
  for (const IndexFinding& found : state_dict.findings()) {
    if (std::ranges::any_of(needed, [&](const Entry* one) { return found.scope.covers(*one); })) {
      findings.add(found.finding);
    }
  }
  const bool report_gaps = !gaps_are_explained(state_dict, findings);
  for (const Entry* one : needed) check_geometry(*one, report_gaps, findings);
  if (state_dict.has_data()) check_storage(state_dict, {&entry, 1}, findings);
  return findings;
}

bool tells_of_missing_values(const Finding& finding) {
  return has_code(finding, Code::no_data) || has_code(finding, Code::unread);
}

std::vector<Finding> opening_warnings(const StateDict& state_dict) {
  std::vector<Finding> warnings;
  for (const IndexFinding& found : state_dict.findings()) {
    if (code_of(found.finding).level == FindingLevel::opening) {
      warnings.push_back(found.finding);
    }
  }
  return warnings;
}

}  // namespace shardkit
