#include "lib/copy/upload_rounds.hpp"

#include <algorithm>
#include <set>

#include "lib/base/limits.hpp"
#include "lib/copy/compress.hpp"
#include "lib/copy/upload_buffers.hpp"

namespace shardkit {
namespace {

void add_rounds(const CopyPlan& plan, std::span<const uint32_t> files, const UploadBudget& budget,
                std::vector<Round>& rounds) {
  const auto parts_of = [&](uint32_t file) {
    return ceil_div(plan.files[file].size, budget.part_bytes);
  };
  const auto largest_round = [&](int64_t count) {
    int64_t parts = 0;
    for (const uint32_t file : files) parts += ceil_div(parts_of(file), count);
    return parts;
  };
  const int64_t most_parts = std::max(budget.round_parts, std::ssize(files));
  int64_t count = ceil_div(largest_round(1), most_parts);
  while (largest_round(count) > most_parts) ++count;

  const size_t group = rounds.size();
  for (int64_t number = 0; number < count; ++number) {
    Round round{.group = group};
    for (const uint32_t file : files) {
      const int64_t first = ceil_div(parts_of(file) * number, count);
      const int64_t end = ceil_div(parts_of(file) * (number + 1), count);
      if (first == end) continue;
      const int64_t offset = first * budget.part_bytes;
      const int64_t length = std::min(end * budget.part_bytes, plan.files[file].size) - offset;
      round.ranges[file] = {offset, length};
      round.bytes += length;
      round.parts += end - first;
    }
    if (round.parts > 0) rounds.push_back(std::move(round));
  }
}

/// Keeps what CopyPlan::finish writes, until the parts that it lies in are filled.
class LateBytes final : public Writable {
 public:
  void write(uint32_t file, int64_t offset, std::span<const std::string_view> parts) override {
    for (const std::string_view part : parts) {
      writes_[file].emplace_back(offset, part);
      offset += std::ssize(part);
    }
  }

  void write_into(const OutputRanges& ranges, Writable& files) {
    for (const auto& [file, range] : ranges) {
      for (const auto& [offset, bytes] : writes_[file]) {
        write_within(ranges, file, offset, bytes, files);
      }
    }
  }

 private:
  std::map<uint32_t, std::vector<std::pair<int64_t, std::string>>> writes_;
};

/// The runtime with the memory that is left beside the parts. If there is little, all of it is kept
/// for reading, and the parts lie in scratch space.
Runtime beside_parts(Runtime runtime) {
  if (runtime.memory_bytes >= 64 * kMiB) runtime.memory_bytes /= 2;
  return runtime;
}

std::vector<Round> rounds_of_member(std::vector<Round> rounds, const Team& team) {
  std::vector<int64_t> bytes;
  for (const Round& round : rounds) bytes.push_back(round.bytes);
  const TaskRange mine = share_of(bytes, team);
  rounds.resize(mine.end);
  rounds.erase(rounds.begin(), rounds.begin() + static_cast<int64_t>(mine.begin));
  return rounds;
}

int64_t bytes_in(std::span<const Round> rounds) {
  int64_t bytes = 0;
  for (const Round& round : rounds) bytes += round.bytes;
  return bytes;
}

/// A slot's head holds the CRC of its data, so the part that it lies in cannot be sent until the
/// last of that data has been read. Each file keeps one such part from round to round. Any others
/// are given up, and filled again at the end, when all CRCs are known.
class PartCopy {
 public:
  PartCopy(Source& source, const CopyPlan& plan, UploadFiles& files)
      : source_(source),
        plan_(plan),
        files_(files),
        runtime_(beside_parts(source.runtime())),
        quiet_runtime_(without_progress(runtime_)),
        budget_(make_upload_budget(plan, files.limits(), source.state_dict().has_zstd())),
        rounds_(rounds_of_member(plan_rounds(plan, budget_), *runtime_.team)),
        reading_(quiet_runtime_, 0),
        // If the output is compressed, the size to send is unknown, so compressing shows progress.
        sending_(plan.zstd_level ? quiet_runtime_ : runtime_, bytes_in(rounds_)),
        copier_(source, plan, reading_),
        buffers_(files, runtime_, buffer_sizes(source.runtime().memory_bytes), sending_) {
    source.set_budget(make_budget(source.state_dict(), runtime_));
  }

  CopyOutcome run() {
    Team& team = *runtime_.team;
    CopyResult result{.stored = plan_.zstd_level ? compress() : planned_ranges(plan_)};
    fill_rounds();
    copier_.finish();
    if (plan_.frame) copier_.sums().spread_crcs(team);
    result.crcs = copier_.sums().crcs();
    fill_again(result);
    if (plan_.index_file && team.leads()) {
      std::string index;
      plan_.make_index(plan_, result, [&](std::string_view piece) { index += piece; });
      send_whole(*plan_.index_file, index);
    }
    buffers_.drain();
    return {.written_bytes = files_.finish(), .losses = copier_.sums().losses()};
  }

 private:
  [[nodiscard]] UploadBuffers::Sizes buffer_sizes(int64_t all_memory_bytes) const {
    std::map<size_t, std::set<uint32_t>> files_by_group;
    int64_t most_filled = 0;
    int64_t most_kept = 0;
    for (const Round& round : rounds_) {
      std::set<uint32_t>& files = files_by_group[round.group];
      for (const auto& [file, range] : round.ranges) files.insert(file);
      most_filled = std::max(most_filled, round.parts);
      if (plan_.frame) most_kept = std::max(most_kept, std::ssize(files));
    }
    int64_t cells = most_filled + most_kept;
    if (plan_.zstd_level) {
      cells = std::max(cells, std::min(budget_.most_files, std::ssize(plan_.files)));
    }
    constexpr int64_t kConnections = 16;
    constexpr int64_t kBytesPerConnection = 4 * kMiB;
    const int64_t most_connections = runtime_.threads > 0 ? runtime_.threads : kConnections;
    return {.part_bytes = budget_.part_bytes,
            .cells = cells + budget_.spare_parts,
            .memory_bytes = all_memory_bytes - runtime_.memory_bytes,
            .connections = static_cast<int>(
                std::clamp<int64_t>(all_memory_bytes / kBytesPerConnection, 1, most_connections))};
  }

