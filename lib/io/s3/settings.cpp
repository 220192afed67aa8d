#include "lib/io/s3/settings.hpp"

#include <arpa/inet.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <map>

#include "lib/base/text.hpp"
#include "lib/io/file.hpp"
#include "lib/io/s3/http.hpp"

namespace shardkit {
namespace {

/// The value of the first environment variable that is set and not empty.
std::string first_variable(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    const char* value = std::getenv(name);
    if (value != nullptr && *value != '\0') return value;
  }
  return "";
}

/// The words of a line as a shell would split it, with nothing expanded. None if a quote is open.
std::vector<std::string> split_words(std::string_view line) {
  std::vector<std::string> words;
  bool is_in_word = false;
  char open_quote = '\0';
  for (size_t i = 0; i < line.size(); ++i) {
    const char letter = line[i];
    if (open_quote == '\0' && (letter == ' ' || letter == '\t')) {
      is_in_word = false;
      continue;
    }
    if (!is_in_word) words.emplace_back();
    is_in_word = true;
    const char next = i + 1 < line.size() ? line[i + 1] : '\0';
    const bool can_escape =
        open_quote == '\0' ? next != '\0' : open_quote == '"' && (next == '"' || next == '\\');
    if (letter == '\\' && can_escape) {
      words.back() += line[++i];
    } else if (letter == open_quote) {
      open_quote = '\0';
    } else if (open_quote == '\0' && (letter == '"' || letter == '\'')) {
      open_quote = letter;
    } else {
      words.back() += letter;
    }
  }
  if (open_quote != '\0') words.clear();
  return words;
}

// The AWS config and credentials files, read as botocore reads them.

/// A setting that is nested under another is called "outer.inner".
using AwsSettings = std::map<std::string, std::string>;

struct AwsProfile {
  std::string name;
  /// The settings of both files. Where they disagree, the credentials file wins.
  AwsSettings settings;
  /// The settings of the [services] section that the profile names.
  AwsSettings services;
  bool has_keys_in_credentials_file = false;

