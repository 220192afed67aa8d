#pragma once

#include <functional>
#include <mutex>

#include "lib/io/readable.hpp"

namespace shardkit::rank_files {

/// Bytes that are made when they are first read, and freed once a read has reached their end.
class RemadeBytes final : public Readable {
 public:
  using Make = std::function<std::shared_ptr<const Readable>()>;

  /// `make` must give `size` bytes, and the same ones each time.
  RemadeBytes(int64_t size, Make make) : size_(size), make_(std::move(make)) {}

  [[nodiscard]] int64_t size() const override { return size_; }

 private:
  void read_within(int64_t offset, std::span<char> into) const override {
    const std::lock_guard lock(mutex_);
    if (!bytes_) bytes_ = make_();
    if (bytes_->size() != size_) throw_cannot_run("the source has changed since it was opened");
    bytes_->read(offset, into);
    if (offset + std::ssize(into) == size_) bytes_.reset();
  }

  int64_t size_;
  Make make_;
  mutable std::mutex mutex_;
  mutable std::shared_ptr<const Readable> bytes_;
};

}  // namespace shardkit::rank_files