  std::vector<ByteRange> compress() {
    const Streams streams{
        .write = std::bind_front(&UploadBuffers::append, &buffers_),
        .needs_order = true,
        .most_open = static_cast<size_t>(budget_.most_files),
        .most_held_bytes = budget_.most_files * budget_.part_bytes,
        .close = [&](uint32_t file, int64_t size) { buffers_.close(file, size); }};
    return copy_compressed(source_, copier_, plan_, runtime_, streams);
  }

  void fill(const OutputRanges& ranges) {
    for (const auto& [file, range] : ranges) buffers_.open(file, range);
    copier_.copy_ranges(ranges, buffers_);
  }

  void fill_rounds() {
    std::set<uint32_t> files_of_group;
    for (size_t i = 0; i < rounds_.size(); ++i) {
      fill(rounds_[i].ranges);
      for (const auto& [file, range] : rounds_[i].ranges) files_of_group.insert(file);
      // A file's last open part has the head of a slot that a later round is likely to complete.
      const bool goes_on = i + 1 < rounds_.size() && rounds_[i + 1].group == rounds_[i].group;
      for (const uint32_t file : files_of_group) {
        for (const ByteRange range : buffers_.discard(file, goes_on ? 1 : 0)) {
          const size_t turn = times_given_up_[file]++;
          given_up_[{rounds_[i].group, turn}][file] = range;
        }
      }
      if (!goes_on) files_of_group.clear();
    }
  }

  void fill_again(const CopyResult& result) {
    LateBytes late;
    if (plan_.finish && !given_up_.empty()) plan_.finish(result, late);
    for (const auto& [when, ranges] : given_up_) {
      fill(ranges);
      late.write_into(ranges, buffers_);
    }
    source_.state_dict().require_unchanged();
  }

  void send_whole(uint32_t file, std::string_view bytes) {
    buffers_.append(file, /*offset=*/0, bytes);
    buffers_.close(file, std::ssize(bytes));
  }

  Source& source_;
  const CopyPlan& plan_;
  UploadFiles& files_;
  Runtime runtime_;
  Runtime quiet_runtime_;
  UploadBudget budget_;
  std::vector<Round> rounds_;
  ProgressMeter reading_;
  ProgressMeter sending_;
  Copier copier_;
  UploadBuffers buffers_;
  std::map<uint32_t, size_t> times_given_up_;
  /// Keyed by group and turn, so that each value has at most one part of each file of one group.
  std::map<std::pair<size_t, size_t>, OutputRanges> given_up_;
};

}  // namespace

UploadBudget make_upload_budget(const CopyPlan& plan, UploadLimits limits, bool wants_long_rounds) {
  int64_t largest = 0;
  for (const OutputFile& file : plan.files) largest = std::max(largest, file.size);
  // What does not compress grows a little.
  if (plan.zstd_level) largest += largest / 16;
  const int64_t part_bytes = std::max(limits.usual_bytes, ceil_div(largest, limits.most_parts));
  const auto as_many_as = [&](int64_t usual_parts) {
    return std::max<int64_t>(1, usual_parts * limits.usual_bytes / part_bytes);
  };
  // Each file may also keep a part of the round before. With parts of 8 MiB, all take 1.6 GiB.
  constexpr int64_t kMostFiles = 96;
  constexpr int64_t kRoundParts = 16;
  constexpr int64_t kSpareParts = 8;
  return {.part_bytes = part_bytes,
          .most_files = as_many_as(kMostFiles),
          .round_parts = as_many_as(wants_long_rounds ? kMostFiles : kRoundParts),
          .spare_parts = as_many_as(kSpareParts)};
}

std::vector<Round> plan_rounds(const CopyPlan& plan, const UploadBudget& budget) {
  std::vector<bool> has_slots(plan.files.size());
  for (const Slot& slot : plan.slots) has_slots[slot.file] = true;
  // Files are grouped by whether they have slots and whether they need several parts, so that small
  // files and copied ones do not take the room of the large data files.
  std::map<std::pair<bool, bool>, std::vector<uint32_t>> kinds;
  for (uint32_t file = 0; file < plan.files.size(); ++file) {
    const int64_t size = plan.files[file].size;
    if (size == 0 || (has_slots[file] && plan.zstd_level)) continue;
    kinds[{has_slots[file], size > budget.part_bytes}].push_back(file);
  }
  std::vector<Round> rounds;
  for (const auto& [kind, files] : kinds) {
    const auto [are_data, are_large] = kind;
    const int64_t together = are_data ? budget.most_files : budget.spare_parts;
    for (int64_t first = 0; first < std::ssize(files); first += together) {
      const int64_t count = std::min(together, std::ssize(files) - first);
      add_rounds(plan, std::span(files).subspan(first, count), budget, rounds);
    }
  }
  return rounds;
}

CopyOutcome copy_in_upload_parts(Source& source, const CopyPlan& plan, UploadFiles& files) {
  return PartCopy(source, plan, files).run();
}

}  // namespace shardkit
