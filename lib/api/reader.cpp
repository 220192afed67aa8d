#include "shardkit/reader.hpp"

#include <algorithm>
#include <map>
#include <mutex>
#include <set>
#include <tuple>

#include "lib/base/text.hpp"
#include "lib/check/counters.hpp"
#include "lib/check/index_check.hpp"
#include "lib/check/replicas.hpp"
#include "lib/geometry/box_index.hpp"
#include "lib/inventory/checkpoint.hpp"
#include "lib/read/record_reader.hpp"
#include "lib/read/scan.hpp"
#include "lib/read/storage_layouts.hpp"
#include "lib/read/tiling.hpp"
#include "lib/read/waived_crcs.hpp"
#include "lib/read/walk.hpp"
#include "lib/read/whole_box.hpp"
#include "lib/state_dict/builder.hpp"
#include "lib/transform/isolate.hpp"

namespace shardkit {

using TakeElements = std::function<void(std::span<const std::byte>)>;

namespace {

/// Where the elements of a box go, in order: to a function, or else into a buffer.
struct Destination {
  std::byte* buffer = nullptr;
  TakeElements take = {};

  void give(std::span<const std::byte> elements) {
    if (take) return take(elements);
    buffer = std::ranges::copy(elements, buffer).out;
  }
};

/// Reads a box of the source's one entry. Given `gathered_bytes`, the threads fill that much at a
/// time for a function too.
void read_elements(Source& source, const Box& box, int64_t gathered_bytes, Destination to) {
  const Entry& entry = source.state_dict().entries()[0];
  source.stream_shared_records();
  const std::vector<WalkItem> items{{.entry = &entry, .in_order = true, .region = box}};
  // For a small box, the order in which it is stored is not worth another look at a header.
  if (box.sizes.size() > 1 && entry.box_bytes(box) > source.budget().tile_bytes) {
    read_storage_layouts(source);
    make_room_for_bands(source, items);
  }
  ProgressMeter progress(source.runtime(), walk_bytes(source, items));
  if (!can_share_bands(source, entry) || (to.take && gathered_bytes == 0)) {
    const auto give = [&](int, const Tile& tile) {
      to.give(std::as_bytes(std::span(tile.elements)));
    };
    walk_tensors(source, items, {.take = give}, progress);
  } else if (!to.take) {
    read_whole_box(source, entry, box, reinterpret_cast<char*>(to.buffer), progress);
  } else {
    Buffer gathered;
    for_each_band(box, gathered_bytes / element_bytes(entry.dtype), BoxList(),
                  [&](const Box& band) {
                    const std::span<char> elements = gathered.get(entry.box_bytes(band));
                    read_whole_box(source, entry, band, elements.data(), progress);
                    to.give(std::as_bytes(elements));
                  });
  }
}

}  // namespace

/// Reads the values of one part.
class PartReader {
 public:
  /// `runtime` must outlive the reader.
  PartReader(const PartView& view, const Runtime& runtime)
      : owned_(view.shown), stored_(view.stored), state_dict_(*owned_), runtime_(runtime) {}

  [[nodiscard]] bool contains(const std::string& key) const {
    return state_dict_.find(key) != nullptr;
  }

  const Entry& sound_entry(const std::string& key) {
    // The key may be missing because of some damage, which is then the better explanation.
    if (!contains(key)) check_structure(state_dict_, runtime_).require_no_errors();
    const Entry& entry = state_dict_.entry(key);
    const std::lock_guard lock(mutex_);
    if (!checked_.contains(&entry)) {
      check_entry(state_dict_, entry).require_no_errors();
      checked_.try_emplace(&entry, entry.boxes());
    }
    return entry;
  }

  ReadReport read_box(const std::string& key, const Box& box, std::span<std::byte> out) {
    const DType dtype = sound_entry(key).dtype;
    const std::optional<int64_t> count = checked_volume(box.sizes);
    const int64_t width = element_bytes(dtype);
    if (std::ssize(out) % width != 0 || count != std::ssize(out) / width) {
      throw_cannot_run("a buffer of {} bytes does not suit {} {}", out.size(), dtype_name(dtype),
                       format_shape(box.sizes));
    }
    return read(key, box, {.buffer = out.data()});
  }

