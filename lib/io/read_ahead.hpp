/// Many small reads as a few requests.
#pragma once

#include <span>
#include <vector>

#include "lib/base/requests.hpp"
#include "lib/io/readable.hpp"

namespace shardkit {

/// Fetches ranges of files that are about to be read. Ranges that lie close together share a
/// request, and a slow store gets the requests side by side.
class ReadAhead {
 public:
  /// `file` must outlive the next fetch() and the use of its bytes.
  void want(const Readable& file, ByteRange range) { wanted_.push_back({&file, range}); }

  /// Reads the wanted ranges into `room`, as far as they fit, in the place of those before. Gaps of
  /// up to `gap_bytes` are read through while the room allows. Returns what is left of the room.
  /// If it throws, nothing is held.
  std::span<char> fetch(std::span<char> room, int64_t gap_bytes, const RequestPolicy& policy);

  /// The bytes of `range`, or null unless one request brought them all.
  [[nodiscard]] const char* find(const Readable& file, ByteRange range) const;

 private:
  struct Request {
    const Readable* file = nullptr;
    ByteRange range;
    char* bytes = nullptr;
  };

  std::vector<Request> wanted_;
  std::vector<Request> held_;  ///< In the order of files and offsets.
};

/// A file, with the reads that a ReadAhead can serve taken from there. Both must outlive it.
class FileReadAhead final : public Readable {
 public:
  FileReadAhead(const Readable& file, const ReadAhead& ahead) : file_(file), ahead_(ahead) {}

  [[nodiscard]] int64_t size() const override { return file_.size(); }

 private:
  void read_within(int64_t offset, std::span<char> into) const override;

  const Readable& file_;
  const ReadAhead& ahead_;
};

}  // namespace shardkit
