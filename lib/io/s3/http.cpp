#include "lib/io/s3/http.hpp"

#include <curl/curl.h>

#include <algorithm>
#include <cstring>
#include <exception>
#include <filesystem>
#include <random>
#include <thread>
#include <utility>

#include "lib/base/errors.hpp"
#include "lib/base/limits.hpp"
#include "lib/base/text.hpp"

namespace shardkit {
namespace {

/// What curl's callbacks work on.
struct Transfer {
  const HttpRequest& request;
  CURL* curl;
  HttpReply reply;
  int64_t sent = 0;
  size_t received = 0;
  std::exception_ptr thrown;
  bool has_started = false;
  std::optional<std::chrono::steady_clock::time_point> deadline;

  /// Whether the reply's body is the range that was asked for. A server may answer a range that is
  /// the whole object with a plain 200.
  [[nodiscard]] bool gets_range() const {
    return !request.into.empty() && (reply.status == http::kPartialContent ||
                                     (reply.status == http::kOk && request.offset == 0));
  }

  /// Returning 0 makes curl stop with CURLE_WRITE_ERROR.
  static size_t receive(char* data, size_t /*one*/, size_t count, void* self) {
    constexpr size_t kLargestDocument = 64 * kMiB;
    Transfer& transfer = *static_cast<Transfer*>(self);
    const std::span<char> into = transfer.request.into;
    HttpReply& reply = transfer.reply;
    curl_easy_getinfo(transfer.curl, CURLINFO_RESPONSE_CODE, &reply.status);
    if (transfer.gets_range()) {
      if (count > into.size() - transfer.received) return 0;
      std::memcpy(into.data() + transfer.received, data, count);
      transfer.received += count;
      return count;
    }
    const bool is_wrong_range = !into.empty() && reply.status == http::kOk;
    if (reply.body.size() > kLargestDocument || is_wrong_range) return 0;
    reply.body.append(data, count);
    return count;
  }

  static size_t send(char* room, size_t /*one*/, size_t most, void* self) {
    Transfer& transfer = *static_cast<Transfer*>(self);
    const Readable* body = transfer.request.body;
    if (body == nullptr) return 0;
    const size_t count = std::min<size_t>(most, body->size() - transfer.sent);
    try {
      body->read(transfer.sent, {room, count});
    } catch (...) {
      transfer.thrown = std::current_exception();
      return CURL_READFUNC_ABORT;
    }
    transfer.sent += static_cast<int64_t>(count);
    return count;
  }

  /// curl starts again by itself when a kept connection turns out to be closed.
  static int rewind(void* self, curl_off_t offset, int /*origin*/) {
    static_cast<Transfer*>(self)->sent = offset;
    return CURL_SEEKFUNC_OK;
  }

  static int on_progress(void* self, curl_off_t /*a*/, curl_off_t /*b*/, curl_off_t /*c*/,
                         curl_off_t /*d*/) {
    Transfer& transfer = *static_cast<Transfer*>(self);
    if (transfer.request.cancel == nullptr || !transfer.request.cancel->load()) return 0;
    const auto now = std::chrono::steady_clock::now();
    if (!transfer.deadline) transfer.deadline = now + transfer.request.grace;
    return now >= *transfer.deadline ? 1 : 0;
  }

  /// curl calls it each time that it sends the request.
  static int on_start(void* self, char* /*server*/, char* /*own*/, int /*port*/, int /*own_port*/) {
    Transfer& transfer = *static_cast<Transfer*>(self);
    transfer.reply.was_repeated = std::exchange(transfer.has_started, true);
    return CURL_PREREQFUNC_OK;
  }
};

void set_limits(CURL* curl, const HttpRequest& request) {
  constexpr long kConnectSeconds = 10;
  constexpr long kStalledSeconds = 30;
  constexpr long kSlowSeconds = 900;
  constexpr long kStalledBytesPerSecond = kKiB;
  constexpr long kBufferBytes = 256 * kKiB;
  curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, kBufferBytes);
  curl_easy_setopt(curl, CURLOPT_UPLOAD_BUFFERSIZE, kBufferBytes);
  curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, kConnectSeconds);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, kStalledBytesPerSecond);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, request.is_slow ? kSlowSeconds : kStalledSeconds);
}

