#include "lib/state_dict/builder.hpp"

#include <algorithm>
#include <map>
#include <stdexcept>

#include "lib/base/huge_pages.hpp"
#include "lib/base/limits.hpp"
#include "lib/base/text.hpp"
#include "lib/geometry/strided.hpp"

namespace shardkit {
namespace {

bool shows_part_of(const ComputedRecord& record, const View& view, Dims sizes) {
  if (view.strides.size() != sizes.size()) return false;
  const std::optional<int64_t> span = strided_span(sizes, view.strides);
  return span && range_within({view.offset, *span}, volume(record.shape));
}

}  // namespace

bool has_sane_size(const EntryInfo& tensor) {
  // A size of 0 does not excuse the others, since strides are made of them.
  int64_t bytes = element_bytes(tensor.dtype);
  for (const int64_t size : tensor.shape) {
    if (size < 0 || __builtin_mul_overflow(bytes, std::max<int64_t>(size, 1), &bytes)) return false;
  }
  return bytes <= limits::kTensorBytes;
}

StateDictBuilder::StateDictBuilder(Origin origin) { add_origin(std::move(origin)); }

StateDictBuilder StateDictBuilder::sharing_storage_of(const StateDict& source) {
  StateDictBuilder builder;
  builder.is_transform_ = true;
  StateDict& made = builder.state_dict_;
  made.origins_ = source.origins_;
  made.files_ = source.files_;
  made.records_ = source.records_;
  made.views_ = source.views_;
  made.computed_ = source.computed_;
  made.computed_depth_ = source.computed_depth_;
  made.has_zstd_ = source.has_zstd_;
  made.empty_containers_ = source.empty_containers_;
  made.incomplete_ = source.incomplete_;
  return builder;
}

StateDictBuilder StateDictBuilder::revising(const StateDict& source) {
  StateDictBuilder builder;
  builder.is_transform_ = true;
  builder.state_dict_ = source;
  return builder;
}

void StateDictBuilder::add_origin(Origin origin) {
  state_dict_.origins_.push_back(std::move(origin));
  first_entry_of_origin_ = state_dict_.entries_.size();
}

uint32_t StateDictBuilder::add_file(DataFile file) {
  return add_file(std::move(file), static_cast<uint32_t>(state_dict_.origins_.size() - 1));
}

uint32_t StateDictBuilder::add_file(DataFile file, uint32_t origin) {
  if (origin >= state_dict_.origins_.size()) throw std::logic_error("a file has no origin");
  file.origin = origin;
  return state_dict_.files_.add(std::move(file));
}

Chunk AdoptedStorage::renumbered(Chunk chunk) const {
  if (chunk.record != kNone) chunk.record += first_record;
  if (chunk.view != kNone) chunk.view += first_view;
  return chunk;
}

Entry AdoptedStorage::renumbered(Entry entry) const {
  for_each_copy(entry,
                [&](ChunkRef copy) { entry.place_copy(copy.copy, renumbered(copy.chunk())); });
  return entry;
}

AdoptedStorage StateDictBuilder::adopt_storage_of(const StateDict& other) {
  const auto first_origin = static_cast<uint32_t>(state_dict_.origins_.size());
  for (const Origin& one : other.origins()) add_origin(one);
  for (uint32_t i = 0; i < other.file_count(); ++i) {
    add_file(other.file(i), first_origin + other.file(i).origin);
  }
  return adopt_records_of(other);
}

AdoptedStorage StateDictBuilder::merge_storage_of(const StateDict& other,
                                                  const std::string& prefix) {
  for (uint32_t i = 0; i < other.file_count(); ++i) {
    DataFile file = other.file(i);
    file.name.insert(0, prefix);
    add_file(std::move(file));
  }
  return adopt_records_of(other);
}

AdoptedStorage StateDictBuilder::adopt_records_of(const StateDict& other) {
  const auto first_file = static_cast<uint32_t>(state_dict_.file_count() - other.file_count());
  const AdoptedStorage adopted{.first_record = static_cast<uint32_t>(state_dict_.record_count()),
                               .first_view = static_cast<uint32_t>(state_dict_.views_.size())};
  for (size_t i = 0; i < other.views_.size(); ++i) add_view(other.views_[i]);
  for (uint32_t i = 0; i < other.record_count(); ++i) {
    if (other.computed(i) != nullptr) {
      ComputedRecord computed = *other.computed(i);
      for (Entry& input : computed.inputs) input = adopted.renumbered(std::move(input));
      add_computed(std::move(computed));
    } else {
      Record record = other.record(i);
      record.file += first_file;
      add_record(record);
    }
  }
  return adopted;
}

uint32_t StateDictBuilder::add_record(const Record& record) {
  if (record.file >= state_dict_.file_count()) throw std::logic_error("a record is in no file");
  return append_record(record);
}

uint32_t StateDictBuilder::add_computed(ComputedRecord record) {
  if (!record.computation || !has_sane_size({.dtype = record.dtype, .shape = record.shape})) {
    throw std::logic_error("a computed record has no computation, or a bad shape");
  }
  for (const Entry& input : record.inputs) {
    for_each_copy(input, [&](ChunkRef copy) {
      check_chunk(input, copy.box(), copy.chunk());
      const uint32_t number = copy.chunk().record;
      if (!copy.is_replica() && !copy.box().empty() && !state_dict_.can_read(number)) {
        record.inputs_can_be_read = false;
      }
      if (const ComputedRecord* inner = state_dict_.computed(number)) {
        record.depth = std::max(record.depth, inner->depth + 1);
      }
    });
  }
  state_dict_.computed_depth_ = std::max(state_dict_.computed_depth_, record.depth);
  const int64_t bytes = volume(record.shape) * element_bytes(record.dtype);
  return append_record({.stored = {0, bytes},
                        .file = kNone,
                        .bare = true,
                        .computed = state_dict_.computed_.add(std::move(record))});
}

uint32_t StateDictBuilder::append_record(const Record& record) {
  if (state_dict_.record_count() >= static_cast<size_t>(limits::kChunks)) {
    throw_damage(Code::limit, "it has more records than the limit of {}",
                 format_count(limits::kChunks));
  }
  if (record.codec == Codec::zstd) state_dict_.has_zstd_ = true;
  return state_dict_.records_.add(record);
}

uint32_t StateDictBuilder::add_view(View view) { return state_dict_.views_.add(std::move(view)); }

void StateDictBuilder::reserve_entries(size_t count) {
  reserve_huge(state_dict_.entries_, count);
  state_dict_.by_key_.reserve(count);
}

void StateDictBuilder::check_chunk(const Entry& entry, BoxView box, const Chunk& chunk) const {
  const bool has_record = chunk.record == kNone || chunk.record < state_dict_.record_count();
  const bool has_view = chunk.view == kNone || chunk.view < state_dict_.views_.size();
  if (!has_record || !has_view || chunk.rank < 0 || chunk.rank >= limits::kRanks) {
    throw std::logic_error("a chunk names a record, view or rank that does not exist");
  }
  const ComputedRecord* computed = state_dict_.computed(chunk.record);
  if (computed == nullptr) return;
  if (!entry.is_tensor || entry.dtype != computed->dtype || chunk.view == kNone ||
      (!box.empty() && !shows_part_of(*computed, state_dict_.own_view(chunk), box.sizes()))) {
    throw std::logic_error("a chunk is no view of its computed record");
  }
}

void StateDictBuilder::check_entry(Entry& entry) {
  if (entry.shape.size() != entry.boxes().ndim()) {
    throw std::logic_error("an entry's boxes do not have the dims of its shape");
  }
  for_each_copy(entry, [&](ChunkRef copy) { check_chunk(entry, copy.box(), copy.chunk()); });
  const bool was_judged_before = is_transform_ && entry.unusable();
  if (!entry.is_tensor || was_judged_before || has_sane_size(entry)) return;
  entry.mark_unusable();
  report(make_finding(
      Code::limit,
      {.key = entry.key,
       .message = fmt::format("the shape {} is negative or past the limit of {} a tensor",
                              format_shape(entry.shape), format_bytes(limits::kTensorBytes))}));
}

void StateDictBuilder::admit(Entry& entry, size_t position) {
  check_entry(entry);
  const auto has_its_key = [&](size_t other) {
    return state_dict_.entries_[other].key == entry.key;
  };
  if (state_dict_.by_key_.find_or_add(hash_text(entry.key), position, has_its_key) != position) {
    throw_cannot_run("two values have the key {}", quote(entry.key));
  }
}

size_t StateDictBuilder::add_entry(Entry entry) {
  const size_t position = state_dict_.entries_.size();
  admit(entry, position);
  state_dict_.entries_.push_back(std::move(entry));
  return position;
}

void StateDictBuilder::add_entries(std::vector<Entry> entries) {
  if (!state_dict_.entries_.empty()) {
    for (Entry& entry : entries) add_entry(std::move(entry));
    return;
  }
  // Taking the list over spares holding it twice.
  std::vector<Entry>& all = state_dict_.entries_;
  all = std::move(entries);
  state_dict_.by_key_.reserve(all.size());
  for (size_t position = 0; position < all.size(); ++position) admit(all[position], position);
}

std::vector<Entry> StateDictBuilder::take_entries() {
  state_dict_.by_key_ = PositionIndex();
  first_entry_of_origin_ = 0;
  by_box_ = PositionIndex();
  boxes_.clear();
  return std::exchange(state_dict_.entries_, {});
}

void StateDictBuilder::replace_entry(Entry entry) {
  const Entry* old = state_dict_.find(entry.key);
  if (old == nullptr) throw std::logic_error("there is no entry to replace");
  check_entry(entry);
  state_dict_.entries_[state_dict_.position_of(*old)] = std::move(entry);
}

void StateDictBuilder::add_empty_container(EmptyContainer container) {
  state_dict_.empty_containers_.push_back(std::move(container));
}

size_t StateDictBuilder::declare(const Entry& entry, const std::string& file) {
  const Entry* known = state_dict_.find(entry.key);
  // Only the files of one origin can make up an entry together.
  if (known == nullptr || state_dict_.position_of(*known) < first_entry_of_origin_) {
    return add_entry(entry.emptied());
  }

  const size_t position = state_dict_.position_of(*known);
  const bool agrees = static_cast<const EntryInfo&>(*known) == entry &&
                      known->traits().quantization == entry.traits().quantization;
  if (!agrees && !known->unusable()) {
    report(make_finding(
        Code::record_mismatch,
        {.key = entry.key,
         .file = file,
         .message = fmt::format("it is {} here, and {} or of another scale in an earlier file",
                                describe_entry(entry), describe_entry(*known))}));
  }
  if (!agrees || entry.unusable()) state_dict_.entries_[position].mark_unusable();
  return position;
}

std::optional<size_t> StateDictBuilder::find_declared(const EntryInfo& entry) const {
  const Entry* known = state_dict_.find(entry.key);
  if (known == nullptr || state_dict_.position_of(*known) < first_entry_of_origin_ ||
      static_cast<const EntryInfo&>(*known) != entry || known->traits().quantization) {
    return std::nullopt;
  }
  return state_dict_.position_of(*known);
}

void StateDictBuilder::add_chunk(size_t entry, BoxView box, Chunk chunk) {
  Entry& target = state_dict_.entries_.at(entry);
  if (target.unusable()) return;
  check_chunk(target, box, chunk);
  const size_t hash = (hash_dims(box.offsets()) * 31 + hash_dims(box.sizes())) * 31 + entry;
  const size_t known = by_box_.find_or_add(hash, boxes_.size(), [&](size_t other) {
    return boxes_[other].entry == entry && same_box(target.boxes()[boxes_[other].chunk], box);
  });
  if (known < boxes_.size()) {
    if (!box.empty()) target.add_replica(boxes_[known].chunk, chunk);
    return;
  }
  boxes_.push_back({static_cast<uint32_t>(entry), static_cast<uint32_t>(target.chunks().size())});
  target.add_chunk(box, chunk);
}

void StateDictBuilder::add_counter_copy(CounterCopy copy) {
  state_dict_.counter_copies_.push_back(std::move(copy));
}

void StateDictBuilder::add_working_copy(WorkingCopy copy) {
  check_entry(copy.weights);
  state_dict_.working_copies_.push_back(std::move(copy));
}

void StateDictBuilder::add_unlisted(Entry entry) {
  check_entry(entry);
  state_dict_.unlisted_.push_back(std::move(entry));
}

void StateDictBuilder::add_keyless(KeylessValue value) {
  const auto [first, is_new] =
      first_keyless_digests_.try_emplace({value.key, value.kind}, value.sha256);
  const bool is_entry = value.kind == KeylessKind::copy && value.rank == 0;
  if (is_new ? !is_entry : first->second != value.sha256) {
    origin().keyless_values.push_back(std::move(value));
  }
}

void StateDictBuilder::report(Finding finding) {
  KeyScope scope;
  if (finding.key) scope.keys.push_back(*finding.key);
  report(std::move(finding), std::move(scope));
}

void StateDictBuilder::report(Finding finding, KeyScope scope) {
  state_dict_.findings_.push_back({std::move(finding), std::move(scope)});
}

void StateDictBuilder::withdraw(Code code) {
  std::erase_if(state_dict_.findings_,
                [&](const IndexFinding& found) { return has_code(found.finding, code); });
}

void StateDictBuilder::keep_findings_of(const StateDict& source) {
  for (const IndexFinding& found : source.findings()) report(found.finding, found.scope);
}

void StateDictBuilder::limit_total_size() {
  int64_t total = 0;
  for (const Entry& entry : state_dict_.entries_) {
    total = std::min(total + entry.tensor_bytes(), limits::kStateDictBytes + 1);
  }
  if (total <= limits::kStateDictBytes) return;
  for (Entry& entry : state_dict_.entries_) entry.mark_unusable();
  report(make_finding(Code::limit, {.message = "its tensors add up past the limit of " +
                                               format_bytes(limits::kStateDictBytes)}));
}

/// If every file under a prefix is lost, no entry has that prefix, and nothing tells which keys are
/// gone. The findings about those files must then stand in the way of every job.
void StateDictBuilder::widen_empty_scopes() {
  std::map<std::string, bool> has_entries;
  for (IndexFinding& found : state_dict_.findings_) {
    if (found.scope.prefix.empty()) continue;
    const auto [known, is_new] = has_entries.try_emplace(found.scope.prefix);
    if (is_new) known->second = state_dict_.has_entry_in(found.scope);
    if (!known->second) found.scope = {};
  }
}

StateDict StateDictBuilder::finish() && {
  if (state_dict_.origins_.empty()) throw std::logic_error("a checkpoint has no origin");
  limit_total_size();
  widen_empty_scopes();
  return std::move(state_dict_);
}

}  // namespace shardkit
