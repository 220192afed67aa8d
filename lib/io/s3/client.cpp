#include "lib/io/s3/client.hpp"

#include <algorithm>
#include <array>
#include <limits>
#include <utility>

#include "lib/base/text.hpp"
#include "lib/io/s3/http.hpp"

namespace shardkit {
namespace {

/// Only the code and the region of an error are used, since the rest of its body can echo the
/// request.
struct ServerError {
  std::string code;
  std::string region;
};

ServerError error_in(const S3Request& request, const HttpReply& reply) {
  // Completing an upload takes so long that S3 sends its status first, and may fail afterwards.
  if (reply.status == http::kOk && request.method != "POST") return {};
  pugi::xml_document document;
  document.load_string(reply.body.c_str());
  if (reply.status == http::kOk && document.document_element().empty()) {
    return {"InternalError", ""};
  }
  const pugi::xml_node error = document.child("Error");
  const std::string region = error.child_value("Region");
  return {printable(shorten(error.child_value("Code"), 60)),
          region.empty() ? reply.header("x-amz-bucket-region") : region};
}

bool is_passing_code(const std::string& code) {
  constexpr std::array kCodes = {"RequestTimeout",
                                 "SlowDown",
                                 "InternalError",
                                 "ServiceUnavailable",
                                 "IncompleteBody",
                                 "BadDigest",
                                 "OperationAborted",
                                 "XAmzContentChecksumMismatch",
                                 "ConditionalRequestConflict"};
  return std::ranges::count(kCodes, code) > 0;
}

bool is_denial(const HttpReply& reply, const std::string& code) {
  return reply.status == http::kUnauthorized || reply.status == http::kForbidden ||
         code == "ExpiredToken" || code == "InvalidToken" || code == "InvalidTokenId";
}

bool is_success(long status) {
  return status == http::kOk || status == http::kNoContent || status == http::kPartialContent;
}

std::string advice_on_denial(bool is_reading, bool is_anonymous) {
  if (is_anonymous) {
    return fmt::format(
        "no credentials were found: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or "
        "AWS_PROFILE; for an instance role, use a new profile with the line: {}",
        kLineForAmbientCredentials);
  }
  return fmt::format(
      "check the credentials, and that they allow {}; where the requester pays, set "
      "AWS_REQUEST_PAYER=requester",
      is_reading ? "s3:ListBucket and s3:GetObject"
                 : "s3:PutObject, s3:DeleteObject and s3:AbortMultipartUpload");
}

S3Listing list_pages(const S3Client& client, const S3Path& folder, Query query, size_t enough) {
  const std::string prefix = folder.prefix();
  query.insert({{"list-type", "2"}, {"prefix", prefix}});
  const auto name_of_key = [&](std::string_view key) {
    return std::string(key.substr(std::min(prefix.size(), key.size())));
  };
  S3Listing listing;
  while (true) {
    pugi::xml_document document;
    const pugi::xml_node page = client.list({.path = folder, .is_listing = true, .query = query},
                                            "ListBucketResult", document);
    for (const pugi::xml_node object : page.children("Contents")) {
      std::string name = name_of_key(object.child_value("Key"));
      if (name.empty() || name.ends_with('/')) continue;
      const int64_t size = std::max<int64_t>(0, object.child("Size").text().as_llong());
      listing.objects.emplace_back(std::move(name),
                                   ObjectVersion{size, object.child_value("ETag")});
    }
    for (const pugi::xml_node inner : page.children("CommonPrefixes")) {
      const std::string name = name_of_key(inner.child_value("Prefix"));
      if (name.size() > 1) listing.folders.push_back(name.substr(0, name.size() - 1));
    }
    if (!page.child("IsTruncated").text().as_bool() || listing.objects.size() >= enough) {
      return listing;
    }
    const std::string next = page.child_value("NextContinuationToken");
    if (next.empty() || next == query["continuation-token"]) {
      throw_io("cannot list {}: the server's listing does not go on", printable(folder.spelled()));
    }
    query["continuation-token"] = next;
  }
}

}  // namespace

S3Path::S3Path(std::string_view url) {
  url.remove_prefix(std::min(url.size(), std::string_view("s3://").size()));
  while (url.ends_with('/')) url.remove_suffix(1);
  bucket = url.substr(0, url.find('/'));
  key = url.substr(std::min(url.size(), bucket.size() + 1));
  if (bucket.empty()) throw_cannot_run("an S3 path needs a bucket: s3://BUCKET/PREFIX");
}

std::string S3Path::spelled() const {
  return fmt::format("s3://{}{}{}", bucket, key.empty() ? "" : "/", key);
}

S3Path S3Path::operator/(std::string_view name) const {
  return S3Path(fmt::format("{}/{}", spelled(), name));
}

S3Client::S3Client(S3Settings settings, const std::atomic<bool>* cancel)
    : settings_(std::move(settings)),
      cancel_(cancel),
      http_(settings_.ca_bundle),
      credentials_(settings_, http_, cancel) {}

http::Headers::value_type S3Client::checksum_header(const Readable& body) const {
  if (settings_.sends_md5) return {"content-md5", md5_checksum(body)};
  return {"x-amz-checksum-crc32", crc32_checksum(body)};
}

HttpReply S3Client::attempt(const S3Request& request, const Credentials& credentials) const {
  constexpr int kGraceSeconds = 10;
  HttpRequest plain{
      .method = request.method,
      .url = s3_url(settings_, request.path.bucket, request.is_listing ? "" : request.path.key),
      .headers = request.headers,
      .body = request.body,
      .into = request.into,
      .offset = request.offset,
      .cancel = request.duty == Duty::cleans_up ? nullptr : cancel_,
      .grace = std::chrono::seconds(request.duty == Duty::ends_its_attempt ? kGraceSeconds : 0),
      .is_slow = request.method == "POST" && request.body != nullptr};
  if (!request.query.empty()) plain.url += "?" + query_text(request.query);
  if (settings_.is_requester_paying) plain.headers["x-amz-request-payer"] = "requester";
  if (!credentials.access_key.empty()) {
    sign(plain, credentials, settings_.region, std::time(nullptr));
  }
  HttpReply reply = http_.perform(plain);
  if (reply.status != 0) note_answer();
  return reply;
}

HttpReply S3Client::send(const S3Request& request) const {
  constexpr int kAttemptsToCleanUp = 4;
  constexpr int kAttemptsToConnect = 6;
  const bool cleans_up = request.duty == Duty::cleans_up;
  const auto require_not_cancelled = [&] {
    if (!cleans_up && cancel_ != nullptr && cancel_->load()) throw_io("interrupted");
  };
  std::optional<int> most_attempts = settings_.most_attempts;
  if (cleans_up) most_attempts = kAttemptsToCleanUp;
  Retries retries(most_attempts, cleans_up ? nullptr : cancel_);
  bool has_replaced_credentials = false;
  require_not_cancelled();
  while (true) {
    const Credentials credentials = credentials_.get();
    HttpReply reply = attempt(request, credentials);
    const std::string code = error_in(request, reply).code;
    const bool is_tolerated = std::ranges::count(request.tolerated, reply.status) > 0;
    if (reply.trouble == HttpReply::Trouble::none &&
        (is_tolerated || (is_success(reply.status) && code.empty()))) {
      reply.was_repeated = reply.was_repeated || retries.attempts() > 1;
      return reply;
    }
    require_not_cancelled();
    // A token may be withdrawn early, or expire by a clock that is ahead of ours.
    if (is_denial(reply, code) && !has_replaced_credentials) {
      has_replaced_credentials = true;
      if (credentials_.replace(credentials)) continue;
    }
    // A server that has never answered is more likely misspelt than down for a moment.
    const bool is_absent = reply.trouble == HttpReply::Trouble::unreachable && !most_attempts &&
                           !has_been_answered_ && retries.attempts() >= kAttemptsToConnect;
    const bool may_pass = reply.is_passing_failure() || is_passing_code(code);
    if (!may_pass || is_absent || !retries.pause_for_another()) {
      throw_failure(request, reply, may_pass ? retries.attempts() : 0,
                    credentials.access_key.empty());
    }
  }
}

pugi::xml_node S3Client::list(const S3Request& request, const char* root,
                              pugi::xml_document& document) const {
  const HttpReply reply = send(request);
  if (reply.status != http::kOk) return {};
  if (!document.load_buffer(reply.body.data(), reply.body.size()) || document.child(root).empty()) {
    throw_io("cannot list {}: the server's answer is no S3 listing",
             printable(request.path.spelled()));
  }
  return document.child(root);
}

/// `attempts` is 0 for a failure that was not worth repeating.
void S3Client::throw_failure(const S3Request& request, const HttpReply& reply, int attempts,
                             bool is_anonymous) const {
  const std::string path = printable(request.path.spelled());
  const bool is_reading = request.method == "GET" || request.method == "HEAD";
  const std::string subject =
      fmt::format("cannot {} {}{}", is_reading ? "read" : "write", path,
                  attempts > 0 ? " after " + count_of(attempts, "attempt") : "");
  if (reply.trouble != HttpReply::Trouble::none) throw_io("{}: {}", subject, reply.failure);
  const auto [code, region] = error_in(request, reply);
  const long status = reply.status;
  const std::string answer = fmt::format("HTTP {}{}{}", status, code.empty() ? "" : " ", code);

  if (status == http::kMovedPermanently || status == http::kTemporaryRedirect ||
      code == "AuthorizationHeaderMalformed" ||
      (status == http::kBadRequest && !region.empty() && region != settings_.region)) {
    throw_io("{} is in {}, not in {}; set AWS_REGION", path,
             region.empty() ? "another region" : "the region " + printable(shorten(region, 40)),
             settings_.region);
  }
  if (is_denial(reply, code)) {
    throw_io("access to {} is denied ({}); {}", path, answer,
             advice_on_denial(is_reading, is_anonymous));
  }
  if (is_reading && (status == http::kPreconditionFailed || status == http::kRangeNotSatisfiable)) {
    throw_io<ChangedError>("{} changed while it was read; is a job still saving it?", path);
  }
  if (code == "NoSuchUpload") {
    throw_io("{}: its upload was aborted, by another run or rank, or by the bucket's rules",
             subject);
  }
  if (status == http::kNotFound) {
    throw_io<ChangedError>("{}: no such {}", path, code == "NoSuchBucket" ? "bucket" : "object");
  }
  throw_io("{}: {}", subject, answer);
}

S3Listing list_folder(const S3Client& client, const S3Path& folder) {
  return list_pages(client, folder, {{"delimiter", "/"}}, std::numeric_limits<size_t>::max());
}

std::vector<std::string> list_objects(const S3Client& client, const S3Path& folder, size_t enough) {
  std::vector<std::string> names;
  for (auto& [name, version] : list_pages(client, folder, {}, enough).objects) {
    names.push_back(std::move(name));
  }
  return names;
}

std::optional<ObjectVersion> look_at_object(const S3Client& client, const S3Path& path, Duty duty) {
  if (path.key.empty()) return std::nullopt;
  const HttpReply reply =
      client.send({.path = path, .method = "HEAD", .tolerated = {http::kNotFound}, .duty = duty});
  if (reply.status == http::kNotFound) return std::nullopt;
  return ObjectVersion{.size = parse_integer(reply.header("content-length")).value_or(0),
                       .etag = reply.header("etag"),
                       .writer_id = reply.header(kWriterHeader)};
}

}  // namespace shardkit
