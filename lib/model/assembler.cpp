#include "lib/model/assembler.hpp"

namespace shardkit {

size_t EntryAssembler::declare(Entry entry, const std::string& file) {
  const auto [known, is_new] = by_key_.emplace(entry.key, checkpoint_.entries.size());
  if (is_new) {
    entry.boxes = BoxList(entry.shape.size());
    entry.chunks.clear();
    entry.replicas.clear();
    checkpoint_.add_entry(std::move(entry));
    return known->second;
  }
  Entry& first = checkpoint_.entries[known->second];
  const bool agrees =
      static_cast<EntryInfo&>(first) == entry && first.quantization == entry.quantization;
  if (!agrees && !first.unusable) {
    checkpoint_.report(make_finding(
        Code::record_mismatch,
        {.key = entry.key,
         .file = file,
         .message = fmt::format("it is {} here, and {} or of another scale in an earlier file",
                                describe_entry(entry), describe_entry(first))}));
  }
  first.unusable = first.unusable || entry.unusable || !agrees;
  return known->second;
}

void EntryAssembler::add_chunk(size_t entry, BoxView box, Chunk chunk) {
  Entry& target = checkpoint_.entries[entry];
  if (target.unusable) return;
  const size_t hash = (hash_dims(box.offsets()) * 31 + hash_dims(box.sizes())) * 31 + entry;
  for (auto [same, end] = by_box_.equal_range(hash); same != end; ++same) {
    const auto [other_entry, index] = same->second;
    if (other_entry != entry || !same_box(target.boxes[index], box)) continue;
    if (!box.empty()) target.replicas.push_back({index, chunk});
    return;
  }
  by_box_.emplace(hash, std::pair(entry, static_cast<uint32_t>(target.chunks.size())));
  target.add_chunk(box, chunk);
}

}  // namespace shardkit
