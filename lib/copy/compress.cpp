#include "lib/copy/compress.hpp"

#define ZSTD_STATIC_LINKING_ONLY  // for the estimate of a context's size
#include <zstd.h>

#include <algorithm>
#include <condition_variable>
#include <utility>

#include "lib/base/gather.hpp"
#include "lib/base/text.hpp"
#include "lib/copy/output_ranges.hpp"
#include "lib/io/direct_io.hpp"
#include "lib/io/spill_buffer.hpp"

namespace shardkit {
namespace {

/// Some ranges of an output, end to end. What is written outside them is dropped.
class Spool final : public Writable {
 public:
  Spool(const Runtime& runtime, int64_t memory_bytes) : bytes_(runtime, memory_bytes) {}

  /// Makes room for `ranges`, in place of the ranges before.
  void hold(OutputRanges ranges);

  void write(uint32_t file, int64_t offset, std::span<const std::string_view> parts) override;
  [[nodiscard]] Slice slice(uint32_t file, ByteRange range) const;

 private:
  SpillBuffer bytes_;
  OutputRanges ranges_;
  /// For each file, what to add to an offset in it to get the offset in `bytes_`.
  std::map<uint32_t, int64_t> shifts_;
};

void Spool::hold(OutputRanges ranges) {
  ranges_ = std::move(ranges);
  shifts_.clear();
  int64_t size = 0;
  for (const auto& [file, range] : ranges_) {
    shifts_[file] = size - range.offset;
    size += range.length;
  }
}

void Spool::write(uint32_t file, int64_t offset, std::span<const std::string_view> parts) {
  const ByteRange kept = clip(&ranges_, file, {offset, total_size(parts)});
  if (kept.length == 0) return;
  bytes_.write(kept.offset + shifts_.at(file), cut_out(parts, {kept.offset - offset, kept.length}));
}

Slice Spool::slice(uint32_t file, ByteRange range) const {
  return bytes_.slice({range.offset + shifts_.at(file), range.length});
}

/// The plain bytes in each zstd frame. Changing this changes the bytes that a run writes.
constexpr int64_t kFrameBytes = kMiB;
/// The most that a frame of kFrameBytes can take once it is compressed.
constexpr int64_t kPackedBytes = ZSTD_COMPRESSBOUND(kFrameBytes);

/// The plain bytes that become one zstd frame.
struct PlainFrame {
  size_t slot = 0;
  uint32_t file = 0;
  ByteRange range;
  ByteRange stored = {};  ///< Where the frame lies once it is compressed.
};
using PlainFrames = std::vector<PlainFrame>;

int64_t bytes_of(std::span<const PlainFrame> frames) {
  int64_t bytes = 0;
  for (const PlainFrame& frame : frames) bytes += frame.range.length;
  return bytes;
}

OutputRanges ranges_of(const PlainFrames& frames) {
  OutputRanges ranges;
  for (const PlainFrame& frame : frames) {
    const auto range = ranges.try_emplace(frame.file, ByteRange{frame.range.offset, 0});
    range.first->second.length += frame.range.length;
  }
  return ranges;
}

/// Neighbouring frames of a file, which one thread compresses and writes at once.
struct FrameBatch {
  size_t turn = 0;  ///< How many batches of the round come before it in its file.
  std::span<PlainFrame> frames;
};

/// Sorts `frames` by file. The batches take the files by turns, so threads seldom wait for one.
std::vector<FrameBatch> make_batches(PlainFrames& frames) {
  std::ranges::stable_sort(frames, {}, &PlainFrame::file);
  std::vector<FrameBatch> batches;
  int64_t room = 0;
  for (PlainFrame& frame : frames) {
    const auto bound = static_cast<int64_t>(ZSTD_compressBound(frame.range.length));
    const bool is_same_file = !batches.empty() && batches.back().frames[0].file == frame.file;
    if (!is_same_file || bound > room) {
      batches.push_back({is_same_file ? batches.back().turn + 1 : 0, {&frame, size_t{0}}});
      room = kPackedBytes;
    }
    std::span<PlainFrame>& batch = batches.back().frames;
    batch = {batch.data(), batch.size() + 1};
    room -= bound;
  }
  std::ranges::stable_sort(batches, {}, &FrameBatch::turn);
  return batches;
}

class FrameCompressor {
 public:
  explicit FrameCompressor(int level) : context_(ZSTD_createCCtx(), ZSTD_freeCCtx), level_(level) {
    if (!context_) throw std::bad_alloc();
  }