  /// The first of `variables` that is set, or else the setting, or else nothing.
  [[nodiscard]] std::string get(const std::string& setting,
                                std::initializer_list<const char*> variables = {}) const;
};

/// The sections of a file, by the text between their brackets.
using Sections = std::vector<std::pair<std::string, AwsSettings>>;

/// The lines that are indented beneath a setting with no value are nested in it.
Sections read_sections(const std::string& path) {
  if (access(path.c_str(), F_OK) != 0) return {};
  const std::string text = read_text_file(path);
  if (text.find('\0') != std::string::npos) {
    throw_cannot_run("{} is not UTF-8 text; save it in that encoding", printable(path));
  }
  Sections sections;
  std::string outer;
  size_t outer_indent = 0;
  for (const std::string& whole : split(without_byte_order_mark(text), '\n')) {
    const std::string_view line = without_outer_blanks(whole);
    if (line.empty() || line.starts_with('#') || line.starts_with(';')) continue;
    const size_t indent = whole.find_first_not_of(" \t");
    const size_t divider = line.find_first_of("=:");
    if (line.starts_with('[') && line.find(']') != std::string_view::npos) {
      sections.emplace_back(without_outer_blanks(line.substr(1, line.rfind(']') - 1)),
                            AwsSettings());
      outer.clear();
      continue;
    }
    if (sections.empty() || divider == std::string_view::npos) continue;
    const bool is_nested = !outer.empty() && indent > outer_indent;
    const std::string name = lower_case(without_outer_blanks(line.substr(0, divider)));
    const std::string_view value = without_outer_blanks(line.substr(divider + 1));
    sections.back().second[is_nested ? fmt::format("{}.{}", outer, name) : name] = value;
    if (is_nested) continue;
    outer = value.empty() ? name : "";
    outer_indent = indent;
  }
  return sections;
}

std::optional<AwsSettings> find_section(const Sections& sections, const std::string& kind,
                                        const std::string& name) {
  std::optional<AwsSettings> found;
  for (const auto& [title, settings] : sections) {
    const bool is_bare = kind.empty() || (kind == "profile" && name == "default");
    if ((is_bare && title == name) || split_words(title) == std::vector{kind, name}) {
      found = settings;
    }
  }
  return found;
}

std::string file_path(const char* variable, const char* name) {
  std::string path = first_variable({variable});
  if (path.empty()) path = fmt::format("~/.aws/{}", name);
  return path.starts_with("~/") ? first_variable({"HOME"}) + path.substr(1) : path;
}

std::string AwsProfile::get(const std::string& setting,
                            std::initializer_list<const char*> variables) const {
  std::string value = first_variable(variables);
  const auto found = settings.find(setting);
  return value.empty() && found != settings.end() ? found->second : value;
}

/// The profile that the environment names. Throws Error, which never holds a line of the files.
AwsProfile read_aws_profile() {
  AwsProfile profile{.name = first_variable({"AWS_DEFAULT_PROFILE", "AWS_PROFILE"})};
  if (profile.name.empty()) profile.name = "default";
  const std::string credentials_file = file_path("AWS_SHARED_CREDENTIALS_FILE", "credentials");
  const std::string config_file = file_path("AWS_CONFIG_FILE", "config");
  const Sections config = read_sections(config_file);
  std::optional<AwsSettings> in_credentials =
      find_section(read_sections(credentials_file), "", profile.name);
  std::optional<AwsSettings> in_config = find_section(config, "profile", profile.name);
  if (!in_credentials && !in_config && profile.name != "default") {
    throw_cannot_run("AWS_PROFILE names {}, which is not in {} or {}", quote(profile.name),
                     printable(credentials_file), printable(config_file));
  }
  if (in_credentials) profile.settings = std::move(*in_credentials);
  profile.has_keys_in_credentials_file = profile.settings.contains("aws_access_key_id");
  if (in_config) profile.settings.merge(*in_config);

  const std::string services = profile.get("services");
  if (services.empty()) return profile;
  profile.services = find_section(config, "services", services).value_or(AwsSettings());
  if (profile.services.empty()) {
    throw_cannot_run("the AWS profile {} names the services {}, which are not in {}",
                     quote(profile.name), quote(services), printable(config_file));
  }
  return profile;
}

bool is_on(const std::string& value) { return lower_case(value) == "true"; }

std::string aws_domain(const std::string& region) {
  return fmt::format("{}.amazonaws.com{}", region, region.starts_with("cn-") ? ".cn" : "");
}

/// Returns an empty string if the service is AWS's own.
std::string endpoint_of(const AwsProfile& profile, const std::string& service,
                        const char* own_variable) {
  if (is_on(profile.get("ignore_configured_endpoint_urls",
                        {"AWS_IGNORE_CONFIGURED_ENDPOINT_URLS"}))) {
    return "";
  }
  std::string url = first_variable({own_variable, "AWS_ENDPOINT_URL"});
  const auto in_services = profile.services.find(service + ".endpoint_url");
  if (url.empty() && in_services != profile.services.end()) url = in_services->second;
  if (url.empty()) url = profile.get("endpoint_url");
  // Only an old plugin read it there, but ignoring it would send the requests to AWS.
  if (url.empty() && !profile.get(service + ".endpoint_url").empty()) {
    throw_cannot_run(
        "the AWS profile {} has endpoint_url nested under {}, where AWS's tools ignore it; move it "
        "up into the profile",
        quote(profile.name), service);
  }
  if (!url.empty() && !url.starts_with("http://") && !url.starts_with("https://")) {
    throw_cannot_run("AWS_ENDPOINT_URL must start with http:// or https://, as must endpoint_url");
  }
  while (url.ends_with('/') && !url.ends_with("://")) url.pop_back();
  return url;
}

[[noreturn]] void throw_unsupported(const AwsProfile& profile, std::string_view what) {
  throw_cannot_run(
      "the AWS profile {} gets its credentials by {}, which shardkit cannot do itself; use a new "
      "profile with the line: credential_process = aws configure export-credentials --profile '{}'",
      quote(profile.name), what, printable(profile.name));
}

Credentials keys_from(Credentials keys) {
  if (keys.access_key.empty() != keys.secret_key.empty()) {
    throw_cannot_run("S3 needs both an access key and a secret key, or neither");
  }
  return keys;
}

WebIdentitySource web_identity(const AwsProfile& profile, std::string token_file,
                               const std::string& region) {
  WebIdentitySource source{
      .token_file = std::move(token_file),
      .role_arn = profile.get("role_arn", {"AWS_ROLE_ARN"}),
      .session_name = profile.get("role_session_name", {"AWS_ROLE_SESSION_NAME"}),
      .endpoint = endpoint_of(profile, "sts", "AWS_ENDPOINT_URL_STS")};
  if (source.role_arn.empty()) {
    throw_cannot_run("a web identity token needs a role; set AWS_ROLE_ARN or role_arn");
  }
  if (source.session_name.empty()) source.session_name = "shardkit";
  if (source.endpoint.empty()) source.endpoint = "https://sts." + aws_domain(region);
  return source;
}

CredentialSource container_or_nobody() {
  for (const char* variable : {"AWS_CREDENTIAL_FILE", "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI"}) {
    if (first_variable({variable}).empty()) continue;
    throw_cannot_run("shardkit does not follow {}; use a new profile with the line: {}", variable,
                     kLineForAmbientCredentials);
  }
  const std::string url = first_variable({"AWS_CONTAINER_CREDENTIALS_FULL_URI"});
  if (url.empty()) return Credentials();
  if (!is_safe_container_url(url)) {
    throw_cannot_run(
        "AWS_CONTAINER_CREDENTIALS_FULL_URI must use https, or name this host or its container "
        "agent");
  }
  return ContainerSource{.url = url,
                         .token = first_variable({"AWS_CONTAINER_AUTHORIZATION_TOKEN"}),
                         .token_file = first_variable({"AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"})};
}

/// The sources are tried in botocore's order.
CredentialSource choose_source(const AwsProfile& profile, const std::string& region) {
  Credentials keys =
      keys_from({first_variable({"AWS_ACCESS_KEY_ID"}), first_variable({"AWS_SECRET_ACCESS_KEY"}),
                 first_variable({"AWS_SECURITY_TOKEN", "AWS_SESSION_TOKEN"})});
  if (!keys.access_key.empty()) return keys;
  const auto has = [&](const char* setting) { return !profile.get(setting).empty(); };
  if (has("role_arn") && !has("web_identity_token_file")) throw_unsupported(profile, "role_arn");
  std::string token_file = profile.get("web_identity_token_file", {"AWS_WEB_IDENTITY_TOKEN_FILE"});
  if (!token_file.empty()) return web_identity(profile, std::move(token_file), region);
  if (has("sso_account_id") || has("sso_role_name")) throw_unsupported(profile, "SSO");

  if (!profile.has_keys_in_credentials_file) {
    if (has("login_session")) throw_unsupported(profile, "login_session");
    if (has("credential_process")) {
      ProcessSource process{split_words(profile.get("credential_process"))};
      if (process.command.empty()) throw_cannot_run("credential_process has a quote left open");
      return process;
    }
  }
  keys = keys_from(
      {profile.get("aws_access_key_id"), profile.get("aws_secret_access_key"),
       profile.get(has("aws_security_token") ? "aws_security_token" : "aws_session_token")});
  if (!keys.access_key.empty()) return keys;
  if (has("sso_session") || has("sso_start_url")) throw_unsupported(profile, "SSO");
  return container_or_nobody();
}

S3Settings::Addressing addressing_of(const std::string& style) {
  if (style.empty() || style == "auto") return S3Settings::Addressing::automatic;
  if (style == "path") return S3Settings::Addressing::path;
  if (style == "virtual") return S3Settings::Addressing::virtual_host;
  throw_cannot_run("addressing_style is {}, and must be auto, path or virtual", quote(style));
}

}  // namespace