void set_request(Transfer& transfer) {
  CURL* curl = transfer.curl;
  const HttpRequest& request = transfer.request;
  curl_easy_setopt(curl, CURLOPT_URL, request.url.c_str());
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(curl, CURLOPT_PATH_AS_IS, 1L);
  curl_easy_setopt(curl, CURLOPT_HTTP_VERSION, long{CURL_HTTP_VERSION_1_1});
  curl_easy_setopt(curl, CURLOPT_USERAGENT, "shardkit/" SHARDKIT_VERSION);
  if (request.avoids_proxy) curl_easy_setopt(curl, CURLOPT_NOPROXY, "*");
  curl_easy_setopt(curl, CURLOPT_CUSTOMREQUEST, request.method.c_str());
  if (request.method == "HEAD") curl_easy_setopt(curl, CURLOPT_NOBODY, 1L);
  if (request.method == "PUT" || request.method == "POST") {
    curl_easy_setopt(curl, CURLOPT_UPLOAD, 1L);
    curl_easy_setopt(curl, CURLOPT_INFILESIZE_LARGE,
                     curl_off_t{request.body != nullptr ? request.body->size() : 0});
  }
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, Transfer::receive);
  curl_easy_setopt(curl, CURLOPT_READFUNCTION, Transfer::send);
  curl_easy_setopt(curl, CURLOPT_SEEKFUNCTION, Transfer::rewind);
  curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, Transfer::on_progress);
  curl_easy_setopt(curl, CURLOPT_PREREQFUNCTION, Transfer::on_start);
  curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
  for (const CURLoption option : {CURLOPT_WRITEDATA, CURLOPT_READDATA, CURLOPT_SEEKDATA,
                                  CURLOPT_XFERINFODATA, CURLOPT_PREREQDATA}) {
    curl_easy_setopt(curl, option, &transfer);
  }
}

HttpReply::Trouble trouble_of(CURLcode result) {
  switch (result) {
    case CURLE_OK: return HttpReply::Trouble::none;
    case CURLE_COULDNT_CONNECT:
    case CURLE_COULDNT_RESOLVE_HOST: return HttpReply::Trouble::unreachable;
    case CURLE_OPERATION_TIMEDOUT:
    case CURLE_PARTIAL_FILE:
    case CURLE_GOT_NOTHING:
    case CURLE_SEND_ERROR:
    case CURLE_RECV_ERROR:
    case CURLE_SSL_CONNECT_ERROR:
    case CURLE_WEIRD_SERVER_REPLY: return HttpReply::Trouble::passing;
    default: return HttpReply::Trouble::lasting;
  }
}

void take_result(CURLcode result, Transfer& transfer) {
  HttpReply& reply = transfer.reply;
  curl_easy_getinfo(transfer.curl, CURLINFO_RESPONSE_CODE, &reply.status);
  for (curl_header* header = curl_easy_nextheader(transfer.curl, CURLH_HEADER, -1, nullptr);
       header != nullptr; header = curl_easy_nextheader(transfer.curl, CURLH_HEADER, -1, header)) {
    reply.headers[lower_case(header->name)] = header->value;
  }
  reply.trouble = trouble_of(result);
  const bool lacks_bytes = transfer.received < transfer.request.into.size() &&
                           (reply.status == http::kOk || reply.status == http::kPartialContent);
  if (result == CURLE_WRITE_ERROR) {
    reply.failure = "the server sent other bytes than were asked for";
  } else if (result != CURLE_OK) {
    reply.failure = curl_easy_strerror(result);
  } else if (lacks_bytes) {
    reply.trouble = HttpReply::Trouble::passing;
    reply.failure = "the server sent fewer bytes than were asked for";
  }
}

/// Empty if libcurl was built for this system, and so knows where its certificates are. The
/// portable program's does not, and each family of distributions has its own place.
std::string find_system_certificates() {
  const curl_version_info_data* built = curl_version_info(CURLVERSION_NOW);
  if (built->cainfo != nullptr || built->capath != nullptr) return "";
  for (const char* path : {"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt",
                           "/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem"}) {
    std::error_code ignored;
    if (std::filesystem::exists(path, ignored)) return path;
  }
  return "";
}