  ReadReport read(const std::string& key, const Box& box, Destination to) {
    const Entry& entry = sound_entry(key);
    if (!entry.is_tensor) throw_cannot_run("{} is no tensor", quote(key));
    if (!has_ndim(box, entry.shape.size()) || !within_bounds(box, entry.shape)) {
      throw_cannot_run("offsets {} and sizes {} are not within {} of shape {}",
                       format_shape(box.offsets), format_shape(box.sizes), quote(key),
                       format_shape(entry.shape));
    }
    const bool is_whole = box.sizes == entry.shape;
    const StateDict part =
        isolate(state_dict_, entry, is_whole ? all_chunks(entry) : chunks_crossing(entry, box));
    // A slow store's elements are gathered in half of the memory before they are given in order.
    const bool gathers = to.take && part.latency() == Latency::network &&
                         runtime_.memory_bytes >= 2 * least_memory(part);
    Runtime runtime = runtime_;
    if (gathers) runtime.memory_bytes /= 2;
    Source source(part, runtime);
    // A small box waits until its records are checked, so that no damaged value of it is shown.
    const bool is_held_back = entry.box_bytes(box) <= source.budget().tile_bytes;
    std::vector<std::byte> held_back(is_held_back ? entry.box_bytes(box) : 0);
    read_elements(source, box, gathers ? runtime.memory_bytes : 0,
                  is_held_back ? Destination{.buffer = held_back.data()} : to);
    recall_sound_records(source);
    if (is_whole) waive_costly_records(source, part.entries()[0]);
    if (is_whole || waive_all_but_small_records(source, part.entries()[0], box)) {
      verify_rest(source);
    }
    remember_sound_records(source);
    if (!held_back.empty()) to.give(held_back);
    const std::optional<Finding> unchecked = unchecked_warning(source, part.entries()[0], box);
    return unchecked ? ReadReport{{*unchecked}} : ReadReport();
  }

  ReadReport check_copies(const std::string& key) {
    const Entry& entry = sound_entry(key);
    Findings findings = compare_small_replicas(entry);
    for (const KeylessValue& value : stored_->origin().keyless_values) {
      if (value.kind != KeylessKind::copy || value.key != entry.stored_key()) continue;
      findings.add(as_warning(make_finding(
          Code::replica_mismatch, {.key = key,
                                   .file = value.file,
                                   .message = "this copy differs from the one that is given"})));
      break;
    }
    findings.require_no_errors();
    const bool may_count = entry.agreement == Agreement::counter || !entry.is_tensor;
    if (may_count && !findings.listed().empty()) {
      check_counters(*stored_, runtime_).findings.require_no_errors();
    }
    return {findings.listed()};
  }

  std::string object_json(const std::string& key) {
    const Entry& entry = sound_entry(key);
    if (entry.is_tensor) throw_cannot_run("{} is a tensor, not an object", quote(key));
    const StateDict part = isolate(state_dict_, entry, all_chunks(entry));
    Source source(part, runtime_);
    RecordReader reader(source);
    const ChunkRef chunk{part.entries().data(), 0};
    const std::unique_ptr<Readable> record = read_whole_record(reader, chunk);
    try {
      return reader.parser_of(chunk).value_as_json(*record);
    } catch (const Fault& fault) {
      throw_cannot_run("{} cannot be shown as JSON: {}", quote(key), fault.what());
    }
  }

 private:
  /// A record's file, offset and length. Its number would not do, since each read has its own.
  using RecordPlace = std::tuple<const Readable*, int64_t, int64_t>;

  static std::optional<RecordPlace> place_of(const StateDict& part, uint32_t number) {
    if (part.computed(number) != nullptr) return std::nullopt;
    const Record& record = part.record(number);
    return RecordPlace(part.file(record.file).content.get(), record.stored.offset,
                       record.stored.length);
  }

  [[nodiscard]] Findings compare_small_replicas(const Entry& entry) const {
    constexpr int64_t kMostBytes = 4 * kMiB;
    int64_t bytes = 0;
    for_each_copy(entry, [&](ChunkRef copy) {
      bytes +=
          entry.is_tensor ? entry.box_bytes(copy.box()) : state_dict_.stored_bytes(copy.chunk());
    });
    if (entry.replicas().empty() || bytes > kMostBytes) return {};
    StateDictBuilder builder = StateDictBuilder::sharing_storage_of(state_dict_);
    builder.add_entry(entry);
    const StateDict alone = std::move(builder).finish();
    Source source(alone, runtime_);
    return compare_replicas(source);
  }

