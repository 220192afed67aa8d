/// HTTP requests through libcurl, and the pauses between their attempts.
#pragma once

#include <atomic>
#include <chrono>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "lib/io/readable.hpp"

namespace shardkit {

namespace http {
enum Status : long {
  kOk = 200,
  kNoContent = 204,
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
  kNotImplemented = 501,
};

/// Header values, by their names in lower case.
using Headers = std::map<std::string, std::string>;
}  // namespace http

struct HttpRequest {
  std::string method = "GET";
  std::string url;
  http::Headers headers;
  const Readable* body = nullptr;
  /// If not empty, this buffer gets the resource's bytes from `offset` on.
  std::span<char> into;
  int64_t offset = 0;
  /// If this flag is set and turns true, the transfer is broken off.
  const std::atomic<bool>* cancel = nullptr;
  /// How long the transfer may go on after it is cancelled.
  std::chrono::seconds grace{0};
  /// The server may think for minutes before it answers.
  bool is_slow = false;
  bool avoids_proxy = false;
};

struct HttpReply {
  enum class Trouble : std::uint8_t { none, unreachable, passing, lasting };

  Trouble trouble = Trouble::none;
  std::string failure;  ///< Describes the trouble, if there was any.
  long status = 0;
  http::Headers headers;
  std::string body;
  /// An earlier attempt may have taken effect too.
  bool was_repeated = false;

  [[nodiscard]] std::string header(const std::string& name) const;
  /// Whether the same request may well succeed later.
  [[nodiscard]] bool is_passing_failure() const;
};

/// Makes single attempts at requests, and reuses its connections. Any thread may make one.
class HttpClient {
 public:
  /// An empty `ca_bundle` stands for the system's certificates.
  explicit HttpClient(std::string ca_bundle);

  [[nodiscard]] HttpReply perform(const HttpRequest& request) const;

 private:
  using Handle = std::unique_ptr<void, void (*)(void*)>;

  [[nodiscard]] Handle take_handle() const;

  std::string ca_bundle_;
  mutable std::mutex mutex_;
  mutable std::vector<Handle> idle_;
};

/// The host of a URL, without its port. Empty if it is no URL.
[[nodiscard]] std::string host_of(const std::string& url);

/// Seconds since 1970, for a date as headers spell it. Negative if it is none.
[[nodiscard]] int64_t parse_http_date(const std::string& text);

/// Counts and paces the attempts at one request.
class Retries {
 public:
  /// Without `most_attempts`, the attempts go on for long enough to outlast a minute's outage.
  /// `cancel` may be null.
  Retries(std::optional<int> most_attempts, const std::atomic<bool>* cancel)
      : most_attempts_(most_attempts), cancel_(cancel) {}

  /// Call this after a failed attempt. Waits and returns true, unless that was the last. Throws
  /// Error if the job is cancelled.
  [[nodiscard]] bool pause_for_another();

  [[nodiscard]] int attempts() const { return attempts_; }

 private:
  std::optional<int> most_attempts_;
  const std::atomic<bool>* cancel_;
  int attempts_ = 1;
  std::chrono::steady_clock::time_point first_failure_;
};

}  // namespace shardkit
