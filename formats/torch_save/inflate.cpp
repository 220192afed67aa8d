#include <zlib.h>

#include <algorithm>
#include <atomic>
#include <list>
#include <mutex>

#include "formats/torch_save/zip_reader.hpp"
#include "lib/base/bytes.hpp"
#include "lib/base/limits.hpp"

namespace shardkit::zip {
namespace {

/// A place in a deflate stream, with the 40 KiB or so of state that it takes to go on from there.
class InflateCursor {
 public:
  InflateCursor() {
    // A negative window size asks for raw deflate data, which is what a zip holds.
    if (inflateInit2(&stream_, -MAX_WBITS) != Z_OK) throw std::bad_alloc();
  }
  InflateCursor(const InflateCursor& other)
      : stored_position_(other.stored_position_), position_(other.position_) {
    if (inflateCopy(&stream_, &other.stream_) != Z_OK) throw std::bad_alloc();
  }
  InflateCursor& operator=(const InflateCursor&) = delete;
  ~InflateCursor() { inflateEnd(&stream_); }

  /// The plain bytes given so far.
  [[nodiscard]] int64_t position() const { return position_; }

  /// Fills `into`, which is smaller than 4 GiB, with the next plain bytes of `stored`. About
  /// `ratio` stored bytes make a plain one.
  void pull(const Readable& stored, double ratio, std::span<char> into) {
    Buffer input;
    aim_at(into);
    while (stream_.avail_out > 0) {
      // A cursor keeps no input, so whatever is asked for and not used is read again.
      const int64_t request_bytes =
          std::min(static_cast<int64_t>(ratio * stream_.avail_out) + kKiB, 256 * kKiB);
      if (inflate_block(stored, input, request_bytes) == Z_STREAM_END && stream_.avail_out > 0) {
        throw_damage("its deflated data is shorter than the zip's directory says");
      }
    }
    position_ += std::ssize(into);
  }

  /// Throws Fault unless the stream ends here.
  void require_end(const Readable& stored) {
    Buffer input;
    char surplus = 0;
    aim_at({&surplus, 1});
    while (stream_.avail_out > 0) {
      if (inflate_block(stored, input, kKiB) == Z_STREAM_END && stream_.avail_out > 0) return;
    }
    throw_damage("its deflated data is longer than the zip's directory says");
  }

 private:
  void aim_at(std::span<char> into) {
    stream_.next_out = reinterpret_cast<Bytef*>(into.data());
    stream_.avail_out = static_cast<uInt>(into.size());
  }

  /// Gives zlib the next stored bytes. Returns Z_OK or Z_STREAM_END.
  int inflate_block(const Readable& stored, Buffer& input, int64_t most_bytes) {
    const std::span<char> block = input.get(std::min(most_bytes, stored.size() - stored_position_));
    stored.read(stored_position_, block);
    stream_.next_in = reinterpret_cast<Bytef*>(block.data());
    stream_.avail_in = static_cast<uInt>(block.size());
    const int status = inflate(&stream_, Z_NO_FLUSH);
    stored_position_ += std::ssize(block) - stream_.avail_in;
    if (status == Z_OK || status == Z_STREAM_END) return status;
    if (status == Z_MEM_ERROR) throw std::bad_alloc();
    throw_damage("its deflated data is damaged: {}",
                 stream_.msg != nullptr ? stream_.msg : "it has no end");
  }

  mutable z_stream stream_{};  ///< Mutable only because inflateCopy() takes no const source.
  int64_t stored_position_ = 0;
  int64_t position_ = 0;
};

/// Cursors that reads have left behind, so that later reads need not start at a member's first
/// byte. All members share one cache, which bounds its memory however many files are open.
class CursorCache {
 public:
  enum class Use : std::uint8_t {
    once,      ///< Where a read ended. The read that goes on from there takes it away.
    waypoint,  ///< For reads that go back. Each gets a copy.
  };

  static CursorCache& shared() {
    static CursorCache cache;
    return cache;
  }

