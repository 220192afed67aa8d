/// Little-endian fields in byte strings, and buffers of bytes.
#pragma once

#include <bit>
#include <cstring>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "lib/base/errors.hpp"

namespace shardkit {

static_assert(std::endian::native == std::endian::little, "shardkit needs a little-endian host");

template <class T>
T load(const char* at) {
  T value;
  std::memcpy(&value, at, sizeof value);
  return value;
}

template <class T>
void store(char* at, T value) {
  std::memcpy(at, &value, sizeof value);
}

template <class T>
void append(std::string& out, T value) {
  out.append(reinterpret_cast<const char*>(&value), sizeof value);
}

/// Compares `kCount` bytes, a word at a time and in line. A call of memcmp for each name would slow
/// down an index of a million chunks.
template <size_t kCount>
bool same_chars(const char* a, const char* b) {
  if constexpr (kCount == 0) {
    return true;
  } else {
    using ShortWord = std::conditional_t<kCount >= 4, uint32_t, char>;
    using Word = std::conditional_t<kCount >= 8, std::uint64_t, ShortWord>;
    return load<Word>(a) == load<Word>(b) &&
           same_chars<kCount - sizeof(Word)>(a + sizeof(Word), b + sizeof(Word));
  }
}

/// Appends the length of `bytes` and then the bytes, as ByteReader::take_sized() reads them.
inline void append_sized(std::string& out, std::string_view bytes) {
  append<std::uint64_t>(out, bytes.size());
  out += bytes;
}

inline std::string_view view_of(std::span<const char> bytes) {
  return {bytes.data(), bytes.size()};
}

/// Takes fields off the front of a byte string; throws Fault rather than pass its end.
class ByteReader {
 public:
  ByteReader(std::string_view bytes, const char* subject)
      : at_(bytes.data()), end_(at_ + bytes.size()), subject_(subject) {}

  [[nodiscard]] std::string_view rest() const { return {at_, end_}; }
  [[nodiscard]] bool done() const { return at_ == end_; }

  std::string_view take(size_t count) {
    if (count > static_cast<size_t>(end_ - at_)) [[unlikely]] {
      throw_damage("{} is cut short", subject_);
    }
    at_ += count;
    return {at_ - count, count};
  }

  template <class T>
  T take() {
    return load<T>(take(sizeof(T)).data());
  }

  std::string_view take_sized() { return take(take<std::uint64_t>()); }

 private:
  const char* at_;
  const char* end_;
  const char* subject_;
};

/// Working memory that is not cleared, so pages cost nothing until they are used.
class Buffer {
 public:
  /// Returns room for `bytes`. If the buffer has to grow, its contents are lost.
  std::span<char> get(int64_t bytes) {
    if (bytes > capacity_ || !data_) {
      data_.reset();
      data_ = std::make_unique_for_overwrite<char[]>(bytes);
      capacity_ = bytes;
    }
    return {data_.get(), static_cast<size_t>(bytes)};
  }

 private:
  std::unique_ptr<char[]> data_;
  int64_t capacity_ = 0;
};

/// Hands out ranges of one buffer until it is full.
class Arena {
 public:
  explicit Arena(int64_t capacity) : capacity_(capacity) {}

  [[nodiscard]] bool fits(int64_t bytes) const { return used_ + bytes <= capacity_; }
  void clear() { used_ = 0; }

  /// Returns room for `bytes`. Requires fits(bytes).
  char* take(int64_t bytes) {
    char* room = buffer_.get(capacity_).data() + used_;
    used_ += bytes;
    return room;
  }

 private:
  Buffer buffer_;
  int64_t capacity_;
  int64_t used_ = 0;
};

}  // namespace shardkit
