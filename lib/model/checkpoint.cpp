#include "lib/model/checkpoint.hpp"

#include <algorithm>

#include "lib/support/limits.hpp"
#include "lib/text/format.hpp"
#include "lib/text/keys.hpp"

namespace shardkit {

int64_t Entry::tensor_bytes() const {
  return is_tensor && !unusable ? volume(shape) * element_bytes(dtype) : 0;
}

int64_t Entry::box_bytes(BoxView box) const {
  const bool counts = is_tensor && !unusable && within_bounds(box, shape);
  return counts ? volume(box.sizes()) * element_bytes(dtype) : 0;
}

Entry make_entry(EntryInfo info) {
  Entry entry;
  entry.boxes = BoxList(info.shape.size());
  entry.stored_key = info.key;
  static_cast<EntryInfo&>(entry) = std::move(info);
  return entry;
}

uint32_t Checkpoint::add_file(DataFile file) {
  files.push_back(std::move(file));
  return static_cast<uint32_t>(files.size() - 1);
}

uint32_t Checkpoint::add_record(const Record& record) {
  if (std::ssize(records) >= limits::kChunks) {
    throw_damage(Code::limit, "it has more records than the limit of {}",
                 format_count(limits::kChunks));
  }
  records.push_back(record);
  return static_cast<uint32_t>(records.size() - 1);
}

uint32_t Checkpoint::add_view(View view) {
  views.push_back(std::move(view));
  return static_cast<uint32_t>(views.size() - 1);
}

void Checkpoint::report(Finding finding) {
  std::vector<std::string> keys;
  if (finding.key) keys.push_back(*finding.key);
  findings.push_back({std::move(finding), std::move(keys)});
}

Entry& Checkpoint::add_entry(Entry entry) {
  Shape solid = entry.shape;
  std::erase(solid, 0);
  const std::optional<int64_t> count = checked_volume(solid);
  if (entry.is_tensor && (!count || *count > limits::kTensorBytes / element_bytes(entry.dtype))) {
    entry.unusable = true;
    report(make_finding(
        Code::limit,
        {.key = entry.key,
         .message = fmt::format("the shape {} is negative or past the limit of {} a tensor",
                                format_shape(entry.shape), format_bytes(limits::kTensorBytes))}));
  }
  return entries.emplace_back(std::move(entry));
}

bool Checkpoint::can_read(uint32_t record) const {
  if (record == kNone || records[record].codec == Codec::unknown) return false;
  const DataFile& file = files[records[record].file];
  return file.content && range_within(records[record].stored, file.content->size());
}

int64_t Checkpoint::stored_bytes(const Chunk& chunk) const {
  return chunk.record == kNone ? 0 : records[chunk.record].stored.length;
}

bool Checkpoint::is_compressed(const Entry& entry) const {
  return std::any_of(entry.chunks.begin(), entry.chunks.end(), [&](const Chunk& chunk) {
    return chunk.record != kNone && records[chunk.record].codec != Codec::none;
  });
}

const Entry& Checkpoint::entry(const std::string& key) const {
  std::vector<std::string_view> keys;
  for (const Entry& candidate : entries) {
    if (candidate.key == key) return candidate;
    keys.push_back(candidate.key);
  }
  throw_cannot_run("{} has no key {}{}", printable(path), quote(key), did_you_mean(key, keys));
}

EntriesByKey entries_by_key(const std::vector<Entry>& entries) {
  EntriesByKey found(entries.size());
  for (const Entry& entry : entries) found.emplace(entry.key, &entry);
  return found;
}

std::vector<std::string> keys_where(const Checkpoint& checkpoint,
                                    const std::function<bool(const Entry&)>& matches) {
  std::vector<std::string> keys;
  for (const Entry& entry : checkpoint.entries) {
    if (matches(entry)) keys.push_back(entry.key);
  }
  return keys;
}

std::string join_path(const NestingPath& path) {
  std::vector<std::string> steps;
  for (const PathStep& step : path) {
    const auto* name = std::get_if<std::string>(&step);
    steps.push_back(name != nullptr ? *name : std::to_string(std::get<int64_t>(step)));
  }
  return join(steps, ".");
}

NestingPath path_or_key(const Entry& entry) {
  return entry.path.empty() ? NestingPath{entry.key} : entry.path;
}

std::string describe_entry(const EntryInfo& entry) {
  return entry.is_tensor ? fmt::format("{} {}", dtype_name(entry.dtype), format_shape(entry.shape))
                         : "an object";
}

}  // namespace shardkit
