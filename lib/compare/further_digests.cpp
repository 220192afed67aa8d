#include "lib/compare/further_digests.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <map>

#include "lib/base/sha256.hpp"
#include "lib/base/text.hpp"
#include "lib/read/box_reader.hpp"
#include "lib/read/tiling.hpp"

namespace shardkit {
namespace {

/// Writers list chunks in any order, so the lines that describe them are sorted.
std::string digest_of_lines(std::vector<std::string> lines) {
  std::ranges::sort(lines);
  Sha256 hash;
  hash.add(join(lines, "\n"));
  return hash.finish();
}

std::string spell_box(BoxView box) {
  return fmt::format("{} {}", fmt::join(box.offsets(), ","), fmt::join(box.sizes(), ","));
}

std::string digest_of_record(ChunkRef chunk, RecordReader& reader) {
  std::string digest = with_file_context(reader.source().state_dict(), chunk, [&] {
    return reader.parser_of(chunk).value_digest(*read_whole_record(reader, chunk));
  });
  reader.drop_scratch();
  return digest;
}

/// Digests one stored copy of a chunk at a time.
class CopyDigester {
 public:
  explicit CopyDigester(Source& source) : source_(source), reader_(source) {}

  std::string digest(ChunkRef copy) {
    RecordReader& records = reader_.records();
    const Entry& entry = *copy.entry;
    if (!entry.is_tensor) return digest_of_record(copy, records);
    const TensorHeader header =
        with_file_context(source_.state_dict(), copy, [&] { return records.peek_header(copy); });
    if (!header.foreign_type.empty()) return digest_of_record(copy, records);

    Sha256 hash;
    if (header.quantization) hash.add(digest_of_scales({&*header.quantization, 1}));
    const int64_t tile_bytes = source_.budget().tile_bytes;
    for_each_band(copy.box(), tile_bytes / element_bytes(entry.dtype), BoxList(),
                  [&](const Box& band) {
                    source_.runtime().check_cancelled();
                    const std::span<char> room = band_.get(tile_bytes).first(entry.box_bytes(band));
                    reader_.read(copy, band, room.data());
                    hash.add(view_of(room));
                    reader_.known_crcs().clear();
                  });
    reader_.finish();
    return hash.finish();
  }

 private:
  Source& source_;
  BoxReader reader_;
  Buffer band_;
};

/// The replicas and the chunks that they copy, entry by entry.
std::vector<ChunkRef> list_replicated_copies(const StateDict& state_dict) {
  std::vector<ChunkRef> copies;
  for (const Entry* entry : state_dict.with_inputs(state_dict.entries())) {
    if (entry->replicas().empty()) continue;
    std::vector<bool> has_replica(entry->chunks().size());
    for (const Replica& replica : entry->replicas()) has_replica[replica.of] = true;
    for_each_copy(*entry, [&](ChunkRef copy) {
      if (copy.box().empty()) return;
      if (copy.is_replica() || has_replica[copy.copy]) copies.push_back(copy);
    });
  }
  return copies;
}

std::vector<std::string> digest_copies(Source& source, std::span<const ChunkRef> copies) {
  const auto cost = [](ChunkRef copy) { return copy.entry->box_bytes(copy.box()) + 1; };
  int64_t total_bytes = 0;
  for (const ChunkRef copy : copies) total_bytes += cost(copy);
  std::vector<std::string> digests(copies.size());
  ProgressMeter progress(source.runtime(), total_bytes);
  PerWorker<CopyDigester> digesters(source.budget().workers);
  source.settle();
  parallel_for(copies.size(), source.budget().workers, [&](int worker, size_t i) {
    digests[i] = digesters.get(worker, source).digest(copies[i]);
    progress.advance(cost(copies[i]));
  });
  source.settle();
  return digests;
}

/// For each entry with unequal replicas: a line for each copy that differs from its chunk.
std::map<const Entry*, std::vector<std::string>> describe_odd_copies(Source& source) {
  const std::vector<ChunkRef> copies = list_replicated_copies(source.state_dict());
  if (copies.empty()) return {};
  const std::vector<std::string> digests = digest_copies(source, copies);
  std::map<const Entry*, std::vector<std::string>> lines;
  // An entry's chunks are listed before its replicas, so they replace those of the entry before.
  std::map<uint32_t, std::string_view> digest_of_chunk;
  for (size_t i = 0; i < copies.size(); ++i) {
    const ChunkRef copy = copies[i];
    if (!copy.is_replica()) {
      digest_of_chunk[copy.copy] = digests[i];
    } else if (digests[i] != digest_of_chunk.at(copy.replica().of)) {
      lines[copy.entry].push_back(
          fmt::format("{} {} {}", spell_box(copy.box()), copy.chunk().rank, digests[i]));
    }
  }
  return lines;
}

}  // namespace

std::vector<Quantization> scales_of(const Entry& entry, RecordReader& reader) {
  std::vector<Quantization> scales;
  if (!reader.source().storage_layout_of(entry).quantization) return scales;
  for (uint32_t i = 0; i < entry.chunks().size(); ++i) {
    const ChunkRef chunk{&entry, i};
    if (chunk.box().empty()) continue;
    const TensorHeader header = with_file_context(reader.source().state_dict(), chunk,
                                                  [&] { return reader.peek_header(chunk); });
    if (scales.empty() || scales.back() != header.quantization) {
      scales.push_back(header.quantization.value_or(Quantization()));
    }
  }
  return scales;
}

std::string digest_of_scales(std::span<const Quantization> scales) {
  Sha256 hash;
  for (const Quantization& one : scales) {
    hash.add(fmt::format("{} {}\n", std::bit_cast<std::uint64_t>(one.scale), one.zero_point));
  }
  return hash.finish();
}

std::string digest_of_records(const Entry& entry, RecordReader& reader) {
  if (!entry.is_tensor) return digest_of_record({&entry, 0}, reader);
  std::vector<std::string> lines;
  for (uint32_t i = 0; i < entry.chunks().size(); ++i) {
    const ChunkRef chunk{&entry, i};
    if (chunk.box().empty()) continue;
    lines.push_back(spell_box(chunk.box()) + " " + digest_of_record(chunk, reader));
  }
  return digest_of_lines(std::move(lines));
}

std::vector<std::optional<std::string>> digest_unequal_replicas(Source& source) {
  const StateDict& state_dict = source.state_dict();
  std::vector<std::optional<std::string>> digests(state_dict.entries().size());
  const std::map<const Entry*, std::vector<std::string>> odd_copies = describe_odd_copies(source);
  if (odd_copies.empty()) return digests;
  for (const Entry& entry : state_dict.entries()) {
    std::vector<std::string> lines;
    for (const Entry* stored : state_dict.with_inputs({&entry, 1})) {
      if (const auto odd = odd_copies.find(stored); odd != odd_copies.end()) {
        lines.insert(lines.end(), odd->second.begin(), odd->second.end());
      }
    }
    if (!lines.empty()) digests[state_dict.position_of(entry)] = digest_of_lines(std::move(lines));
  }
  return digests;
}

std::string describe_unequal_replicas(bool in_a, bool in_b) {
  if (in_a && in_b) return "the ranks' copies are unequal in both, and not in the same way";
  return fmt::format("the ranks' copies are unequal only in the {}", in_a ? "first" : "second");
}

}  // namespace shardkit
