#pragma once

#include <condition_variable>
#include <mutex>
#include <optional>
#include <thread>

#include "lib/io/s3/client.hpp"

namespace shardkit {

/// A lease as it lies in the store.
struct FoundLease {
  std::string etag;
  std::string run;
  /// The names that its run may have uploaded.
  std::vector<std::string> files;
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

  /// Each throws Error if another run has taken it over. The first asks only what renewals found.
  void require_held() const;
  void confirm();
  void set_files(std::vector<std::string> files);

  /// Stops the renewals, and asks the server whether it is still this run's.
  [[nodiscard]] bool stop_and_check(Duty duty);
  /// After that has said yes.
  void release(Duty duty);

 private:
  [[nodiscard]] bool write();
  void keep_renewing(const std::stop_token& stop);

  const S3Client& client_;
  S3Path path_;
  std::string run_;

  std::mutex mutex_;
  std::vector<std::string> files_;
  std::string etag_;  ///< Empty until it is made.
  int64_t renewals_ = 0;
  std::atomic<bool> is_lost_ = false;
  std::jthread renewer_;
};

}  // namespace shardkit
