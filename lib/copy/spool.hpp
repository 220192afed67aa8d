#pragma once

#include "lib/copy/portion.hpp"
#include "lib/io/file.hpp"

namespace shardkit {

/// A portion of an output, in one scratch file. What is written outside the portion is dropped.
class Spool final : public Writable {
 public:
  explicit Spool(const Runtime& runtime) : scratch_(*runtime.posix, runtime.scratch_folder) {}

  /// Makes room for `portion`, in place of the one before.
  void hold(Portion portion);

  void write(uint32_t file, int64_t offset, std::span<const std::string_view> parts) override;
  void read(uint32_t file, int64_t offset, std::span<char> into) const;

 private:
  ScratchFile scratch_;
  Portion portion_;
  /// For each file, what to add to an offset in it to get the offset in the scratch file.
  std::map<uint32_t, int64_t> shifts_;
};

}  // namespace shardkit