  /// Returns the frames end to end, and gives each its stored length.
  std::string_view compress(const Spool& spool, std::span<PlainFrame> frames) {
    const std::span<char> packed = packed_.get(kPackedBytes);
    size_t used = 0;
    for (PlainFrame& frame : frames) {
      const Slice slice = spool.slice(frame.file, frame.range);
      const std::string_view plain = slice.peek(0, spilled_.get(kFrameBytes).first(slice.size()));
      const size_t size =
          ZSTD_compressCCtx(context_.get(), packed.data() + used, packed.size() - used,
                            plain.data(), plain.size(), level_);
      if (ZSTD_isError(size) != 0) {
        throw_cannot_run("zstd cannot compress: {}", ZSTD_getErrorName(size));
      }
      frame.stored.length = static_cast<int64_t>(size);
      used += size;
    }
    return {packed.data(), used};
  }

 private:
  std::unique_ptr<ZSTD_CCtx, size_t (*)(ZSTD_CCtx*)> context_;
  int level_;
  Buffer spilled_;
  Buffer packed_;
};

/// Lets numbered tasks through one step in the order of their numbers.
class Turnstile {
 public:
  template <class Step>
  void pass(size_t number, const Step& step) {
    std::unique_lock lock(mutex_);
    turned_.wait(lock, [&] { return next_ == number; });
    // The turn is used up even if the step throws. The next one waits for the lock.
    ++next_;
    turned_.notify_all();
    step();
  }

 private:
  std::mutex mutex_;
  std::condition_variable turned_;
  size_t next_ = 0;
};

/// The memory that one thread needs to compress at `level`.
int64_t compressor_bytes(int level) {
  const auto context_bytes = static_cast<int64_t>(
      ZSTD_estimateCCtxSize_usingCParams(ZSTD_getCParams(level, kFrameBytes, 0)));
  return context_bytes + kFrameBytes + kPackedBytes;
}

/// How many plain bytes are laid out before they are compressed.
struct RoundSizes {
  /// Only slots that must be filled together make a larger round.
  int64_t usual_bytes = 0;
  /// What a round has beyond this lies in scratch space.
  int64_t memory_bytes = 0;
};

/// Reading and compressing take turns beside a round. `spare_bytes` is what reading leaves.
RoundSizes choose_round_sizes(const CopyPlan& plan, const Resources& resources, int threads,
                              int64_t spare_bytes) {
  // With so many frames, threads seldom wait for a round's end.
  constexpr int64_t kUsualFramesPerThread = 16;
  constexpr int64_t kLeastFramesPerThread = 2;
  const int64_t wanted_bytes = kUsualFramesPerThread * threads * kFrameBytes;
  int64_t largest_item = 0;
  for (const CopyItem& item : plan.items) {
    int64_t bytes = 0;
    for (size_t i = 0; i < item.slot_count(); ++i) {
      bytes += plan.slots[item.first_slot + i].framed().length;
    }
    largest_item = std::max(largest_item, bytes);
  }
  const int64_t for_threads = threads * (compressor_bytes(*plan.zstd_level) + kDirectBufferBytes);
  const int64_t memory_bytes =
      std::min({spare_bytes, std::max<int64_t>(0, resources.memory_bytes - for_threads),
                std::max(wanted_bytes, largest_item)});
  return {.usual_bytes =
              std::clamp(memory_bytes, kLeastFramesPerThread * threads * kFrameBytes, wanted_bytes),
          .memory_bytes = memory_bytes};
}

/// Whether filling the item's slots one by one reads no byte of the source twice.
bool can_fill_by_slot(const StateDict& source, const CopyItem& item) {
  const Shape& shape = item.entry->shape;
  if (item.boxes.empty() || shape.empty() || source.has_zstd() ||
      source.is_compressed(*item.entry)) {
    return false;
  }
  for (size_t i = 0; i < item.boxes.size(); ++i) {
    if (!same_dims(item.boxes[i].sizes().subspan(1), Dims(shape).subspan(1))) return false;
  }
  return true;
}

class Compression {
 public:
  struct Sizes {
    int64_t plain_bytes = 0;  ///< Those of this member's files.
    int64_t spare_bytes = 0;  ///< The memory that reading leaves.
  };