  /// The member's cursor that is nearest to `offset` and not past it.
  std::unique_ptr<InflateCursor> take(std::uint64_t member, int64_t offset) {
    const std::lock_guard lock(mutex_);
    auto best = kept_.end();
    for (auto one = kept_.begin(); one != kept_.end(); ++one) {
      if (one->member != member || one->cursor->position() > offset) continue;
      if (best == kept_.end() || one->cursor->position() > best->cursor->position()) best = one;
    }
    if (best == kept_.end()) return std::make_unique<InflateCursor>();
    // A cursor that stands before `offset` may be the one that another thread is about to go on
    // with.
    if (best->use == Use::waypoint || best->cursor->position() < offset) {
      kept_.splice(kept_.begin(), kept_, best);
      return std::make_unique<InflateCursor>(*best->cursor);
    }
    std::unique_ptr<InflateCursor> cursor = std::move(best->cursor);
    kept_.erase(best);
    return cursor;
  }

  void keep(std::uint64_t member, std::unique_ptr<InflateCursor> cursor, Use use) {
    const std::lock_guard lock(mutex_);
    kept_.remove_if([&](const Kept& one) {
      return one.member == member && one.use == use && one.cursor->position() == cursor->position();
    });
    kept_.push_front({member, use, std::move(cursor)});
    // Each use has its own quota, so that many short reads cannot push out the waypoints.
    const auto has_same_use = [&](const Kept& one) { return one.use == use; };
    if (std::count_if(kept_.begin(), kept_.end(), has_same_use) > kMostOfEachUse) {
      kept_.erase(std::prev(std::find_if(kept_.rbegin(), kept_.rend(), has_same_use).base()));
    }
  }

 private:
  static constexpr int64_t kMostOfEachUse = 128;

  struct Kept {
    std::uint64_t member = 0;
    Use use = Use::once;
    std::unique_ptr<InflateCursor> cursor;
  };

  std::mutex mutex_;
  std::list<Kept> kept_;  ///< The most recently used comes first.
};

class InflatedMember final : public Readable {
 public:
  InflatedMember(std::shared_ptr<const Readable> file, ByteRange stored, int64_t plain_bytes)
      : file_(std::move(file)),
        stored_(*file_, stored),
        size_(plain_bytes),
        waypoint_spacing_(std::max(kStepBytes, plain_bytes / kWaypoints)) {}

  [[nodiscard]] int64_t size() const override { return size_; }
  [[nodiscard]] bool is_sequential() const override { return true; }

 private:
  static constexpr int64_t kStepBytes = 256 * kKiB;
  static constexpr int64_t kWaypoints = 32;

  /// An address would not do as the cache's key, since a later member may get the same one.
  static std::uint64_t new_identity() {
    static std::atomic<std::uint64_t> count = 0;
    return count++;
  }

  void read_within(int64_t offset, std::span<char> into) const override {
    std::unique_ptr<InflateCursor> cursor = CursorCache::shared().take(identity_, offset);
    Buffer skipped;
    while (cursor->position() < offset) {
      advance(*cursor, skipped.get(std::min(kStepBytes, offset - cursor->position())));
    }
    advance(*cursor, into);
    if (cursor->position() == size_) {
      cursor->require_end(stored_);
    } else {
      CursorCache::shared().keep(identity_, std::move(cursor), CursorCache::Use::once);
    }
  }

  /// Fills `into`, and leaves a copy of the cursor at each waypoint that it reaches.
  void advance(InflateCursor& cursor, std::span<char> into) const {
    const double ratio = static_cast<double>(stored_.size()) / static_cast<double>(size_);
    while (!into.empty()) {
      const int64_t to_waypoint = waypoint_spacing_ - cursor.position() % waypoint_spacing_;
      const int64_t count = std::min({std::ssize(into), to_waypoint, kGiB});
      cursor.pull(stored_, ratio, into.first(count));
      into = into.subspan(count);
      if (count == to_waypoint && cursor.position() < size_) {
        CursorCache::shared().keep(identity_, std::make_unique<InflateCursor>(cursor),
                                   CursorCache::Use::waypoint);
      }
    }
  }

  std::shared_ptr<const Readable> file_;
  Slice stored_;
  int64_t size_;
  int64_t waypoint_spacing_;
  std::uint64_t identity_ = new_identity();
};

}  // namespace

std::shared_ptr<const Readable> inflated(std::shared_ptr<const Readable> file, ByteRange stored,
                                         int64_t plain_bytes) {
  return std::make_shared<InflatedMember>(std::move(file), stored, plain_bytes);
}

}  // namespace shardkit::zip
