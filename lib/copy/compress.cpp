#include "lib/copy/compress.hpp"

#define ZSTD_STATIC_LINKING_ONLY  // for the estimate of a context's size
#include <zstd.h>

#include <algorithm>
#include <condition_variable>
#include <utility>

#include "lib/base/gather.hpp"
#include "lib/base/text.hpp"
#include "lib/copy/output_ranges.hpp"
#include "lib/io/file.hpp"

namespace shardkit {
namespace {

/// Some ranges of an output, in one scratch file. What is written outside them is dropped.
class Spool final : public Writable {
 public:
  explicit Spool(const Runtime& runtime) : scratch_(*runtime.posix, runtime.scratch_folder) {}

  /// Makes room for `ranges`, in place of the ranges before.
  void hold(OutputRanges ranges);

  void write(uint32_t file, int64_t offset, std::span<const std::string_view> parts) override;
  void read(uint32_t file, int64_t offset, std::span<char> into) const;

 private:
  ScratchFile scratch_;
  OutputRanges ranges_;
  /// For each file, what to add to an offset in it to get the offset in the scratch file.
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
  scratch_.resize(size);
}

void Spool::write(uint32_t file, int64_t offset, std::span<const std::string_view> parts) {
  const ByteRange kept = clip(&ranges_, file, {offset, total_size(parts)});
  if (kept.length == 0) return;
  scratch_.write(kept.offset + shifts_.at(file),
                 cut_out(parts, {kept.offset - offset, kept.length}));
}

void Spool::read(uint32_t file, int64_t offset, std::span<char> into) const {
  scratch_.read(offset + shifts_.at(file), into);
}

/// The plain bytes in each zstd frame. Changing this changes the bytes that a run writes.
constexpr int64_t kFrameBytes = kMiB;
/// The plain bytes that one round lays out in the scratch file and then compresses.
/// Small enough to stay in the page cache, large enough that threads seldom wait for a round.
constexpr int64_t kRoundBytes = 256 * kMiB;

/// The plain bytes that become one zstd frame.
struct PlainFrame {
  size_t slot = 0;
  ByteRange range;
};
using PlainFrames = std::vector<PlainFrame>;

class FrameCompressor {
 public:
  explicit FrameCompressor(int level) : context_(ZSTD_createCCtx(), ZSTD_freeCCtx), level_(level) {
    if (!context_) throw std::bad_alloc();
  }

  std::string_view compress(const Spool& spool, uint32_t file, ByteRange range) {
    const std::span<char> plain = plain_.get(kFrameBytes).first(range.length);
    const std::span<char> packed = packed_.get(ZSTD_COMPRESSBOUND(kFrameBytes));
    spool.read(file, range.offset, plain);
    const size_t size = ZSTD_compressCCtx(context_.get(), packed.data(), packed.size(),
                                          plain.data(), plain.size(), level_);
    if (ZSTD_isError(size) != 0) {
      throw_cannot_run("zstd cannot compress: {}", ZSTD_getErrorName(size));
    }
    return {packed.data(), size};
  }

 private:
  std::unique_ptr<ZSTD_CCtx, size_t (*)(ZSTD_CCtx*)> context_;
  int level_;
  Buffer plain_;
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

class Compression {
 public:
  Compression(Copier& copier, const CopyPlan& plan, const Runtime& runtime, const Streams& streams,
              int64_t plain_bytes)
      : copier_(copier),
        plan_(plan),
        streams_(streams),
        threads_(compression_threads(*plan.zstd_level, runtime)),
        progress_(runtime, plain_bytes),
        spool_(runtime),
        file_sizes_(plan.files.size()) {}

  /// Writes the files from `first` up to `end`, side by side.
  void write_files(uint32_t first, uint32_t end) {
    PlainFrames waiting;
    for (int64_t waiting_bytes = 0; const CopyItem& item : plan_.items) {
      const PlainFrames frames = frames_of(item, first, end);
      const int64_t bytes = bytes_of(frames);
      if (waiting_bytes >= kRoundBytes || waiting_bytes + bytes > streams_.most_scratch_bytes) {
        run_round(std::exchange(waiting, {}));
        waiting_bytes = 0;
      }
      if (bytes > streams_.most_scratch_bytes) {
        run_in_slices(frames, ceil_div(bytes, streams_.most_scratch_bytes));
        continue;
      }
      waiting.insert(waiting.end(), frames.begin(), frames.end());
      waiting_bytes += bytes;
    }
    run_round(waiting);
    for (uint32_t file = first; file < end; ++file) {
      if (streams_.close) streams_.close(file, file_sizes_[file]);
    }
  }

  /// Where the slots of this member's files lie.
  std::vector<std::pair<size_t, ByteRange>> take_stored() { return std::move(stored_); }

 private:
  [[nodiscard]] uint32_t file_of(const PlainFrame& frame) const {
    return plan_.slots[frame.slot].file;
  }

