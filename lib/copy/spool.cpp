#include "lib/copy/spool.hpp"

namespace shardkit {

void Spool::hold(Portion portion) {
  portion_ = std::move(portion);
  shifts_.clear();
  int64_t size = 0;
  for (const auto& [file, range] : portion_) {
    shifts_[file] = size - range.offset;
    size += range.length;
  }
  scratch_.resize(size);
}

void Spool::write(uint32_t file, int64_t offset, std::span<const std::string_view> parts) {
  const ByteRange kept = clip(&portion_, file, {offset, total_size(parts)});
  if (kept.length == 0) return;
  scratch_.write(kept.offset + shifts_.at(file),
                 cut_out(parts, {kept.offset - offset, kept.length}));
}

void Spool::read(uint32_t file, int64_t offset, std::span<char> into) const {
  scratch_.read(offset + shifts_.at(file), into);
}

}  // namespace shardkit
