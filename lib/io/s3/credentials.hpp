#pragma once

#include <atomic>
#include <mutex>

#include "lib/io/s3/http.hpp"
#include "lib/io/s3/settings.hpp"

namespace shardkit {

/// Fetches credentials from their source, and again before they expire. Any thread may ask. Each
/// call throws Error, which holds no secret, if there are no valid ones to be had.
class CredentialCache {
 public:
  /// The references must outlive the cache, and `cancel` may be null.
  CredentialCache(const S3Settings& settings, const HttpClient& http,
                  const std::atomic<bool>* cancel)
      : settings_(settings), http_(http), cancel_(cancel) {}

  [[nodiscard]] Credentials get();

  /// Call this when a server has refused `used`. Returns whether there are other credentials now.
  [[nodiscard]] bool replace(const Credentials& used);

 private:
  void renew();
  [[nodiscard]] Credentials fetch(const WebIdentitySource& source) const;
  [[nodiscard]] Credentials fetch(const ContainerSource& source) const;
  [[nodiscard]] Credentials fetch(const ProcessSource& source) const;
  [[nodiscard]] static Credentials fetch(const Credentials& keys) { return keys; }
  [[nodiscard]] HttpReply ask(const HttpRequest& request, std::string_view whom) const;
  [[nodiscard]] bool has_valid_ones() const;

  const S3Settings& settings_;
  const HttpClient& http_;
  const std::atomic<bool>* cancel_;
  std::mutex mutex_;
  std::optional<Credentials> current_;
  int64_t renewal_time_ = 0;
};

}  // namespace shardkit
