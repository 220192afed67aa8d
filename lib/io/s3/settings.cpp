#include "lib/io/s3/settings.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <map>
#include <optional>

#include "lib/io/file.hpp"
#include "lib/text/format.hpp"

namespace shardkit {
namespace {

using IniSection = std::map<std::string, std::string, std::less<>>;

std::string first_variable(std::initializer_list<const char*> names, std::string fallback = {}) {
  for (const char* name : names) {
    const char* value = std::getenv(name);
    if (value != nullptr && *value != '\0') return value;
  }
  return fallback;
}

std::string_view trimmed(std::string_view text) {
  // The last three bytes are UTF-8's byte order mark, which some editors put before the first line.
  constexpr std::string_view kBlank = " \t\r\xef\xbb\xbf";
  text.remove_prefix(std::min(text.find_first_not_of(kBlank), text.size()));
  return text.substr(0, text.find_last_not_of(kBlank) + 1);
}

std::optional<IniSection> read_section(const std::string& path, const std::string& name) {
  if (access(path.c_str(), F_OK) != 0) return std::nullopt;
  const std::string text = read_text_file(path);
  std::optional<IniSection> section;
  bool inside = false;
  for (size_t begin = 0, end = 0; begin < text.size(); begin = end + 1) {
    end = std::min(text.find('\n', begin), text.size());
    const std::string_view line = trimmed(std::string_view(text).substr(begin, end - begin));
    const size_t equals = line.find('=');
    if (line.starts_with('[')) {
      inside = trimmed(line.substr(1, line.find(']') - 1)) == name;
      if (inside && !section) section.emplace();
    } else if (inside && equals != std::string_view::npos) {
      (*section)[lower_case(trimmed(line.substr(0, equals)))] = trimmed(line.substr(equals + 1));
    }
  }
  return section;
}

IniSection read_profile() {
  const std::string home = first_variable({"HOME"});
  const std::string profile = first_variable({"AWS_PROFILE"}, "default");
  const std::string credentials_file =
      first_variable({"AWS_SHARED_CREDENTIALS_FILE"}, home + "/.aws/credentials");
  std::optional<IniSection> credentials = read_section(credentials_file, profile);
  std::optional<IniSection> config =
      read_section(first_variable({"AWS_CONFIG_FILE"}, home + "/.aws/config"),
                   profile == "default" ? profile : "profile " + profile);
  if (!credentials && !config && profile != "default") {
    throw_cannot_run("AWS_PROFILE names {}, which is not in {}", quote(profile),
                     printable(credentials_file));
  }
  IniSection merged = credentials.value_or(IniSection());
  if (config) merged.merge(*config);
  return merged;
}

}  // namespace

S3Settings s3_settings_from_environment() {
  IniSection profile = read_profile();
  S3Settings settings{.access_key = first_variable({"AWS_ACCESS_KEY_ID"}),
                      .secret_key = first_variable({"AWS_SECRET_ACCESS_KEY"}),
                      .session_token = first_variable({"AWS_SESSION_TOKEN"}),
                      .endpoint = first_variable({"AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"},
                                                 profile["endpoint_url"]),
                      .ca_bundle = first_variable({"AWS_CA_BUNDLE"}, profile["ca_bundle"])};
  if (settings.access_key.empty() && settings.secret_key.empty()) {
    settings.access_key = profile["aws_access_key_id"];
    settings.secret_key = profile["aws_secret_access_key"];
    settings.session_token = profile["aws_session_token"];
  }
  if (settings.access_key.empty() != settings.secret_key.empty()) {
    throw_cannot_run("S3 needs both an access key and a secret key, or neither");
  }
  settings.region = first_variable({"AWS_REGION", "AWS_DEFAULT_REGION"},
                                   profile["region"].empty() ? settings.region : profile["region"]);
  if (uri_encode(settings.region, /*keep_slashes=*/false) != settings.region) {
    throw_cannot_run("{} is no AWS region", quote(settings.region));
  }
  if (printable(settings.session_token) != settings.session_token) {
    throw_cannot_run("the AWS session token has control characters in it");
  }
  if (!settings.endpoint.empty() && !settings.endpoint.starts_with("http://") &&
      !settings.endpoint.starts_with("https://")) {
    throw_cannot_run("AWS_ENDPOINT_URL must start with http:// or https://");
  }
  while (settings.endpoint.ends_with('/')) settings.endpoint.pop_back();
  const std::string attempts = first_variable({"AWS_MAX_ATTEMPTS"}, profile["max_attempts"]);
  constexpr int64_t kMostAttempts = 20;
  settings.attempts = static_cast<int>(
      std::clamp<int64_t>(parse_integer(attempts).value_or(settings.attempts), 1, kMostAttempts));
  return settings;
}

std::string uri_encode(std::string_view text, bool keep_slashes) {
  std::string out;
  for (const char letter : text) {
    const auto byte = static_cast<unsigned char>(letter);
    const bool plain = (byte < 0x80 && std::isalnum(byte) != 0) ||
                       std::string_view("-._~").find(letter) != std::string_view::npos;
    out += plain || (keep_slashes && letter == '/') ? std::string(1, letter)
                                                    : fmt::format("%{:02X}", byte);
  }
  return out;
}

std::string s3_url(const S3Settings& settings, std::string_view bucket, std::string_view key) {
  const std::string name = uri_encode(bucket, /*keep_slashes=*/false);
  const std::string path = "/" + uri_encode(key, /*keep_slashes=*/true);
  if (!settings.endpoint.empty()) return fmt::format("{}/{}{}", settings.endpoint, name, path);
  const std::string host = fmt::format("s3.{}.amazonaws.com{}", settings.region,
                                       settings.region.starts_with("cn-") ? ".cn" : "");
  // A dot in the bucket's name would put it outside AWS's wildcard certificate.
  const bool in_path = name.find_first_of(".%_") != std::string::npos;
  return in_path ? fmt::format("https://{}/{}{}", host, name, path)
                 : fmt::format("https://{}.{}{}", name, host, path);
}

}  // namespace shardkit
