#include "lib/io/local_file.hpp"

#include <fcntl.h>

#include <algorithm>

#include "lib/io/direct_io.hpp"

namespace shardkit {

LocalFile::LocalFile(std::shared_ptr<const LocalFileContext> context, std::string asked_path,
                     const std::string& pinned_path, int64_t size, FileSystem file_system)
    : context_(std::move(context)),
      asked_path_(std::move(asked_path)),
      size_(size),
      file_system_(file_system),
      file_(context_->posix, pinned_path, O_RDONLY),
      direct_file_(context_->posix, pinned_path, O_RDONLY | O_DIRECT) {}

RequestPolicy LocalFile::requests() const {
  return request_policy(file_system_.latency, context_->most_threads);
}

std::shared_ptr<const Readable> LocalFile::index_view() const {
  return requests().is_slow() ? context_->index_cache->view_of(shared_from_this()) : nullptr;
}

bool LocalFile::is_unfetched() const {
  return requests().is_slow() && !context_->index_cache->has_end_of(*this);
}

std::string LocalFile::head(int64_t count) const {
  std::string bytes;
  file_.use([&](const File& file) {
    bytes.resize(std::min(count, file.size()));
    file.read(0, bytes);
  });
  return bytes;
}

bool LocalFile::passes_by_cache(int64_t request_bytes) const {
  if (!file_system_.reads_direct || request_bytes < kLeastDirectBytes ||
      size_ < kLeastDirectTotalBytes) {
    return false;
  }
  std::call_once(probed_, [&] {
    // A slow store cannot tell what it has cached, and seldom has much.
    is_direct_ = requests().is_slow();
    if (!is_direct_) file_.use([&](const File& file) { is_direct_ = is_cold(file, size_); });
  });
  return is_direct_;
}

void LocalFile::read_within(int64_t offset, std::span<char> into) const {
  if (requests().is_slow() && context_->index_cache->recall(*this, offset, into)) return;
  if (passes_by_cache(std::ssize(into))) {
    try {
      direct_file_.use([&](const File& file) { read_direct(file, offset, into); });
      return;
    } catch (const IoError&) {
      // A mount may refuse direct reads only once they come. A true failure shows again below.
      is_direct_ = false;
    }
  }
  file_.use([&](const File& file) {
    file.read(offset, into);
    if (outgrows_page_cache(context_->opened_bytes)) {
      forget_read_pages(file, {offset, std::ssize(into)});
    }
  });
}

}  // namespace shardkit