S3Settings s3_settings_from_environment() {
  const AwsProfile profile = read_aws_profile();
  const std::string checksums =
      profile.get("request_checksum_calculation", {"AWS_REQUEST_CHECKSUM_CALCULATION"});
  S3Settings settings{
      .endpoint = endpoint_of(profile, "s3", "AWS_ENDPOINT_URL_S3"),
      .addressing = addressing_of(profile.get("s3.addressing_style")),
      .uses_fips = is_on(profile.get("use_fips_endpoint", {"AWS_USE_FIPS_ENDPOINT"})),
      .uses_dualstack =
          is_on(profile.get("use_dualstack_endpoint", {"AWS_USE_DUALSTACK_ENDPOINT"})) ||
          is_on(profile.get("s3.use_dualstack_endpoint")),
      .ca_bundle = profile.get("ca_bundle", {"AWS_CA_BUNDLE"}),
      .is_requester_paying = profile.get("request_payer", {"AWS_REQUEST_PAYER"}) == "requester",
      .sends_md5 = lower_case(checksums) == "when_required"};
  const std::string region = profile.get("region", {"AWS_REGION", "AWS_DEFAULT_REGION"});
  if (!region.empty()) settings.region = region;
  if (uri_encode(region, /*keep_slashes=*/false) != region) {
    throw_cannot_run("{} is no AWS region", quote(region));
  }
  settings.credentials = choose_source(profile, settings.region);

  constexpr int64_t kMostAttempts = 1000;
  if (const auto attempts = parse_integer(profile.get("max_attempts", {"AWS_MAX_ATTEMPTS"}))) {
    settings.most_attempts = static_cast<int>(std::clamp<int64_t>(*attempts, 1, kMostAttempts));
  }
  constexpr int64_t kLongestLease = int64_t{24} * 3600;
  const std::string lease = first_variable({"SHARDKIT_LEASE_SECONDS"});
  if (!lease.empty()) settings.lease_seconds = parse_integer(lease).value_or(0);
  if (settings.lease_seconds < 1 || settings.lease_seconds > kLongestLease) {
    throw_cannot_run("SHARDKIT_LEASE_SECONDS must be a number from 1 to {}", kLongestLease);
  }
  return settings;
}