  static int64_t bytes_of(const PlainFrames& frames) {
    int64_t bytes = 0;
    for (const PlainFrame& frame : frames) bytes += frame.range.length;
    return bytes;
  }

  [[nodiscard]] PlainFrames frames_of(const CopyItem& item, uint32_t first, uint32_t end) const {
    PlainFrames frames;
    for (size_t slot = item.first_slot; slot < item.first_slot + item.slot_count(); ++slot) {
      if (plan_.slots[slot].file < first || plan_.slots[slot].file >= end) continue;
      const ByteRange plain = plan_.slots[slot].framed();
      for (int64_t done = 0; done < plain.length; done += kFrameBytes) {
        frames.push_back({slot, {plain.offset + done, std::min(kFrameBytes, plain.length - done)}});
      }
    }
    return frames;
  }

  [[nodiscard]] OutputRanges ranges_of(const PlainFrames& frames) const {
    OutputRanges ranges;
    for (const PlainFrame& frame : frames) {
      const auto range = ranges.try_emplace(file_of(frame), ByteRange{frame.range.offset, 0});
      range.first->second.length += frame.range.length;
    }
    return ranges;
  }

  /// A slot's first frame holds its CRC, so an item that is too large for the scratch space is read
  /// twice: once for its CRCs, and once to be compressed.
  void run_in_slices(const PlainFrames& frames, int64_t count) {
    const OutputRanges whole = ranges_of(frames);
    std::map<int64_t, PlainFrames> slices;
    for (const PlainFrame& frame : frames) {
      const ByteRange in_file = whole.at(file_of(frame));
      const int64_t slice_bytes = ceil_div(in_file.length, count);
      slices[(frame.range.offset - in_file.offset) / slice_bytes].push_back(frame);
    }
    spool_.hold({});
    for (const auto& [number, slice] : slices) copier_.copy_ranges(ranges_of(slice), spool_);
    for (const auto& [number, slice] : slices) run_round(slice);
  }

  void run_round(const PlainFrames& frames) {
    const OutputRanges ranges = ranges_of(frames);
    spool_.hold(ranges);
    copier_.copy_ranges(ranges, spool_);

    Turnstile turnstile;
    PerWorker<FrameCompressor> compressors(threads_);
    parallel_for(frames.size(), threads_, [&](int worker, size_t number) {
      const PlainFrame& frame = frames[number];
      std::string_view packed;
      try {
        packed = compressors.get(worker, *plan_.zstd_level)
                     .compress(spool_, file_of(frame), frame.range);
        progress_.advance(frame.range.length);
      } catch (...) {
        // A frame that fails must still take its turn, or the later ones would wait for ever.
        turnstile.pass(number, [] {});
        throw;
      }
      turnstile.pass(number, [&] { append(frame, packed); });
    });
  }

  void append(const PlainFrame& frame, std::string_view packed) {
    const uint32_t file = file_of(frame);
    const ByteRange range{file_sizes_[file], std::ssize(packed)};
    streams_.append(file, range.offset, packed);
    file_sizes_[file] += range.length;
    if (!stored_.empty() && stored_.back().first == frame.slot) {
      stored_.back().second.length += range.length;
    } else {
      stored_.emplace_back(frame.slot, range);
    }
  }

  Copier& copier_;
  const CopyPlan& plan_;
  const Streams& streams_;
  int threads_;
  ProgressMeter progress_;
  Spool spool_;
  std::vector<int64_t> file_sizes_;
  /// A slot that is compressed in slices is there once for each.
  std::vector<std::pair<size_t, ByteRange>> stored_;
};

}  // namespace

int compression_threads(int level, const Resources& resources) {
  if (level < 1 || level > ZSTD_maxCLevel()) {
    throw_cannot_run("zstd has no level {}; the levels are 1 to {}", level, ZSTD_maxCLevel());
  }
  const auto context_bytes = static_cast<int64_t>(
      ZSTD_estimateCCtxSize_usingCParams(ZSTD_getCParams(level, kFrameBytes, 0)));
  // A compressed frame can be a little larger than the plain one.
  constexpr int64_t kPackedFrameBytes = kFrameBytes + 64 * kKiB;
  const int64_t thread_bytes = context_bytes + kFrameBytes + kPackedFrameBytes;
  if (resources.memory_bytes < thread_bytes) {
    throw_cannot_run("--memory is too small: zstd level {} needs {}", level,
                     format_bytes(round_up(thread_bytes, kMiB)));
  }
  return static_cast<int>(
      std::min<int64_t>(thread_count(resources), resources.memory_bytes / thread_bytes));
}

std::vector<ByteRange> copy_compressed(Copier& copier, const CopyPlan& plan, const Runtime& runtime,
                                       const Streams& streams) {
  std::vector<int64_t> plain_bytes(plan.files.size());
  for (const Slot& slot : plan.slots) plain_bytes[slot.file] += slot.framed().length;
  const TaskRange mine = share_of(plain_bytes, *runtime.team);
  Compression compression(copier, plan, runtime, streams, mine.bytes);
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
