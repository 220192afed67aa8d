#pragma once

#include <deque>
#include <string>
#include <vector>

#include "lib/io/output_files.hpp"

namespace shardkit {

/// Gathers one thread's writes, so that neighbours in a file go out in one system call.
class WriteQueue {
 public:
  /// It keeps at most about `memory_bytes` of its own.
  WriteQueue(Writable& files, int64_t memory_bytes) : files_(files), memory_bytes_(memory_bytes) {}

  /// `bytes` must stay valid until the next flush(), which this may bring about.
  void add(uint32_t file, int64_t offset, std::string_view bytes);
  void add_owned(uint32_t file, int64_t offset, std::string bytes);

  void flush();

 private:
  struct Write {
    uint32_t file = 0;
    int64_t offset = 0;
    std::string_view bytes;
  };

  /// The position past the run of writes that starts at `first` and lies end to end in one file.
  [[nodiscard]] size_t end_of_run(size_t first) const;
  void write_run(size_t first, size_t end);

  Writable& files_;
  int64_t memory_bytes_;
  int64_t used_bytes_ = 0;
  std::vector<Write> writes_;
  std::deque<std::string> owned_;
  std::vector<std::string_view> parts_;
};

}  // namespace shardkit
