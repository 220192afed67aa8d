#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "lib/io/s3/settings.hpp"
#include "lib/support/errors.hpp"

namespace shardkit {

namespace http {
enum Status : long {
  kOk = 200,
  kPartialContent = 206,
  kMovedPermanently = 301,
  kTemporaryRedirect = 307,
  kBadRequest = 400,
  kUnauthorized = 401,
  kForbidden = 403,
  kNotFound = 404,
  kRequestTimeout = 408,
  kPreconditionFailed = 412,
  kRangeNotSatisfiable = 416,
  kTooManyRequests = 429,
  kFirstServerError = 500,
};
}  // namespace http

struct S3Request {
  std::string url;
  std::string shown_as;  ///< The s3:// path, for messages.
  bool head_only = false;
  /// If not empty, it gets the object's bytes from `offset` on, provided that it still has `etag`.
  std::span<char> into;
  int64_t offset = 0;
  std::string etag;
};

struct S3Reply {
  long status = 0;
  std::string body;
  std::string etag;
  int64_t length = 0;
};

/// Signed requests over connections that are used again. Any thread may send.
class S3Client {
 public:
  /// `cancel` may be null.
  S3Client(S3Settings settings, const std::atomic<bool>* cancel);

  [[nodiscard]] const S3Settings& settings() const { return settings_; }

  /// Returns on success, and on 404 to a HEAD. Tries again, with growing pauses, after a 5xx, a
  /// time-out or a dropped connection. Throws Error on anything else, and after the last attempt.
  S3Reply send(const S3Request& request) const;

 private:
  using Handle = std::unique_ptr<void, void (*)(void*)>;
  struct Attempt;

  Handle take_handle() const;
  void perform(Attempt& attempt) const;
  [[noreturn]] void throw_failure(const Attempt& attempt) const;

  S3Settings settings_;
  const std::atomic<bool>* cancel_;
  mutable std::mutex mutex_;
  mutable std::vector<Handle> idle_;
};

}  // namespace shardkit
