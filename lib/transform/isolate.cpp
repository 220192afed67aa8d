#include "lib/transform/isolate.hpp"

#include <numeric>
#include <unordered_map>

#include "lib/state_dict/builder.hpp"

namespace shardkit {
namespace {

class Isolator {
 public:
  explicit Isolator(const StateDict& source) : source_(source) {}

  StateDict run(const Entry& entry, std::span<const uint32_t> chunks) && {
    enter(source_.origin_of(entry));
    builder_.add_entry(copy_entry(entry, chunks));
    return std::move(builder_).finish();
  }

 private:
  void enter(const Origin& origin) {
    if (&origin == origin_) return;
    origin_ = &origin;
    builder_.add_origin({.path = origin.path,
                         .folder = origin.folder,
                         .make_parser = origin.make_parser,
                         .has_data = origin.has_data});
  }

  Entry copy_entry(const Entry& entry, std::span<const uint32_t> chunks) {
    Entry part = entry.emptied();
    for (const uint32_t index : chunks) {
      Chunk chunk = entry.chunks()[index];
      if (chunk.view != kNone) chunk.view = builder_.add_view(source_.own_view(chunk));
      if (chunk.record != kNone) chunk.record = copy_record(chunk.record);
      part.add_chunk(entry.boxes()[index], chunk);
    }
    return part;
  }

  uint32_t copy_record(uint32_t old) {
    if (!new_records_.contains(old)) {
      const ComputedRecord* computed = source_.computed(old);
      const uint32_t number =
          computed != nullptr ? copy_computed(*computed) : copy_stored(source_.record(old));
      new_records_[old] = number;
    }
    return new_records_[old];
  }

  uint32_t copy_stored(Record record) {
    if (!new_files_.contains(record.file)) {
      const DataFile& file = source_.file(record.file);
      enter(source_.origins()[file.origin]);
      new_files_[record.file] = builder_.add_file(file);
    }
    record.file = new_files_[record.file];
    return builder_.add_record(record);
  }

  uint32_t copy_computed(const ComputedRecord& old) {
    ComputedRecord record{.dtype = old.dtype, .shape = old.shape, .computation = old.computation};
    for (const Entry& input : old.inputs) {
      record.inputs.push_back(copy_entry(input, all_chunks(input)));
    }
    return builder_.add_computed(std::move(record));
  }

  const StateDict& source_;
  StateDictBuilder builder_;
  /// The source's origin, whose copy the builder is adding files to.
  const Origin* origin_ = nullptr;
  std::unordered_map<uint32_t, uint32_t> new_files_;
  std::unordered_map<uint32_t, uint32_t> new_records_;
};

}  // namespace

StateDict isolate(const StateDict& state_dict, const Entry& entry,
                  std::span<const uint32_t> chunks) {
  return Isolator(state_dict).run(entry, chunks);
}

std::vector<uint32_t> all_chunks(const Entry& entry) {
  std::vector<uint32_t> chunks(entry.chunks().size());
  std::iota(chunks.begin(), chunks.end(), 0);
  return chunks;
}

}  // namespace shardkit
