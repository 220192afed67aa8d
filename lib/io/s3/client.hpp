/// Signed requests to S3, with retries, and the listings that are made of them.
#pragma once

#include <atomic>
#include <pugixml.hpp>
#include <string>
#include <vector>

#include "lib/io/s3/credentials.hpp"
#include "lib/io/s3/signing.hpp"

namespace shardkit {

struct S3Path {
  std::string bucket;
  std::string key;  ///< Has no slash at its end.

  /// Throws Error if the URL names no bucket.
  explicit S3Path(std::string_view url);

  [[nodiscard]] std::string spelled() const;
  /// What the keys beneath this path start with.
  [[nodiscard]] std::string prefix() const { return key.empty() ? "" : key + "/"; }
  [[nodiscard]] S3Path operator/(std::string_view name) const;
};

/// What happens to a request when the job is cancelled.
enum class Duty : std::uint8_t {
  stops_at_once,
  /// The request gets some seconds to end, so that what it has changed is known.
  ends_its_attempt,
  /// The request is sent all the same, but with few attempts.
  cleans_up,
};

struct S3Request {
  S3Path path;
  std::string method = "GET";
  /// True if the request goes to the bucket, and `path` is only what messages name.
  bool is_listing = false;
  Query query;
  http::Headers headers;
  const Readable* body = nullptr;
  /// If not empty, this buffer gets the object's bytes from `offset` on.
  std::span<char> into;
  int64_t offset = 0;
  /// The statuses of failure that the caller deals with.
  std::vector<long> tolerated;
  Duty duty = Duty::stops_at_once;
};

/// Signed requests. Any thread may send.
class S3Client {
 public:
  /// `cancel` may be null.
  S3Client(S3Settings settings, const std::atomic<bool>* cancel);

  [[nodiscard]] const S3Settings& settings() const { return settings_; }

  /// The header by which the server verifies `body`.
  [[nodiscard]] http::Headers::value_type checksum_header(const Readable& body) const;

  /// Tries again, with growing pauses, after a failure that may pass. Throws Error on any other
  /// that is not tolerated, and after the last attempt.
  HttpReply send(const S3Request& request) const;

  /// Returns the XML element `root` of a listing, within `document`. The element is empty if the
  /// request failed in a way that it tolerates.
  pugi::xml_node list(const S3Request& request, const char* root,
                      pugi::xml_document& document) const;

  /// Notes that the server exists, so that it is waited for if it cannot be reached.
  void note_answer() const { has_been_answered_ = true; }

 private:
  [[nodiscard]] HttpReply attempt(const S3Request& request, const Credentials& credentials) const;
  [[noreturn]] void throw_failure(const S3Request& request, const HttpReply& reply, int attempts,
                                  bool is_anonymous) const;

  S3Settings settings_;
  const std::atomic<bool>* cancel_;
  HttpClient http_;
  mutable CredentialCache credentials_;
  mutable std::atomic<bool> has_been_answered_ = false;
};

struct ObjectVersion {
  int64_t size = 0;
  std::string etag;
  /// The id of the shardkit writer that uploaded the object, if one did. A listing leaves it empty.
  std::string writer_id;
};

/// The header under which an object keeps ObjectVersion::writer_id.
inline constexpr const char* kWriterHeader = "x-amz-meta-shardkit-run";

/// What lies beneath a prefix, by names that are relative to it.
struct S3Listing {
  std::vector<std::pair<std::string, ObjectVersion>> objects;
  std::vector<std::string> folders;
};

/// The objects and folders directly beneath `folder`.
[[nodiscard]] S3Listing list_folder(const S3Client& client, const S3Path& folder);

/// The names of the objects at any depth, though the listing may stop once it has `enough`. The
/// empty objects that consoles make for folders do not count.
[[nodiscard]] std::vector<std::string> list_objects(const S3Client& client, const S3Path& folder,
                                                    size_t enough);

[[nodiscard]] std::optional<ObjectVersion> look_at_object(const S3Client& client,
                                                          const S3Path& path,
                                                          Duty duty = Duty::stops_at_once);

}  // namespace shardkit
