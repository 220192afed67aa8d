#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include <chrono>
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

/// By their names in lower case.
using Headers = std::map<std::string, std::string>;
}  // namespace http

struct HttpRequest {
  std::string method = "GET";
  std::string url;
  http::Headers headers;
  const Readable* body = nullptr;
  /// If not empty, it gets the resource's bytes from `offset` on.
  std::span<char> into;
  int64_t offset = 0;
  /// If it is set and turns true, the transfer is broken off.
  const std::atomic<bool>* cancel = nullptr;
  /// How long it may still go on then.
  std::chrono::seconds grace{0};
  /// The server may think for minutes before it answers.
  bool is_slow = false;
  bool avoids_proxy = false;
};

struct HttpReply {
  enum class Trouble : std::uint8_t { none, unreachable, passing, lasting };

  Trouble trouble = Trouble::none;
  std::string failure;  ///< In words, if there was trouble.
  long status = 0;
  http::Headers headers;
  std::string body;
  /// An earlier attempt may have taken effect too.
  bool was_repeated = false;

  [[nodiscard]] std::string header(const std::string& name) const;
  /// Whether the same request may well succeed later.
  [[nodiscard]] bool is_passing_failure() const;
};

/// Single attempts, over connections that are used again. Any thread may make one.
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

}  // namespace shardkit
