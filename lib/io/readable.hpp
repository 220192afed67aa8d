#pragma once

#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "lib/base/errors.hpp"
#include "lib/base/requests.hpp"

namespace shardkit {

/// Bytes that any number of threads can read at any offset.
class Readable {
 public:
  virtual ~Readable() = default;

  [[nodiscard]] virtual int64_t size() const = 0;

  /// Fills `into`, or throws: Fault if the range is not within size(), Error if the read fails.
  void read(int64_t offset, std::span<char> into) const;

  /// As read(); the range is checked before anything is allocated.
  [[nodiscard]] std::string read(ByteRange range) const;

  /// As read(), but bytes that are in memory already are returned in place, without `spare`.
  [[nodiscard]] std::string_view peek(int64_t offset, std::span<char> spare) const;

  /// All the bytes if they are in memory, else null.
  [[nodiscard]] virtual const char* memory() const { return nullptr; }

  /// Whether the bytes are unpacked as they are read, so that a read costs those before it too
  /// unless it follows another.
  [[nodiscard]] virtual bool is_sequential() const { return false; }

  /// The path that a store was asked for, if these are the bytes of one of its files. Else empty.
  [[nodiscard]] virtual std::string_view path() const { return {}; }

  /// The policy of the store that the bytes are in.
  [[nodiscard]] virtual RequestPolicy requests() const { return request_policy(Latency::memory); }

  /// For a file of a slow store, returns the same bytes behind a cache, which suits the many small
  /// reads of an index. Returns null for any other.
  [[nodiscard]] virtual std::shared_ptr<const Readable> index_view() const { return nullptr; }
  /// Whether index_view() would have to ask the server for the last bytes.
  [[nodiscard]] virtual bool is_unfetched() const { return false; }

  void require_within(ByteRange range) const;

 protected:
  /// The range is within size() and not empty.
  virtual void read_within(int64_t offset, std::span<char> into) const = 0;
};

class MemoryBytes final : public Readable {
 public:
  /// `path` names the file that the bytes are an edit of, whose mode then bounds that of a copy.
  explicit MemoryBytes(std::string bytes, std::string path = {})
      : bytes_(std::move(bytes)), path_(std::move(path)) {}

  [[nodiscard]] std::string_view path() const override { return path_; }
  [[nodiscard]] int64_t size() const override { return std::ssize(bytes_); }
  [[nodiscard]] const char* memory() const override { return bytes_.data(); }

 private:
  void read_within(int64_t offset, std::span<char> into) const override;

  std::string bytes_;
  std::string path_;
};

/// Zero bytes, which take no memory.
class Zeros final : public Readable {
 public:
  explicit Zeros(int64_t size) : size_(size) {}

  [[nodiscard]] int64_t size() const override { return size_; }

 private:
  void read_within(int64_t offset, std::span<char> into) const override;

  int64_t size_;
};

/// A part of another Readable or of memory, which must outlive it.
class Slice final : public Readable {
 public:
  Slice(const Readable& whole, ByteRange range);
  explicit Slice(std::string_view bytes) : memory_(bytes.data()), range_{0, std::ssize(bytes)} {}

  [[nodiscard]] int64_t size() const override { return range_.length; }
  [[nodiscard]] const char* memory() const override { return memory_; }

 private:
  void read_within(int64_t offset, std::span<char> into) const override;

  const Readable* whole_ = nullptr;
  const char* memory_ = nullptr;
  ByteRange range_;
};

/// Ranges of other Readables, end to end.
class Splice final : public Readable {
 public:
  void append(std::shared_ptr<const Readable> from, ByteRange range);
  void append(std::string bytes);

  [[nodiscard]] int64_t size() const override { return size_; }
  [[nodiscard]] bool is_sequential() const override { return is_sequential_; }

 private:
  struct Segment {
    int64_t end = 0;
    std::shared_ptr<const Readable> from;
    ByteRange range;
  };

  void read_within(int64_t offset, std::span<char> into) const override;

  std::vector<Segment> segments_;
  int64_t size_ = 0;
  bool is_sequential_ = false;
};

/// Whether `range` lies within `size` bytes. Safe for any numbers.
[[nodiscard]] constexpr bool range_within(ByteRange range, int64_t size) {
  return range.offset >= 0 && range.length >= 0 && range.offset <= size &&
         range.length <= size - range.offset;
}

/// Reads up to `count` bytes from the start.
[[nodiscard]] std::string read_head(const Readable& bytes, int64_t count);

/// Throws a `limit` Fault if there are more than `limit_bytes`.
void require_size_within(const Readable& bytes, int64_t limit_bytes);

/// Reads all the bytes, after require_size_within().
[[nodiscard]] std::string read_all(const Readable& bytes, int64_t limit_bytes);

[[nodiscard]] bool same_bytes(const Readable& a, const Readable& b);

/// Reads a few bytes that are needed to open a file, through its index_view() if it has one.
[[nodiscard]] inline std::string read_for_index(const Readable& file, ByteRange range) {
  const std::shared_ptr<const Readable> view = file.index_view();
  return (view ? *view : file).read(range);
}

}  // namespace shardkit
