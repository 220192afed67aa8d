#include "lib/copy/compress.hpp"

#define ZSTD_STATIC_LINKING_ONLY  // for the estimate of a context's size
#include <zstd.h>

#include <algorithm>
#include <condition_variable>

#include "lib/support/limits.hpp"
#include "lib/text/format.hpp"

namespace shardkit {
namespace {

/// The plain bytes in each zstd frame. Changing this changes the bytes that a run writes.
constexpr int64_t kFrameBytes = kMiB;
/// The plain bytes that one round lays out in the scratch file and then compresses.
/// Small enough to stay in the page cache, large enough that threads seldom wait for a round.
constexpr int64_t kRoundBytes = 256 * kMiB;

/// The plain form of a run of slots, in one scratch file.
class Spool final : public Writable {
 public:
  Spool(const Runtime& runtime, size_t file_count)
      : scratch_(*runtime.posix, runtime.scratch_folder), shifts_(file_count) {}

  /// Makes room for `slots`, in place of those before.
  void hold(std::span<const Slot> slots) {
    std::vector<ByteRange> held(shifts_.size());
    for (const Slot& slot : slots) {
      if (held[slot.file].length == 0) held[slot.file].offset = slot.framed().offset;
      held[slot.file].length += slot.framed().length;
    }
    int64_t size = 0;
    for (size_t file = 0; file < held.size(); ++file) {
      shifts_[file] = size - held[file].offset;
      size += held[file].length;
    }
    scratch_.resize(size);
  }

  void write(uint32_t file, int64_t offset, std::span<const std::string_view> parts) override {
    scratch_.write(offset + shifts_[file], parts);
  }

  void read(uint32_t file, int64_t offset, std::span<char> into) const {
    scratch_.read(offset + shifts_[file], into);
  }

 private:
  ScratchFile scratch_;
  /// For each file, what to add to an offset in it to get the offset in the scratch file.
  std::vector<int64_t> shifts_;
};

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
    step();
    ++next_;
    turned_.notify_all();
  }

 private:
  std::mutex mutex_;
  std::condition_variable turned_;
  size_t next_ = 0;
};

class Compression {
 public:
  Compression(const CopyPlan& plan, const Runtime& runtime, Writable& files)
      : plan_(plan),
        runtime_(runtime),
        files_(files),
        threads_(compression_threads(*plan.zstd_level, runtime)),
        file_sizes_(plan.files.size()),
        stored_(plan.slots.size()) {}

  void compress(const Spool& spool, size_t first_slot, size_t end_slot) {
    std::vector<std::pair<size_t, ByteRange>> frames;
    for (size_t slot = first_slot; slot < end_slot; ++slot) {
      const ByteRange plain = plan_.slots[slot].framed();
      for (int64_t done = 0; done < plain.length; done += kFrameBytes) {
        frames.emplace_back(
            slot, ByteRange{plain.offset + done, std::min(kFrameBytes, plain.length - done)});
      }
    }
    Turnstile turnstile;
    PerWorker<FrameCompressor> compressors(threads_);
    parallel_for(frames.size(), threads_, [&](int worker, size_t number) {
      const size_t slot = frames[number].first;
      const uint32_t file = plan_.slots[slot].file;
      std::string_view packed;
      try {
        runtime_.check_cancelled();
        packed =
            compressors.get(worker, *plan_.zstd_level).compress(spool, file, frames[number].second);
      } catch (...) {
        // A frame that fails must still take its turn, or the later ones would wait for ever.
        turnstile.pass(number, [] {});
        throw;
      }
      int64_t offset = 0;
      turnstile.pass(number, [&] { offset = place(slot, std::ssize(packed)); });
      files_.write_bytes(file, offset, packed);
    });
  }

  std::vector<ByteRange> take_stored() { return std::move(stored_); }

 private:
  /// Gives a frame of `slot` the next `length` bytes of its file, and returns their offset.
  int64_t place(size_t slot, int64_t length) {
    int64_t& file_size = file_sizes_[plan_.slots[slot].file];
    if (stored_[slot].length == 0) stored_[slot].offset = file_size;
    stored_[slot].length += length;
    const int64_t offset = file_size;
    file_size += length;
    return offset;
  }

  const CopyPlan& plan_;
  const Runtime& runtime_;
  Writable& files_;
  int threads_;
  std::vector<int64_t> file_sizes_;
  std::vector<ByteRange> stored_;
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
                                       Writable& files) {
  Compression compression(plan, runtime, files);
  Spool spool(runtime, plan.files.size());
  for (size_t begin = 0, end = 0; begin < plan.items.size(); begin = end) {
    const size_t first_slot = plan.items[begin].first_slot;
    size_t end_slot = first_slot;
    for (int64_t bytes = 0; end < plan.items.size() && bytes < kRoundBytes; ++end) {
      for (size_t i = 0; i < plan.items[end].slot_count(); ++i) {
        bytes += plan.slots[end_slot].framed().length;
        ++end_slot;
      }
    }
    spool.hold(std::span(plan.slots).subspan(first_slot, end_slot - first_slot));
    copier.copy_items(begin, end, spool);
    compression.compress(spool, first_slot, end_slot);
  }
  return compression.take_stored();
}

}  // namespace shardkit
