#pragma once

#include <string>

namespace shardkit {

struct S3Settings {
  /// Empty to read anonymously.
  std::string access_key;
  std::string secret_key;
  std::string session_token;
  std::string region = "us-east-1";
  /// Empty for AWS itself.
  std::string endpoint;
  std::string ca_bundle;
  int attempts = 6;
};

/// From the AWS_* variables and the credentials and config files, and from nowhere else: no
/// metadata service is ever asked. Throws Error, which never holds a secret.
[[nodiscard]] S3Settings s3_settings_from_environment();

/// The URL of an object, or of the bucket if `key` is empty.
[[nodiscard]] std::string s3_url(const S3Settings& settings, std::string_view bucket,
                                 std::string_view key);

/// Percent-encodes as SigV4 requires; curl signs the URL exactly as it is given.
[[nodiscard]] std::string uri_encode(std::string_view text, bool keep_slashes);

}  // namespace shardkit