/// Each pause is up to twice the last, at random, so that many clients do not come back together.
std::chrono::milliseconds pause_after(int attempts) {
  thread_local std::minstd_rand random(std::random_device{}());
  constexpr int kFirstPauseMilliseconds = 100;
  constexpr int kMostDoublings = 6;
  const int longest = kFirstPauseMilliseconds << std::min(attempts - 1, kMostDoublings);
  return std::chrono::milliseconds(std::uniform_int_distribution(longest / 2, longest)(random));
}

}  // namespace

std::string HttpReply::header(const std::string& name) const {
  const auto found = headers.find(name);
  return found != headers.end() ? found->second : "";
}

bool HttpReply::is_passing_failure() const {
  if (trouble != Trouble::none) return trouble != Trouble::lasting;
  return (status >= http::kFirstServerError && status != http::kNotImplemented) ||
         status == http::kTooManyRequests || status == http::kRequestTimeout;
}

HttpClient::HttpClient(std::string ca_bundle) : ca_bundle_(std::move(ca_bundle)) {
  static const CURLcode started = curl_global_init(CURL_GLOBAL_DEFAULT);
  if (started != CURLE_OK) {
    throw_cannot_run("cannot start libcurl: {}", curl_easy_strerror(started));
  }
  if (ca_bundle_.empty()) ca_bundle_ = find_system_certificates();
}

HttpClient::Handle HttpClient::take_handle() const {
  const std::lock_guard lock(mutex_);
  if (idle_.empty()) {
    Handle made(curl_easy_init(), curl_easy_cleanup);
    if (!made) throw std::bad_alloc();
    return made;
  }
  Handle handle = std::move(idle_.back());
  idle_.pop_back();
  return handle;
}

HttpReply HttpClient::perform(const HttpRequest& request) const {
  std::unique_ptr<curl_slist, void (*)(curl_slist*)> headers(nullptr, curl_slist_free_all);
  const auto add_header = [&](const std::string& line) {
    headers.reset(curl_slist_append(headers.release(), line.c_str()));
  };
  for (const auto& [name, value] : request.headers) add_header(fmt::format("{}: {}", name, value));
  if (!request.into.empty()) {
    add_header(fmt::format("range: bytes={}-{}", request.offset,
                           request.offset + std::ssize(request.into) - 1));
  }
  // This turns off "Expect: 100-continue", which would cost a round trip for each part.
  add_header("Expect:");

  Handle handle = take_handle();
  Transfer transfer{.request = request, .curl = handle.get()};
  set_request(transfer);
  set_limits(transfer.curl, request);
  curl_easy_setopt(transfer.curl, CURLOPT_HTTPHEADER, headers.get());
  if (!ca_bundle_.empty()) curl_easy_setopt(transfer.curl, CURLOPT_CAINFO, ca_bundle_.c_str());
  take_result(curl_easy_perform(transfer.curl), transfer);
  // This keeps the connection, and forgets the pointers to what is about to go.
  curl_easy_reset(transfer.curl);
  if (transfer.thrown) std::rethrow_exception(transfer.thrown);
  const std::lock_guard lock(mutex_);
  idle_.push_back(std::move(handle));
  return std::move(transfer.reply);
}

std::string host_of(const std::string& url) {
  const std::unique_ptr<CURLU, void (*)(CURLU*)> parsed(curl_url(), curl_url_cleanup);
  char* host = nullptr;
  if (curl_url_set(parsed.get(), CURLUPART_URL, url.c_str(), 0) != CURLUE_OK ||
      curl_url_get(parsed.get(), CURLUPART_HOST, &host, 0) != CURLUE_OK) {
    return "";
  }
  const std::unique_ptr<char, void (*)(void*)> owned(host, curl_free);
  return lower_case(host);
}

int64_t parse_http_date(const std::string& text) { return curl_getdate(text.c_str(), nullptr); }

bool Retries::pause_for_another() {
  using Clock = std::chrono::steady_clock;
  constexpr std::chrono::seconds kPatience(90);
  constexpr std::chrono::milliseconds kNap(20);
  const Clock::time_point now = Clock::now();
  if (attempts_ == 1) first_failure_ = now;
  if (most_attempts_ ? attempts_ >= *most_attempts_ : now - first_failure_ > kPatience) {
    return false;
  }
  for (const auto end = now + pause_after(attempts_); Clock::now() < end;) {
    if (cancel_ != nullptr && cancel_->load()) throw_io("interrupted");
    std::this_thread::sleep_for(kNap);
  }
  ++attempts_;
  return true;
}

}  // namespace shardkit
