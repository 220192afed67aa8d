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
  /// The id of the writer that the objects are marked with. It differs from the lease's holder
  /// while that clears a dead writer's files.
  std::string writer_id;
};

/// A lease as it lies in the store.
struct FoundLease {
  std::string etag;
  std::string writer_id;
  LeasedFiles files;
  /// The time that the lease has left by the server's clock. It is 0 or less once the lease has
  /// expired, or its process is known to be dead.
  int64_t seconds_left = 0;
};

/// Returns nothing if there is no lease. Throws Error if the object is no lease.
[[nodiscard]] std::optional<FoundLease> read_lease(const S3Client& client, const S3Path& path,
                                                   Duty duty = Duty::stops_at_once);

/// The object by which one writer keeps others from an output. Each change to it names the version
/// that it replaces, so of two writers only one succeeds.
class Lease {
 public:
  /// `writer_id` is a name that no other writer has. The client must outlive the lease.
  Lease(const S3Client& client, S3Path path, std::string writer_id)
      : client_(client), path_(std::move(path)), writer_id_(std::move(writer_id)) {}

  /// Makes the lease, or takes over `expired` with its files, and then renews it in the background.
  /// False if another writer came first.
  [[nodiscard]] bool take(const std::optional<FoundLease>& expired);

  /// Throws Error if a renewal has found that another writer took the lease over.
  void require_held() const;
  /// Renews the lease now, and throws Error if another writer has taken it over.
  void confirm();
  /// Renews the lease, with the names of this writer's own files in the place of any others.
  void set_files(std::vector<std::string> names);

  /// Stops the renewals, and asks the server whether the lease is still this writer's.
  [[nodiscard]] bool stop_and_check(Duty duty);
  /// Removes the lease, once stop_and_check() has returned true. Throws Error if it was lost
  /// meanwhile.
  void release(Duty duty);

 private:
  /// Puts a new version in the store. False if another writer's lease is there.
  [[nodiscard]] bool write();
  void keep_renewing(const std::stop_token& stop);

  const S3Client& client_;
  S3Path path_;
  std::string writer_id_;

  std::mutex mutex_;
  LeasedFiles files_;
  std::string etag_;  ///< Empty until the lease is made.
  int64_t renewals_ = 0;
  std::atomic<bool> is_lost_ = false;
  std::jthread renewer_;
};

}  // namespace shardkit
