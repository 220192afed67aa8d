#pragma once

#include <span>

#include "lib/io/output_files.hpp"
#include "lib/io/s3/lease.hpp"

namespace shardkit {

/// The place of an output, which is a prefix or one object, and what others have put there.
class S3Site {
 public:
  /// The client must outlive it. Throws Error if the files can have no such place.
  S3Site(const S3Client& client, S3Path path, std::span<const OutputFile> files);

  [[nodiscard]] bool is_folder() const { return is_folder_; }
  [[nodiscard]] S3Path lease_path() const;

  /// Throws Error if a run is at work there, or it has objects that no dead run left. Returns the
  /// lease of a dead run, if there is one.
  std::optional<FoundLease> require_free() const;

  /// Throws Error if there is anything but the lease and `leftovers` beneath it.
  void require_empty(std::span<const std::string> leftovers = {}) const;

  /// With the lease in hand: removes the uploads and objects that a dead run left.
  void clear(const LeasedFiles& leftovers) const;

  [[noreturn]] void throw_busy(int64_t seconds_left) const;

 private:
  const S3Client& client_;
  S3Path path_;
  bool is_folder_;
};

/// Deletes the object at `path`, but only if it has the mark of `run`.
void delete_object_of(const std::string& run, const S3Client& client, const S3Path& path,
                      Duty duty);

}  // namespace shardkit
