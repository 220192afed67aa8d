#pragma once

#include <condition_variable>
#include <mutex>
#include <optional>
#include <thread>

#include "lib/io/s3/client.hpp"

namespace shardkit {

/// The objects that may lie beneath a lease.
struct LeasedFiles {
  std::vector<std::string> names;
  /// The run that they are marked with. It is not the holder while that clears a dead run's files.
  std::string run;
};

/// A lease as it lies in the store.
struct FoundLease {
  std::string etag;
  std::string run;
  LeasedFiles files;
  /// By the server's clock. It is 0 or less once it has expired, or its process is known to be
  /// dead.
  int64_t seconds_left = 0;
};

/// Nothing if there is none. Throws Error if the object is no lease.
[[nodiscard]] std::optional<FoundLease> read_lease(const S3Client& client, const S3Path& path,
                                                   Duty duty = Duty::stops_at_once);

/// The object by which one run keeps others from an output. Each change to it names the version
/// that it replaces, so of two runs only one succeeds.
class Lease {
 public:
  /// `run` is a name that no other run has. The client must outlive this.
  Lease(const S3Client& client, S3Path path, std::string run)
      : client_(client), path_(std::move(path)), run_(std::move(run)) {}

  /// Makes it, or takes over `expired` with its files, and then renews it in the background. False
  /// if another run came first.
  [[nodiscard]] bool take(const std::optional<FoundLease>& expired);

  /// Throws Error if a renewal has found that another run took it over.
  void require_held() const;
  /// Renews it now, and throws Error if another run has taken it over.
  void confirm();
  /// Confirms it, with the names of this run's own files in the place of any others.
  void set_files(std::vector<std::string> names);

  /// Stops the renewals, and asks the server whether it is still this run's.
  [[nodiscard]] bool stop_and_check(Duty duty);
  /// Removes it, once stop_and_check() has returned true. Throws Error if it was lost meanwhile.
  void release(Duty duty);

 private:
  /// Puts a new version in the store. False if another run's lease is there.
  [[nodiscard]] bool write();
  void keep_renewing(const std::stop_token& stop);

  const S3Client& client_;
  S3Path path_;
  std::string run_;

  std::mutex mutex_;
  LeasedFiles files_;
  std::string etag_;  ///< Empty until it is made.
  int64_t renewals_ = 0;
  std::atomic<bool> is_lost_ = false;
  std::jthread renewer_;
};

}  // namespace shardkit