  Compression(const StateDict& source, Copier& copier, const CopyPlan& plan, const Runtime& runtime,
              const Streams& streams, Sizes sizes)
      : source_(source),
        copier_(copier),
        plan_(plan),
        streams_(streams),
        threads_(compression_threads(*plan.zstd_level, runtime)),
        round_sizes_(choose_round_sizes(plan, runtime, threads_, sizes.spare_bytes)),
        progress_(runtime, sizes.plain_bytes),
        spool_(runtime, round_sizes_.memory_bytes),
        file_sizes_(plan.files.size()) {}

  /// Writes the files from `first` up to `end`, side by side.
  void write_files(uint32_t first, uint32_t end) {
    for (const CopyItem& item : plan_.items) {
      const PlainFrames frames = frames_of(item, first, end);
      if (bytes_of(frames) <= round_sizes_.usual_bytes || !can_fill_by_slot(source_, item)) {
        add(frames);
        continue;
      }
      for (auto next = frames.begin(); next != frames.end();) {
        const auto past = std::ranges::upper_bound(frames, next->slot, {}, &PlainFrame::slot);
        add({next, past});
        next = past;
      }
    }
    run_waiting();
    for (uint32_t file = first; file < end; ++file) {
      if (streams_.close) streams_.close(file, file_sizes_[file]);
    }
  }

  /// Where the slots of this member's files lie.
  std::vector<std::pair<size_t, ByteRange>> take_stored() { return std::move(stored_); }

 private:
  [[nodiscard]] PlainFrames frames_of(const CopyItem& item, uint32_t first, uint32_t end) const {
    PlainFrames frames;
    for (size_t slot = item.first_slot; slot < item.first_slot + item.slot_count(); ++slot) {
      const uint32_t file = plan_.slots[slot].file;
      if (file < first || file >= end) continue;
      const ByteRange plain = plan_.slots[slot].framed();
      for (int64_t done = 0; done < plain.length; done += kFrameBytes) {
        frames.push_back(
            {slot, file, {plain.offset + done, std::min(kFrameBytes, plain.length - done)}});
      }
    }
    return frames;
  }

  /// Takes the frames of whole slots that are to be filled together.
  void add(std::span<const PlainFrame> frames) {
    const int64_t bytes = bytes_of(frames);
    if (waiting_bytes_ + bytes > std::min(round_sizes_.usual_bytes, streams_.most_held_bytes)) {
      run_waiting();
    }
    if (bytes > streams_.most_held_bytes) {
      return run_in_slices({frames.begin(), frames.end()},
                           ceil_div(bytes, streams_.most_held_bytes));
    }
    waiting_.insert(waiting_.end(), frames.begin(), frames.end());
    waiting_bytes_ += bytes;
  }

  void run_waiting() {
    run_round(std::exchange(waiting_, {}));
    waiting_bytes_ = 0;
  }

  /// A slot's first frame holds its CRC, so an item that is too large to be held is read
  /// twice: once for its CRCs, and once to be compressed.
  void run_in_slices(const PlainFrames& frames, int64_t count) {
    const OutputRanges whole = ranges_of(frames);
    std::map<int64_t, PlainFrames> slices;
    for (const PlainFrame& frame : frames) {
      const ByteRange in_file = whole.at(frame.file);
      const int64_t slice_bytes = ceil_div(in_file.length, count);
      slices[(frame.range.offset - in_file.offset) / slice_bytes].push_back(frame);
    }
    spool_.hold({});
    for (const auto& [number, slice] : slices) copier_.copy_ranges(ranges_of(slice), spool_);
    for (const auto& [number, slice] : slices) run_round(slice);
  }

