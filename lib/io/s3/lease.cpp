#include "lib/io/s3/lease.hpp"

#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <filesystem>

#include "lib/base/json.hpp"
#include "lib/base/posix.hpp"
#include "lib/base/text.hpp"

namespace shardkit {
namespace {

/// Processes for which this is the same see each other under the same ids. Empty if it is unknown.
std::string process_table_id() {
  const std::string boot = system_posix().boot_id();
  std::error_code error;
  const std::string space = std::filesystem::read_symlink("/proc/self/ns/pid", error);
  return boot.empty() || error ? "" : boot + " " + space;
}

bool is_known_to_be_dead(const Json& lease) {
  const std::string table = process_table_id();
  if (table.empty() || lease.value("process_table", Json()) != table) return false;
  const int64_t process = json_count(json_member(lease, "process"), "process");
  return kill(static_cast<pid_t>(process), 0) != 0 && errno == ESRCH;
}

}  // namespace

std::optional<FoundLease> read_lease(const S3Client& client, const S3Path& path, Duty duty) {
  const HttpReply reply = client.send({.path = path, .tolerated = {http::kNotFound}, .duty = duty});
  if (reply.status == http::kNotFound) return std::nullopt;
  try {
    const Json lease = parse_json(reply.body);
    FoundLease found{.etag = printable(reply.header("etag")),
                     .writer_id = json_string(json_member(lease, "run"), "run"),
                     .seconds_left = json_count(json_member(lease, "seconds"), "seconds")};
    for (const Json& name : json_array(json_member(lease, "files"), "files")) {
      found.files.names.push_back(json_string(name, "a file"));
    }
    found.files.writer_id = json_string(json_member(lease, "files_of"), "files_of");
    const int64_t now = parse_http_date(reply.header("date"));
    const int64_t renewed = parse_http_date(reply.header("last-modified"));
    // Both dates are cut to whole seconds, so the age may be one less than their difference.
    if (now >= 0 && renewed >= 0) found.seconds_left -= now - renewed - 1;
    if (is_known_to_be_dead(lease)) found.seconds_left = 0;
    return found;
  } catch (const Fault& fault) {
    throw_cannot_run("{} is no lease that this version knows: {}", printable(path.spelled()),
                     fault.what());
  }
}

bool Lease::write() {
  // The count gives each version another ETag.
  const MemoryBytes body(dump_json({{"run", writer_id_},
                                    {"renewals", renewals_++},
                                    {"seconds", client_.settings().lease_seconds},
                                    {"process_table", process_table_id()},
                                    {"process", getpid()},
                                    {"files", files_.names},
                                    {"files_of", files_.writer_id}}));
  for (bool is_first = true;; is_first = false) {
    S3Request request{.path = path_,
                      .method = "PUT",
                      .headers = {client_.checksum_header(body)},
                      .body = &body,
                      .tolerated = {http::kPreconditionFailed},
                      .duty = Duty::ends_its_attempt};
    if (etag_.empty()) {
      request.headers["if-none-match"] = "*";
    } else {
      request.headers["if-match"] = etag_;
      request.tolerated.push_back(http::kNotFound);
    }
    const HttpReply reply = client_.send(request);
    if (reply.status == http::kOk) {
      etag_ = printable(reply.header("etag"));
      return true;
    }
    // The version that stands in the way may be this writer's own, if the reply to it was lost.
    const std::optional<FoundLease> found = read_lease(client_, path_);
    if (!found || found->writer_id != writer_id_) return false;
    if (!is_first && found->etag == etag_) {
      throw_cannot_run("cannot renew {}: the server does not take If-Match",
                       printable(path_.spelled()));
    }
    etag_ = found->etag;
  }
}

bool Lease::take(const std::optional<FoundLease>& expired) {
  if (expired) {
    etag_ = expired->etag;
    files_ = expired->files;
  }
  if (!write()) return false;
  renewer_ = std::jthread([this](const std::stop_token& stop) { keep_renewing(stop); });
  return true;
}

void Lease::keep_renewing(const std::stop_token& stop) {
  constexpr int kRenewalsPerTerm = 10;
  const std::chrono::milliseconds term = std::chrono::seconds(client_.settings().lease_seconds);
  std::condition_variable_any alarm;
  std::unique_lock lock(mutex_);
  while (!is_lost_ && !alarm.wait_for(lock, stop, term / kRenewalsPerTerm,
                                      [&] { return stop.stop_requested(); })) {
    try {
      is_lost_ = !write();
    } catch (const std::exception&) {
      // The job's own requests meet the same trouble, and the next renewal may yet be in time.
      continue;
    }
  }
}

void Lease::require_held() const {
  if (!is_lost_) return;
  throw_cannot_run("this run's lease {} is gone; another run may have taken the target over",
                   printable(path_.spelled()));
}

void Lease::confirm() {
  const std::lock_guard lock(mutex_);
  // Reading it first also serves where a server ignores the conditions of a write.
  const std::optional<FoundLease> found = read_lease(client_, path_);
  if (!found || found->writer_id != writer_id_ || !write()) is_lost_ = true;
  require_held();
}

void Lease::set_files(std::vector<std::string> names) {
  {
    const std::lock_guard lock(mutex_);
    files_ = {std::move(names), writer_id_};
  }
  confirm();
}

bool Lease::stop_and_check(Duty duty) {
  renewer_ = {};
  const std::optional<FoundLease> found = read_lease(client_, path_, duty);
  is_lost_ = !found || found->writer_id != writer_id_;
  if (!is_lost_) etag_ = found->etag;
  return !is_lost_;
}

void Lease::release(Duty duty) {
  S3Request request{
      .path = path_,
      .method = "DELETE",
      .headers = {{"if-match", etag_}},
      .tolerated = {http::kNotFound, http::kPreconditionFailed, http::kNotImplemented},
      .duty = duty};
  const HttpReply reply = client_.send(request);
  if (reply.status == http::kNotImplemented) {
    request.headers.clear();
    request.tolerated = {http::kNotFound};
    client_.send(request);
  }
  // After a lost reply, the lease that stands in the way is that of a writer which came later.
  const bool was_not_ours =
      reply.status == http::kPreconditionFailed || reply.status == http::kNotFound;
  if (was_not_ours && !reply.was_repeated) is_lost_ = true;
  require_held();
}

}  // namespace shardkit
