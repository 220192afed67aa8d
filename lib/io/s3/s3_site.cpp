#include "lib/io/s3/s3_site.hpp"

#include <algorithm>
#include <set>

#include "lib/base/limits.hpp"
#include "lib/base/text.hpp"
#include "lib/io/s3/listing.hpp"
#include "lib/io/s3/multipart.hpp"
#include "lib/io/sink.hpp"
#include "lib/io/store.hpp"

namespace shardkit {
namespace {

/// Whether the key is UTF-8 with no empty, "." or ".." step. Some servers, and tools that copy a
/// bucket to a disk, resolve such steps as a file system does.
bool is_plain_key(const std::string& key) {
  return is_utf8(key) && std::ranges::none_of(split(key, '/'), [](const std::string& step) {
           return step.empty() || step == "." || step == "..";
         });
}

/// Credentials for just the keys beneath a prefix may not ask about the prefix's own name.
bool is_known_as_object(const S3Client& client, const S3Path& path) {
  const S3Request request{
      .path = path, .method = "HEAD", .tolerated = {http::kNotFound, http::kForbidden}};
  return !path.key.empty() && client.send(request).status == http::kOk;
}

}  // namespace

S3Site::S3Site(const S3Client& client, S3Path path, std::span<const OutputFile> files)
    : client_(client), path_(std::move(path)), is_folder_(is_folder_output(files)) {
  if (!is_folder_ && path_.key.empty()) {
    throw_cannot_run("{} is a bucket, but the output is a file", printable(path_.spelled()));
  }
  constexpr size_t kLongestKey = 1024;
  constexpr int64_t kLargestObject = kGiB * 1024 * 5;
  for (const OutputFile& file : files) {
    const S3Path object = path_ / file.name;
    if (!is_plain_key(object.key) || object.key.size() > kLongestKey) {
      throw_cannot_run(
          "cannot write {}: a key is UTF-8 of at most {} bytes, with no '.', '..' or '//' in its "
          "path",
          printable(object.spelled()), kLongestKey);
    }
    if (file.size > kLargestObject) {
      throw_cannot_run("cannot write {}: its {} are past the limit of {} for one object",
                       printable(object.spelled()), format_bytes(file.size),
                       format_bytes(kLargestObject));
    }
  }
}

S3Path S3Site::lease_path() const {
  if (is_folder_) return path_ / kLeaseName;
  return S3Path(parent_of(path_.spelled())) / fmt::format(".{}{}", name_of(path_.key), kLeaseName);
}

void S3Site::throw_busy(int64_t seconds_left) const {
  throw_cannot_run("another run is writing {}; if it has died, its lease ends in {} s",
                   printable(path_.spelled()), seconds_left);
}

void S3Site::require_empty(std::span<const std::string> leftovers) const {
  const std::set<std::string> known(leftovers.begin(), leftovers.end());
  for (const std::string& name : list_objects(client_, path_, known.size() + 2)) {
    if (name == kLeaseName || known.contains(name)) continue;
    if (!is_folder_) {
      throw_cannot_run("{} is a folder, but the output is a file", printable(path_.spelled()));
    }
    throw_cannot_run(
        "{} exists and holds {}; not even --force replaces a prefix, since S3 cannot do that in "
        "one step, so remove it or write somewhere else",
        printable(path_.spelled()), quote(name));
  }
}

std::optional<FoundLease> S3Site::require_free() const {
  std::optional<FoundLease> lease = read_lease(client_, lease_path());
  if (lease && lease->seconds_left > 0) throw_busy(lease->seconds_left);
  // A run names no files until it has seen that the prefix is empty. If it died before that, its
  // lease may lie on a finished checkpoint, from which it is worth removing.
  if (!lease || !lease->files.names.empty()) {
    require_empty(lease ? lease->files.names : std::vector<std::string>());
  }
  if (is_folder_ && is_known_as_object(client_, path_)) {
    throw_cannot_run("{} is no folder, but the output is a folder", printable(path_.spelled()));
  }
  return lease;
}

void S3Site::clear(const LeasedFiles& leftovers) const {
  // The uploads go first, so that a run which was only slow cannot complete one afterwards.
  parallel_for(leftovers.names.size(), kRemoteThreads, [&](int, size_t i) {
    abort_other_uploads(client_, path_ / leftovers.names[i], /*kept=*/"", Duty::stops_at_once);
  });
  // An output of one object is whole if it is there at all, so it stays.
  if (!is_folder_) return;
  parallel_for(leftovers.names.size(), kRemoteThreads, [&](int, size_t i) {
    delete_object_of(leftovers.run, client_, path_ / leftovers.names[i], Duty::ends_its_attempt);
  });
}

void delete_object_of(const std::string& run, const S3Client& client, const S3Path& path,
                      Duty duty) {
  const std::optional<ObjectVersion> object = look_at_object(client, path, duty);
  if (!object || object->run.empty() || object->run != run) return;
  client.send({.path = path, .method = "DELETE", .tolerated = {http::kNotFound}, .duty = duty});
}

}  // namespace shardkit