  void run_round(PlainFrames frames) {
    if (frames.empty()) return;
    const OutputRanges ranges = ranges_of(frames);
    spool_.hold(ranges);
    copier_.copy_ranges(ranges, spool_);

    const std::vector<FrameBatch> batches = make_batches(frames);
    std::map<uint32_t, Turnstile> turnstiles;
    for (const auto& [file, range] : ranges) turnstiles.try_emplace(file);
    PerWorker<FrameCompressor> compressors(threads_);
    parallel_for(batches.size(), threads_, [&](int worker, size_t number) {
      const FrameBatch& batch = batches[number];
      Turnstile& turnstile = turnstiles.at(batch.frames[0].file);
      std::string_view packed;
      try {
        packed = compressors.get(worker, *plan_.zstd_level).compress(spool_, batch.frames);
        progress_.advance(bytes_of(batch.frames));
      } catch (...) {
        // A batch that fails must still take its turn, or the later ones would wait for ever.
        turnstile.pass(batch.turn, [] {});
        throw;
      }
      write(batch, packed, turnstile);
    });

    for (const PlainFrame& frame : frames) {
      if (!stored_.empty() && stored_.back().first == frame.slot) {
        stored_.back().second.length += frame.stored.length;
      } else {
        stored_.emplace_back(frame.slot, frame.stored);
      }
    }
  }

  /// A batch has its offset once those before it in its file have their sizes.
  void write(const FrameBatch& batch, std::string_view packed, Turnstile& turnstile) {
    const PlainFrame& first = batch.frames[0];
    turnstile.pass(batch.turn, [&] {
      for (PlainFrame& frame : batch.frames) {
        frame.stored.offset = file_sizes_[first.file];
        file_sizes_[first.file] += frame.stored.length;
      }
      if (streams_.needs_order) streams_.write(first.file, first.stored.offset, packed);
    });
    if (!streams_.needs_order) streams_.write(first.file, first.stored.offset, packed);
  }

  const StateDict& source_;
  Copier& copier_;
  const CopyPlan& plan_;
  const Streams& streams_;
  int threads_;
  RoundSizes round_sizes_;
  ProgressMeter progress_;
  Spool spool_;
  PlainFrames waiting_;
  int64_t waiting_bytes_ = 0;
  std::vector<int64_t> file_sizes_;
  /// A slot that is compressed in slices is there once for each.
  std::vector<std::pair<size_t, ByteRange>> stored_;
};

}  // namespace

int compression_threads(int level, const Resources& resources) {
  if (level < 1 || level > ZSTD_maxCLevel()) {
    throw_cannot_run("zstd has no level {}; the levels are 1 to {}", level, ZSTD_maxCLevel());
  }
  const int64_t thread_bytes = compressor_bytes(level);
  if (resources.memory_bytes < thread_bytes) {
    throw_cannot_run("--memory is too small: zstd level {} needs {}", level,
                     format_bytes(round_up(thread_bytes, kMiB)));
  }
  return static_cast<int>(
      std::min<int64_t>(thread_count(resources), resources.memory_bytes / thread_bytes));
}

std::vector<ByteRange> copy_compressed(Source& source, Copier& copier, const CopyPlan& plan,
                                       const Runtime& runtime, const Streams& streams) {
  std::vector<int64_t> plain_bytes(plan.files.size());
  for (const Slot& slot : plan.slots) plain_bytes[slot.file] += slot.framed().length;
  const TaskRange mine = share_of(plain_bytes, *runtime.team);
  // A compressed source keeps all of the memory, since its frames may need windows of that size.
  const int64_t spare_bytes = source.state_dict().has_zstd() ? 0 : runtime.memory_bytes / 2;
  Runtime of_reading = runtime;
  of_reading.memory_bytes -= spare_bytes;
  source.set_budget(make_budget(source.state_dict(), of_reading));
  Compression compression(source.state_dict(), copier, plan, runtime, streams,
                          {mine.bytes, spare_bytes});
  for (size_t first = mine.begin; first < mine.end;) {
    const size_t end = first + std::min(streams.most_open, mine.end - first);
    compression.write_files(first, end);
    first = end;
  }

  std::vector<ByteRange> stored(plan.slots.size());
  gather(*runtime.team, compression.take_stored(),
         [&](const std::vector<std::pair<size_t, ByteRange>>& of_member) {
           for (const auto& [slot, range] : of_member) {
             if (stored[slot].length == 0) stored[slot].offset = range.offset;
             stored[slot].length += range.length;
           }
         });
  return stored;
}

}  // namespace shardkit