bool is_safe_container_url(const std::string& url) {
  const std::string host = host_of(url);
  if (host.empty()) return false;
  if (!url.starts_with("http://")) return url.starts_with("https://");
  constexpr uint32_t kLoopbackNet = 127;
  in_addr address{};
  const bool is_loopback = inet_pton(AF_INET, host.c_str(), &address) == 1 &&
                           ntohl(address.s_addr) >> 24 == kLoopbackNet;
  const auto agents = {"localhost", "[::1]", "169.254.170.2", "169.254.170.23", "[fd00:ec2::23]"};
  return is_loopback || std::ranges::count(agents, host) > 0;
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
  std::string endpoint = settings.endpoint;
  if (endpoint.empty()) {
    endpoint =
        fmt::format("https://s3{}.{}{}", settings.uses_fips ? "-fips" : "",
                    settings.uses_dualstack ? "dualstack." : "", aws_domain(settings.region));
  }
  // A dot in the bucket's name would put it outside a wildcard certificate.
  const bool can_be_host =
      name.find_first_of(endpoint.starts_with("https") ? ".%_" : "%_") == std::string::npos &&
      lower_case(name) == name;
  const bool is_host = settings.addressing == S3Settings::Addressing::automatic
                           ? settings.endpoint.empty()
                           : settings.addressing == S3Settings::Addressing::virtual_host;
  if (!is_host || !can_be_host) return fmt::format("{}/{}{}", endpoint, name, path);
  return endpoint.insert(endpoint.find("://") + 3, name + ".") + path;
}

}  // namespace shardkit