  void recall_sound_records(Source& source) {
    const std::lock_guard lock(mutex_);
    for (uint32_t record = 0; record < source.state_dict().record_count(); ++record) {
      const std::optional<RecordPlace> place = place_of(source.state_dict(), record);
      if (place && sound_records_.contains(*place)) source.set_state(record, RecordState::sound);
    }
  }

  void remember_sound_records(const Source& source) {
    const std::lock_guard lock(mutex_);
    for (uint32_t record = 0; record < source.state_dict().record_count(); ++record) {
      const std::optional<RecordPlace> place = place_of(source.state_dict(), record);
      if (place && source.state(record) == RecordState::sound) sound_records_.insert(*place);
    }
  }

  std::vector<uint32_t> chunks_crossing(const Entry& entry, const Box& box) {
    // An empty box may lie anywhere, even where the search's sums would overflow.
    if (BoxView(box).empty()) return {};
    const std::lock_guard lock(mutex_);
    return checked_.at(&entry).find(box);
  }

  std::shared_ptr<const StateDict> owned_;
  std::shared_ptr<const StateDict> stored_;
  const StateDict& state_dict_;
  const Runtime& runtime_;
  std::mutex mutex_;
  /// The entries that have proved sound, each with the index of its chunks.
  std::map<const Entry*, BoxIndex> checked_;
  /// The records whose CRCs earlier reads have checked, so that no later one reads them whole.
  std::set<RecordPlace> sound_records_;
};

class Reader::State {
 public:
  State(std::shared_ptr<const Checkpoint> checkpoint, const Resources& resources)
      : checkpoint_(std::move(checkpoint)), runtime_{resources} {
    if (!resources.progress) return;
    // Each read has a meter of its own, but the callback is promised one caller at a time.
    runtime_.progress = [this, progress = resources.progress](int64_t done, int64_t total) {
      const std::lock_guard lock(progress_mutex_);
      progress(done, total);
    };
  }

  /// Gives `work` the reader of the part that has the key.
  template <class Work>
  auto with_part_of(const std::string& key, const Work& work) {
    const Part& part = checkpoint_->part_with_key(key);
    std::unique_lock lock(mutex_);
    std::optional<PartReader>& reader = parts_[&part];
    if (!reader) reader.emplace(checkpoint_->readable_view(part), runtime_);
    lock.unlock();
    return placing_damage(checkpoint_->inventory(), part, [&] { return work(*reader); });
  }

  [[nodiscard]] bool contains(const std::string& key) const {
    return std::ranges::any_of(checkpoint_->inventory().parts, [&](const Part& part) {
      const std::shared_ptr<const StateDict> shown = checkpoint_->view(part).shown;
      return shown && shown->find(key) != nullptr;
    });
  }

 private:
  std::shared_ptr<const Checkpoint> checkpoint_;
  Runtime runtime_;
  std::mutex progress_mutex_;
  std::mutex mutex_;
  std::map<const Part*, std::optional<PartReader>> parts_;
};

Reader::Reader(std::shared_ptr<const Checkpoint> checkpoint, const Resources& resources) {
  if (!checkpoint) throw_cannot_run("a reader needs a checkpoint");
  state_ = std::make_shared<State>(std::move(checkpoint), resources);
}

bool Reader::contains(const std::string& key) const { return state_->contains(key); }

EntryInfo Reader::entry(const std::string& key) const {
  return state_->with_part_of(key,
                              [&](PartReader& part) { return EntryInfo(part.sound_entry(key)); });
}

ReadReport Reader::read_box(const std::string& key, const Box& box,
                            std::span<std::byte> out) const {
  return state_->with_part_of(key, [&](PartReader& part) { return part.read_box(key, box, out); });
}

ReadReport Reader::stream_box(const std::string& key, const Box& box,
                              const TakeElements& take) const {
  return state_->with_part_of(
      key, [&](PartReader& part) { return part.read(key, box, {.take = take}); });
}

ReadReport Reader::check_copies(const std::string& key) const {
  return state_->with_part_of(key, [&](PartReader& part) { return part.check_copies(key); });
}

std::string Reader::object_json(const std::string& key) const {
  return state_->with_part_of(key, [&](PartReader& part) { return part.object_json(key); });
}

ReadReport read_box(const Checkpoint& checkpoint, const std::string& key, const Box& box,
                    std::span<std::byte> out, const Resources& resources) {
  // The reader does not outlive this call, so it need not own the checkpoint.
  return Reader({std::shared_ptr<void>(), &checkpoint}, resources).read_box(key, box, out);
}

}  // namespace shardkit
