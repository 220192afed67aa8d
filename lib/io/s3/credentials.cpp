#include "lib/io/s3/credentials.hpp"

#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <cstring>
#include <ctime>
#include <pugixml.hpp>
#include <string>
#include <thread>
#include <vector>

#include "lib/base/json.hpp"
#include "lib/base/limits.hpp"
#include "lib/base/text.hpp"
#include "lib/io/file.hpp"
#include "lib/io/s3/signing.hpp"

namespace shardkit {
namespace {

struct ChildOutcome {
  bool has_succeeded = false;
  std::string output;
  std::string errors;
};

/// Takes one stream of a child. It is a file in memory, so the child never waits for a reader.
class Capture {
 public:
  Capture() : fd_(memfd_create("output", MFD_CLOEXEC)) {
    if (fd_ < 0) throw_errno("create", "a file in memory");
  }
  Capture(const Capture&) = delete;
  Capture& operator=(const Capture&) = delete;
  ~Capture() { close(fd_); }

  [[nodiscard]] int fd() const { return fd_; }

  [[nodiscard]] std::string text() const {
    std::string bytes(kMiB, '\0');
    bytes.resize(std::max<int64_t>(0, pread(fd_, bytes.data(), bytes.size(), 0)));
    bytes.erase(bytes.find_last_not_of('\n') + 1);
    return bytes;
  }

