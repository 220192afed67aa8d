#include "lib/io/s3/client.hpp"

#include <curl/curl.h>

#include <chrono>
#include <cstring>
#include <pugixml.hpp>
#include <random>
#include <thread>

#include "lib/support/limits.hpp"
#include "lib/text/format.hpp"

namespace shardkit {

struct S3Client::Attempt {
  const S3Request& request;
  const std::atomic<bool>* cancel;
  CURL* curl = nullptr;
  CURLcode result = CURLE_OK;
  S3Reply reply;
  size_t received = 0;
  std::string bucket_region;

  [[nodiscard]] bool cancelled() const { return cancel != nullptr && cancel->load(); }

  [[nodiscard]] bool succeeded() const {
    if (result != CURLE_OK) return false;
    if (!request.into.empty()) return gets_range() && received == request.into.size();
    return reply.status == http::kOk || (request.head_only && reply.status == http::kNotFound);
  }

  /// Whether the reply's body is the range that was asked for. A server may answer a range that is
  /// the whole object with a plain 200.
  [[nodiscard]] bool gets_range() const {
    return !request.into.empty() && (reply.status == http::kPartialContent ||
                                     (reply.status == http::kOk && request.offset == 0));
  }

  [[nodiscard]] bool worth_repeating() const {
    switch (result) {
      case CURLE_OK:
        // A reply that holds the range can only have failed by being too short.
        return reply.status >= http::kFirstServerError || reply.status == http::kTooManyRequests ||
               reply.status == http::kRequestTimeout || gets_range();
      case CURLE_COULDNT_CONNECT:
      case CURLE_COULDNT_RESOLVE_HOST:
      case CURLE_OPERATION_TIMEDOUT:
      case CURLE_PARTIAL_FILE:
      case CURLE_GOT_NOTHING:
      case CURLE_SEND_ERROR:
      case CURLE_RECV_ERROR:
      case CURLE_SSL_CONNECT_ERROR:
      case CURLE_WEIRD_SERVER_REPLY: return true;
      default: return false;
    }
  }

  /// Returning 0 makes curl stop with CURLE_WRITE_ERROR.
  static size_t on_data(char* data, size_t /*one*/, size_t count, void* self) {
    constexpr size_t kLargestListing = 64 * kMiB;
    Attempt& attempt = *static_cast<Attempt*>(self);
    curl_easy_getinfo(attempt.curl, CURLINFO_RESPONSE_CODE, &attempt.reply.status);
    if (!attempt.gets_range()) {
      if (attempt.reply.body.size() > kLargestListing ||
          (!attempt.request.into.empty() && attempt.reply.status == http::kOk)) {
        return 0;
      }
      attempt.reply.body.append(data, count);
    } else {
      if (count > attempt.request.into.size() - attempt.received) return 0;
      std::memcpy(attempt.request.into.data() + attempt.received, data, count);
      attempt.received += count;
    }
    return count;
  }

  static int on_progress(void* self, curl_off_t /*a*/, curl_off_t /*b*/, curl_off_t /*c*/,
                         curl_off_t /*d*/) {
    return self != nullptr && static_cast<Attempt*>(self)->cancelled() ? 1 : 0;
  }
};

namespace {

std::string reply_header(CURL* curl, const char* name) {
  curl_header* header = nullptr;
  return curl_easy_header(curl, name, 0, CURLH_HEADER, -1, &header) == CURLHE_OK ? header->value
                                                                                 : "";
}

/// Each pause is up to twice the last, at random, so that many readers do not come back together.
std::chrono::milliseconds pause_before(int retry) {
  thread_local std::minstd_rand random(std::random_device{}());
  constexpr int kFirstPauseMilliseconds = 100;
  constexpr int kMostDoublings = 6;
  const int longest = kFirstPauseMilliseconds << std::min(retry, kMostDoublings);
  return std::chrono::milliseconds(std::uniform_int_distribution(longest / 2, longest)(random));
}

}  // namespace

S3Client::S3Client(S3Settings settings, const std::atomic<bool>* cancel)
    : settings_(std::move(settings)), cancel_(cancel) {
  static const CURLcode started = curl_global_init(CURL_GLOBAL_DEFAULT);
  if (started != CURLE_OK) {
    throw_cannot_run("cannot start libcurl: {}", curl_easy_strerror(started));
  }
}

S3Client::Handle S3Client::take_handle() const {
  constexpr long kConnectSeconds = 10;
  constexpr long kStalledSeconds = 30;
  constexpr long kStalledBytesPerSecond = kKiB;
  constexpr long kReceiveBufferBytes = 256 * kKiB;
  {
    const std::lock_guard lock(mutex_);
    if (!idle_.empty()) {
      Handle handle = std::move(idle_.back());
      idle_.pop_back();
      return handle;
    }
  }
  Handle handle(curl_easy_init(), curl_easy_cleanup);
  CURL* curl = handle.get();
  if (curl == nullptr) throw std::bad_alloc();
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(curl, CURLOPT_PATH_AS_IS, 1L);
  curl_easy_setopt(curl, CURLOPT_HTTP_VERSION, long{CURL_HTTP_VERSION_1_1});
  curl_easy_setopt(curl, CURLOPT_USERAGENT, "shardkit/" SHARDKIT_VERSION);
  curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, kReceiveBufferBytes);
  curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, kConnectSeconds);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, kStalledBytesPerSecond);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, kStalledSeconds);
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, Attempt::on_data);
  curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, Attempt::on_progress);
  curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
  if (!settings_.ca_bundle.empty()) {
    curl_easy_setopt(curl, CURLOPT_CAINFO, settings_.ca_bundle.c_str());
  }
  if (!settings_.access_key.empty()) {
    curl_easy_setopt(curl, CURLOPT_AWS_SIGV4,
                     fmt::format("aws:amz:{}:s3", settings_.region).c_str());
    curl_easy_setopt(curl, CURLOPT_USERNAME, settings_.access_key.c_str());
    curl_easy_setopt(curl, CURLOPT_PASSWORD, settings_.secret_key.c_str());
  }
  return handle;
}

