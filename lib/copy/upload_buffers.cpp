#include "lib/copy/upload_buffers.hpp"

#include <algorithm>
#include <system_error>

#include "lib/base/limits.hpp"

namespace shardkit {

UploadBuffers::UploadBuffers(UploadFiles& files, const Runtime& runtime, Sizes sizes,
                             ProgressMeter& progress)
    : files_(files),
      progress_(progress),
      part_bytes_(sizes.part_bytes),
      cells_(runtime, std::min(sizes.cells, sizes.memory_bytes / part_bytes_) * part_bytes_) {
  for (int64_t cell = 0; cell < sizes.cells; ++cell) free_cells_.insert(cell);
  senders_.reserve(sizes.connections);
  try {
    for (int i = 0; i < sizes.connections; ++i) senders_.emplace_back([this] { send_parts(); });
  } catch (const std::system_error& error) {
    // A limit on threads only slows the work, unless it leaves none.
    if (senders_.empty()) throw_cannot_run("cannot start a thread: {}", error.what());
  }
}

UploadBuffers::~UploadBuffers() {
  const std::lock_guard lock(mutex_);
  is_ending_ = true;
  changed_.notify_all();
}

void UploadBuffers::open(uint32_t file, ByteRange range) {
  const int64_t end = range.offset + range.length;
  std::unique_lock lock(mutex_);
  for (int64_t begin = round_up(range.offset, part_bytes_); begin < end; begin += part_bytes_) {
    changed_.wait(lock, [&] { return failure_ || !free_cells_.empty(); });
    if (failure_) std::rethrow_exception(failure_);
    open_[{file, begin / part_bytes_}] = {.cell = free_cells_.extract(free_cells_.begin()).value(),
                                          .length = std::min(part_bytes_, end - begin)};
  }
}

void UploadBuffers::write(uint32_t file, int64_t offset, std::span<const std::string_view> parts) {
  const int64_t size = total_size(parts);
  for (int64_t done = 0, count = 0; done < size; done += count) {
    const int64_t in_part = (offset + done) % part_bytes_;
    count = std::min(size - done, part_bytes_ - in_part);
    std::unique_lock lock(mutex_);
    const auto part = open_.find({file, (offset + done) / part_bytes_});
    if (part == open_.end()) continue;
    // The part stays open meanwhile, since it lacks these bytes.
    lock.unlock();
    try {
      cells_.write(part->second.cell * part_bytes_ + in_part, cut_out(parts, {done, count}));
    } catch (...) {
      keep_failure();
      throw;
    }
    lock.lock();
    part->second.filled += count;
    queue_if_full(part);
  }
}

void UploadBuffers::queue_if_full(Parts::iterator part) {
  if (part->second.filled < part->second.length) return;
  full_.emplace_back(*part);
  open_.erase(part);
  ++unsent_;
  changed_.notify_all();
}

void UploadBuffers::append(uint32_t file, int64_t offset, std::string_view bytes) {
  while (!bytes.empty()) {
    if (offset % part_bytes_ == 0) open(file, {offset, part_bytes_});
    const std::string_view some = bytes.substr(0, part_bytes_ - offset % part_bytes_);
    write_bytes(file, offset, some);
    offset += std::ssize(some);
    bytes.remove_prefix(some.size());
  }
}

void UploadBuffers::close(uint32_t file, int64_t size) {
  const std::lock_guard lock(mutex_);
  const auto part = open_.find({file, size / part_bytes_});
  if (part == open_.end()) return;
  part->second.length = size % part_bytes_;
  queue_if_full(part);
}

std::vector<ByteRange> UploadBuffers::discard(uint32_t file, size_t kept) {
  const std::lock_guard lock(mutex_);
  auto part = open_.lower_bound({file, 0});
  size_t count = std::distance(part, open_.lower_bound({file + 1, 0}));
  std::vector<ByteRange> ranges;
  for (; count > kept; --count) {
    ranges.push_back({part->first.second * part_bytes_, part->second.length});
    free_cells_.insert(part->second.cell);
    part = open_.erase(part);
  }
  return ranges;
}

void UploadBuffers::drain() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return failure_ || unsent_ == 0; });
  if (failure_) std::rethrow_exception(failure_);
  if (!open_.empty()) throw std::logic_error("a part was left with bytes missing");
}

void UploadBuffers::send(PartId id, const Part& part) {
  files_.put(id.first, id.second, cells_.slice({part.cell * part_bytes_, part.length}));
  progress_.advance(part.length);
}

void UploadBuffers::send_parts() {
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [&] { return is_ending_ || failure_ || !full_.empty(); });
    if (is_ending_ || failure_) return;
    const auto [id, part] = full_.front();
    full_.pop_front();
    lock.unlock();
    try {
      send(id, part);
    } catch (...) {
      keep_failure();
      return;
    }
    lock.lock();
    free_cells_.insert(part.cell);
    --unsent_;
    changed_.notify_all();
  }
}

/// Keeps the exception that is being handled, unless there was one before.
void UploadBuffers::keep_failure() {
  const std::lock_guard lock(mutex_);
  if (!failure_) failure_ = std::current_exception();
  changed_.notify_all();
}

}  // namespace shardkit