 private:
  int fd_;
};

/// Runs a program from the PATH, with no shell, and waits for it. Throws Error if it cannot be
/// started, or if `cancel` is set and turns true, which ends the program.
ChildOutcome run_child(std::vector<std::string> command, const std::atomic<bool>* cancel) {
  std::vector<char*> arguments;
  for (std::string& word : command) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  const Capture output;
  const Capture errors;
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, output.fd(), STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&actions, errors.fd(), STDERR_FILENO);
  pid_t child = 0;
  const int failure =
      posix_spawnp(&child, arguments[0], &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (failure != 0) {
    errno = failure;
    throw_errno("run", command[0]);
  }

  int status = 0;
  while (waitpid(child, &status, WNOHANG) == 0) {
    if (cancel != nullptr && cancel->load()) {
      kill(child, SIGKILL);
      waitpid(child, &status, 0);
      throw_cannot_run("interrupted");
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  return {.has_succeeded = status == 0, .output = output.text(), .errors = errors.text()};
}

/// Parses a time such as "2030-01-02T03:04:05Z", with or without a fraction, and with any zone.
int64_t parse_expiry(const std::string& text, std::string_view source) {
  std::tm fields{};
  const char* rest = strptime(text.c_str(), "%Y-%m-%dT%H:%M:%S", &fields);
  if (rest == nullptr) rest = strptime(text.c_str(), "%Y-%m-%d %H:%M:%S", &fields);
  if (rest != nullptr) rest += std::strspn(rest, ".0123456789");
  std::tm zone{};
  if (rest == nullptr || (*rest != '\0' && strptime(rest, "%z", &zone) == nullptr)) {
    throw_cannot_run("the Expiration that {} gave is no ISO 8601 time", source);
  }
  return timegm(&fields) - zone.tm_gmtoff;
}

/// `field` gives the value of each of the names that AWS uses, or nothing.
Credentials credentials_from(std::string_view source, const char* token_name,
                             const std::function<std::string(const char*)>& field) {
  Credentials made{field("AccessKeyId"), field("SecretAccessKey"), field(token_name)};
  if (made.access_key.empty() || made.secret_key.empty()) {
    throw_cannot_run("{} gave no AccessKeyId and SecretAccessKey", source);
  }
  const std::string expiry = field("Expiration");
  if (!expiry.empty()) made.expiry = parse_expiry(expiry, source);
  return made;
}

/// The parser's own message is not used, since it quotes the text.
Json json_from(std::string_view source, const std::string& text) {
  Json document = Json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!document.is_object()) throw_cannot_run("{} gave no JSON object", source);
  return document;
}

Credentials credentials_in(const Json& document, std::string_view source, const char* token_name) {
  return credentials_from(source, token_name, [&](const char* name) {
    const Json value = document.value(name, Json());
    return value.is_string() ? value.get<std::string>() : "";
  });
}

std::string token_in(const std::string& file) {
  std::string token = read_text_file(file);
  token.erase(token.find_last_not_of(" \r\n") + 1);
  return token;
}

void require_fit_for_header(const std::string& text, std::string_view what) {
  if (printable(text) != text) throw_cannot_run("{} has control characters in it", what);
}

}  // namespace

Credentials CredentialCache::fetch(const ProcessSource& source) const {
  constexpr std::string_view kSource = "credential_process";
  constexpr size_t kLongestComplaint = 300;
  const ChildOutcome outcome = run_child(source.command, cancel_);
  if (!outcome.has_succeeded) {
    throw_cannot_run("{} failed: {}", kSource,
                     printable(shorten(outcome.errors, kLongestComplaint)));
  }
  const Json document = json_from(kSource, outcome.output);
  if (document.value("Version", Json()) != 1) throw_cannot_run("{} gave no Version 1", kSource);
  return credentials_in(document, kSource, "SessionToken");
}

HttpReply CredentialCache::ask(const HttpRequest& request, std::string_view whom) const {
  constexpr int kAttemptsAtFirst = 6;
  // A long wait is worthwhile only for a job that is under way and whose credentials have expired.
  std::optional<int> attempts = settings_.most_attempts;
  if (!current_ && !attempts) attempts = kAttemptsAtFirst;
  if (has_valid_ones()) attempts = 1;
  Retries retries(attempts, cancel_);
  HttpReply reply = http_.perform(request);
  while (reply.is_passing_failure() && retries.pause_for_another()) reply = http_.perform(request);
  if (reply.trouble != HttpReply::Trouble::none) {
    throw_cannot_run("cannot get credentials from {}: {}", whom, reply.failure);
  }
  if (reply.status == http::kOk) return reply;
  pugi::xml_document document;
  document.load_string(reply.body.c_str());
  const std::string code =
      document.first_element_by_path("ErrorResponse/Error").child_value("Code");
  throw_cannot_run("cannot get credentials from {}: HTTP {}{}", whom, reply.status,
                   code.empty() ? "" : " " + printable(shorten(code, 60)));
}

Credentials CredentialCache::fetch(const WebIdentitySource& source) const {
  constexpr std::string_view kSource = "STS, for the web identity token";
  const MemoryBytes form(query_text({{"Action", "AssumeRoleWithWebIdentity"},
                                     {"Version", "2011-06-15"},
                                     {"RoleArn", source.role_arn},
                                     {"RoleSessionName", source.session_name},
                                     {"WebIdentityToken", token_in(source.token_file)}}));
  const HttpReply reply = ask({.method = "POST",
                               .url = source.endpoint + "/",
                               .headers = {{"content-type", "application/x-www-form-urlencoded"}},
                               .body = &form,
                               .cancel = cancel_},
                              kSource);
  pugi::xml_document document;
  document.load_string(reply.body.c_str());
  const pugi::xml_node fields = document.first_element_by_path(
      "AssumeRoleWithWebIdentityResponse/AssumeRoleWithWebIdentityResult/Credentials");
  return credentials_from("STS", "SessionToken",
                          [&](const char* name) { return fields.child_value(name); });
}

Credentials CredentialCache::fetch(const ContainerSource& source) const {
  constexpr std::string_view kSource = "AWS_CONTAINER_CREDENTIALS_FULL_URI";
  HttpRequest request{.url = source.url, .cancel = cancel_, .avoids_proxy = true};
  const std::string token = source.token_file.empty() ? source.token : token_in(source.token_file);
  require_fit_for_header(token, "the container's authorization token");
  if (!token.empty()) request.headers["authorization"] = token;
  return credentials_in(json_from(kSource, ask(request, kSource).body), kSource, "Token");
}

bool CredentialCache::has_valid_ones() const {
  return current_ && (!current_->expiry || std::time(nullptr) < *current_->expiry);
}

void CredentialCache::renew() {
  try {
    Credentials fresh = std::visit([this](const auto& source) { return this->fetch(source); },
                                   settings_.credentials);
    require_fit_for_header(fresh.session_token, "the AWS session token");
    require_fit_for_header(fresh.access_key, "the AWS access key");
    current_ = std::move(fresh);
  } catch (const Error&) {
    // The source is asked again before the present ones run out.
    if (!has_valid_ones()) throw;
  }
  constexpr int64_t kLongestLeadSeconds = int64_t{15} * 60;
  const int64_t now = std::time(nullptr);
  const int64_t left = current_->expiry.value_or(std::numeric_limits<int64_t>::max()) - now;
  renewal_time_ = now + std::max<int64_t>(1, left - std::min(kLongestLeadSeconds, left / 2));
}

Credentials CredentialCache::get() {
  const std::lock_guard lock(mutex_);
  if (!current_ || std::time(nullptr) >= renewal_time_) renew();
  return *current_;
}

bool CredentialCache::replace(const Credentials& used) {
  const std::lock_guard lock(mutex_);
  const auto is_used = [&] {
    return current_->access_key == used.access_key && current_->session_token == used.session_token;
  };
  if (is_used()) renew();
  return !is_used();
}

}  // namespace shardkit