void S3Client::perform(Attempt& attempt) const {
  const S3Request& request = attempt.request;
  std::unique_ptr<curl_slist, void (*)(curl_slist*)> headers(nullptr, curl_slist_free_all);
  const auto add_header = [&](const std::string& line) {
    headers.reset(curl_slist_append(headers.release(), line.c_str()));
  };
  // The hash of an empty body, which curl before 8 does not send by itself.
  add_header(
      "x-amz-content-sha256: e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855");
  if (!settings_.session_token.empty()) {
    add_header("x-amz-security-token: " + settings_.session_token);
  }
  if (!request.into.empty()) {
    add_header(fmt::format("Range: bytes={}-{}", request.offset,
                           request.offset + std::ssize(request.into) - 1));
  }
  if (!request.etag.empty()) add_header("If-Match: " + printable(request.etag));

  Handle handle = take_handle();
  CURL* curl = handle.get();
  attempt.curl = curl;
  curl_easy_setopt(curl, CURLOPT_URL, request.url.c_str());
  curl_easy_setopt(curl, request.head_only ? CURLOPT_NOBODY : CURLOPT_HTTPGET, 1L);
  curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers.get());
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, &attempt);
  curl_easy_setopt(curl, CURLOPT_XFERINFODATA, &attempt);
  attempt.result = curl_easy_perform(curl);
  curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &attempt.reply.status);
  attempt.reply.etag = reply_header(curl, "ETag");
  attempt.reply.length = parse_integer(reply_header(curl, "Content-Length")).value_or(0);
  attempt.bucket_region = reply_header(curl, "x-amz-bucket-region");
  // The handle outlives `attempt`, and may report progress while it closes.
  curl_easy_setopt(curl, CURLOPT_XFERINFODATA, nullptr);
  const std::lock_guard lock(mutex_);
  idle_.push_back(std::move(handle));
}

S3Reply S3Client::send(const S3Request& request) const {
  for (int tried = 1;; ++tried) {
    Attempt attempt{.request = request, .cancel = cancel_};
    perform(attempt);
    if (attempt.succeeded()) return std::move(attempt.reply);
    if (attempt.cancelled()) throw_cannot_run("interrupted");
    if (!attempt.worth_repeating() || tried >= settings_.attempts) throw_failure(attempt);
    std::this_thread::sleep_for(pause_before(tried - 1));
  }
}

/// Of the reply's body only the error's code and region are shown: the rest can echo the request.
void S3Client::throw_failure(const Attempt& attempt) const {
  const std::string path = printable(attempt.request.shown_as);
  const std::string tries =
      attempt.worth_repeating() ? " after " + count_of(settings_.attempts, "attempt") : "";
  if (attempt.result == CURLE_WRITE_ERROR) {
    throw_cannot_run("cannot read {}: the server sent other bytes than were asked for", path);
  }
  if (attempt.result != CURLE_OK) {
    throw_cannot_run("cannot read {}{}: {}", path, tries, curl_easy_strerror(attempt.result));
  }
  pugi::xml_document document;
  document.load_string(attempt.reply.body.c_str());
  const std::string code = printable(shorten(document.child("Error").child_value("Code"), 60));
  std::string region = document.child("Error").child_value("Region");
  if (region.empty()) region = attempt.bucket_region;
  const long status = attempt.reply.status;
  const std::string answer = fmt::format("HTTP {}{}{}", status, code.empty() ? "" : " ", code);

  if (status == http::kMovedPermanently || status == http::kTemporaryRedirect ||
      code == "AuthorizationHeaderMalformed" ||
      (status == http::kBadRequest && !region.empty() && region != settings_.region)) {
    throw_cannot_run(
        "{} is in {}, not in {}; set AWS_REGION", path,
        region.empty() ? "another region" : "the region " + printable(shorten(region, 40)),
        settings_.region);
  }
  if (status == http::kUnauthorized || status == http::kForbidden || code == "ExpiredToken" ||
      code == "InvalidToken") {
    throw_cannot_run(
        "access to {} is denied ({}); {}", path, answer,
        settings_.access_key.empty()
            ? "no credentials were found: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or "
              "AWS_PROFILE"
            : "check the credentials, and that they allow s3:ListBucket and s3:GetObject");
  }
  if (status == http::kPreconditionFailed || status == http::kRangeNotSatisfiable) {
    throw_cannot_run("{} changed while it was read; is a job still saving it?", path);
  }
  if (status == http::kNotFound) {
    throw_cannot_run("{}: no such {}", path, code == "NoSuchBucket" ? "bucket" : "object");
  }
  throw_cannot_run("cannot read {}{}: {}", path, tries, answer);
}

}  // namespace shardkit
