#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

namespace shardkit {

struct Credentials {
  /// Empty for anonymous requests.
  std::string access_key;
  std::string secret_key;
  std::string session_token;
  /// When the credentials expire, in seconds since 1970.
  std::optional<std::int64_t> expiry;
};

struct ProcessSource {
  std::vector<std::string> command;
};

struct WebIdentitySource {
  std::string token_file;
  std::string role_arn;
  std::string session_name;
  std::string endpoint;
};

struct ContainerSource {
  std::string url;
  std::string token;
  std::string token_file;
};

using CredentialSource =
    std::variant<Credentials, ProcessSource, WebIdentitySource, ContainerSource>;

struct S3Settings {
  enum class Addressing : std::uint8_t { automatic, path, virtual_host };

  CredentialSource credentials;
  std::string region = "us-east-1";
  /// Empty for AWS itself.
  std::string endpoint;
  Addressing addressing = Addressing::automatic;
  bool uses_fips = false;
  bool uses_dualstack = false;
  std::string ca_bundle;
  bool is_requester_paying = false;
  /// Sends MD5 checksums, for servers that do not know S3's newer ones.
  bool sends_md5 = false;
  std::optional<int> most_attempts;
  /// How long a lease holds after its last renewal.
  std::int64_t lease_seconds = 300;
};

/// Reads the settings from the AWS_* variables and the credentials and config files, and from
/// nowhere else: the instance metadata service is never asked. Throws Error, which never holds a
/// secret.
[[nodiscard]] S3Settings s3_settings_from_environment();

/// The URL of an object, or of the bucket if `key` is empty.
[[nodiscard]] std::string s3_url(const S3Settings& settings, std::string_view bucket,
                                 std::string_view key);

/// Percent-encodes as a signature requires.
[[nodiscard]] std::string uri_encode(std::string_view text, bool keep_slashes);

/// Whether a container's token may be sent there: over TLS, or to this host or its agent.
[[nodiscard]] bool is_safe_container_url(const std::string& url);

/// The line of a profile by which the AWS CLI serves the credentials that it finds with no profile.
inline constexpr std::string_view kLineForAmbientCredentials =
    "credential_process = env -u AWS_PROFILE aws configure export-credentials";

}  // namespace shardkit
