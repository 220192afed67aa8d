#include "lib/io/s3/s3.hpp"

#include <algorithm>
#include <deque>
#include <random>
#include <set>
#include <span>

#include "lib/base/gather.hpp"
#include "lib/base/limits.hpp"
#include "lib/base/text.hpp"
#include "lib/io/output_files.hpp"
#include "lib/io/s3/client.hpp"
#include "lib/io/s3/lease.hpp"
#include "lib/io/s3/multipart.hpp"
#include "lib/io/store.hpp"

namespace shardkit {
namespace {

/// Deletes the object at `path`, but only if it has the mark of `writer_id`.
void delete_object_of(const std::string& writer_id, const S3Client& client, const S3Path& path,
                      Duty duty) {
  const std::optional<ObjectVersion> object = look_at_object(client, path, duty);
  if (!object || object->writer_id.empty() || object->writer_id != writer_id) return;
  client.send({.path = path, .method = "DELETE", .tolerated = {http::kNotFound}, .duty = duty});
}

/// The destination of an output, which is a prefix or one object, and what others have put there.
class S3Destination {
 public:
  /// The client must outlive this object. Throws Error if the files can have no such place.
  S3Destination(const S3Client& client, S3Path path, std::span<const OutputFile> files);

  [[nodiscard]] bool is_folder() const { return is_folder_; }
  [[nodiscard]] S3Path lease_path() const;

  /// Throws Error if a writer is at work there, or it has objects that no dead writer left. Returns
  /// the lease of a dead writer, if there is one.
  std::optional<FoundLease> require_free() const;

  /// Throws Error if there is anything but the lease and `leftovers` beneath it.
  void require_empty(std::span<const std::string> leftovers = {}) const;

  /// Removes the uploads and objects that a dead writer left. Requires the lease.
  void clear(const LeasedFiles& leftovers, const RequestPolicy& requests) const;

  [[noreturn]] void throw_busy(int64_t seconds_left) const;

 private:
  const S3Client& client_;
  S3Path path_;
  bool is_folder_;
};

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

S3Destination::S3Destination(const S3Client& client, S3Path path, std::span<const OutputFile> files)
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

S3Path S3Destination::lease_path() const {
  if (is_folder_) return path_ / kLeaseName;
  return S3Path(parent_of(path_.spelled())) / fmt::format(".{}{}", name_of(path_.key), kLeaseName);
}

void S3Destination::throw_busy(int64_t seconds_left) const {
  throw_cannot_run("another run is writing {}; if it has died, its lease ends in {} s",
                   printable(path_.spelled()), seconds_left);
}

void S3Destination::require_empty(std::span<const std::string> leftovers) const {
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

std::optional<FoundLease> S3Destination::require_free() const {
  std::optional<FoundLease> lease = read_lease(client_, lease_path());
  if (lease && lease->seconds_left > 0) throw_busy(lease->seconds_left);
  // A writer names no files until it has seen that the prefix is empty. If it died before that, its
  // lease may lie on a finished checkpoint, from which it is worth removing.
  if (!lease || !lease->files.names.empty()) {
    require_empty(lease ? lease->files.names : std::vector<std::string>());
  }
  if (is_folder_ && is_known_as_object(client_, path_)) {
    throw_cannot_run("{} is no folder, but the output is a folder", printable(path_.spelled()));
  }
  return lease;
}

void S3Destination::clear(const LeasedFiles& leftovers, const RequestPolicy& requests) const {
  // The uploads go first, so that a writer which was only slow cannot complete one afterwards.
  requests.for_each(leftovers.names.size(), [&](size_t i) {
    abort_other_uploads(client_, path_ / leftovers.names[i], /*kept=*/"", Duty::stops_at_once);
  });
  // An output of one object is whole if it is there at all, so it stays.
  if (!is_folder_) return;
  requests.for_each(leftovers.names.size(), [&](size_t i) {
    delete_object_of(leftovers.writer_id, client_, path_ / leftovers.names[i],
                     Duty::ends_its_attempt);
  });
}

std::string random_writer_id() {
  std::random_device random;
  return fmt::format("{:08x}{:08x}{:08x}{:08x}", random(), random(), random(), random());
}

/// The uploads of one plan.
class S3Files final : public UploadFiles {
 public:
  S3Files(const S3Client& client, const Lease& lease, Team& team, RequestPolicy requests,
          std::vector<Upload*> uploads)
      : client_(client),
        lease_(lease),
        team_(team),
        requests_(requests),
        uploads_(std::move(uploads)) {}

  [[nodiscard]] UploadLimits limits() const override {
    return {.usual_bytes = 8 * kMiB, .most_parts = 10'000};
  }

  void put(uint32_t file, int64_t number, const Readable& bytes) override {
    lease_.require_held();
    SentPart part = send_part(client_, *uploads_[file], number, bytes);
    const std::lock_guard lock(mutex_);
    sent_.emplace_back(file, std::move(part));
  }

  int64_t finish() override {
    int64_t bytes = 0;
    gather(team_, std::move(sent_), [&](const SentParts& of_member) {
      for (const auto& [file, part] : of_member) {
        uploads_[file]->parts.push_back(part);
        bytes += part.bytes;
      }
    });
    if (!team_.leads()) return 0;
    // No upload can be completed without a part.
    requests_.for_each(uploads_.size(), [&](size_t file) {
      Upload& upload = *uploads_[file];
      if (upload.parts.empty()) {
        upload.parts = {send_part(client_, upload, /*number=*/0, MemoryBytes(""))};
      }
    });
    return bytes;
  }

 private:
  using SentParts = std::vector<std::pair<uint32_t, SentPart>>;

  const S3Client& client_;
  const Lease& lease_;
  Team& team_;
  RequestPolicy requests_;
  std::vector<Upload*> uploads_;
  std::mutex mutex_;
  SentParts sent_;
};

class S3Sink final : public RemoteSink {
 public:
  S3Sink(S3Settings settings, const std::string& url, const Runtime& runtime)
      : client_(std::move(settings), runtime.cancel), path_(url), runtime_(runtime) {}
  S3Sink(const S3Sink&) = delete;
  S3Sink& operator=(const S3Sink&) = delete;

  ~S3Sink() override {
    // A member that fails takes the leader down with it, so it clears up in the leader's place.
    if (!lease_ || is_committed_ || (!runtime_.team->leads() && uploads_.empty())) return;
    try {
      undo();
    } catch (const std::exception&) {
      // The lease stays, so the prefix counts as unfinished, and a later writer clears it.
      return;
    }
  }

  void require_free(std::span<const OutputFile> files) const override {
    const S3Destination destination(client_, path_, files);
    const std::optional<FoundLease> dead = destination.require_free();
    if (dead) destination.require_empty(dead->files.names);
  }

  void claim(std::span<const OutputFile> files, bool replaces) override {
    const S3Destination destination(client_, path_, files);
    is_folder_ = destination.is_folder();
    replaces_ = replaces;
    writer_id_ = broadcast(*runtime_.team, random_writer_id());
    if (!runtime_.team->leads()) {
      lease_.emplace(client_, destination.lease_path(), writer_id_);
      return;
    }
    const std::optional<FoundLease> dead = destination.require_free();
    lease_.emplace(client_, destination.lease_path(), writer_id_);
    has_leftovers_ = dead && !dead->files.names.empty();
    if (!lease_->take(dead)) destination.throw_busy(client_.settings().lease_seconds);
    if (dead) destination.clear(dead->files, requests_);
    has_leftovers_ = false;
    // Another writer may have begun and finished since the first look.
    destination.require_empty();
    std::vector<std::string> names;
    for (const OutputFile& file : files) {
      names.push_back(file.name.substr(0, file.name.find_last_not_of('/') + 1));
    }
    lease_->set_files(std::move(names));
  }

  SinkFiles create(const std::string& folder, std::span<const OutputFile> files,
                   int64_t /*expected_bytes*/) override {
    Team& team = *runtime_.team;
    std::vector<Upload*> uploads;
    for (const OutputFile& file : files) {
      uploads_.push_back(
          {.path = path_ / (folder + file.name), .writer_id = writer_id_, .replaces = replaces_});
      uploads.push_back(&uploads_.back());
    }
    std::vector<std::string> ids(uploads.size());
    requests_.for_each(team.leads() ? uploads.size() : 0, [&](size_t i) {
      begin_upload(client_, *uploads[i]);
      ids[i] = uploads[i]->id;
    });
    ids = broadcast(team, std::move(ids));
    for (size_t i = 0; i < uploads.size(); ++i) uploads[i]->id = ids[i];
    // Only the leader may have spoken to the server so far.
    client_.note_answer();
    return std::make_unique<S3Files>(client_, *lease_, team, requests_, std::move(uploads));
  }

  void hand_over() override {
    // From here on the leader may commit, and no other member may undo that.
    if (!runtime_.team->leads()) uploads_.clear();
    wait_for_members(*runtime_.team);
  }

  void commit(std::span<const std::vector<std::string>> last) override {
    lease_->confirm();
    std::map<std::string, size_t> turn_of_key;
    for (size_t group = 0; group < last.size(); ++group) {
      for (const std::string& name : last[group]) turn_of_key[(path_ / name).key] = group + 1;
    }
    turns_.resize(last.size() + 1);
    for (Upload& upload : uploads_) turns_[turn_of_key[upload.path.key]].push_back(&upload);
    for (const std::vector<Upload*>& uploads : turns_) complete(uploads);

    // One object is committed by its own completion, and cannot be taken back.
    is_committed_ = !is_folder_;
    try {
      if (lease_->stop_and_check(Duty::stops_at_once)) lease_->release(Duty::ends_its_attempt);
      lease_->require_held();
    } catch (const Error&) {
      if (!is_committed_) throw;
    }
    is_committed_ = true;
  }

 private:
  void complete(std::span<Upload* const> uploads) {
    requests_.for_each(uploads.size(), [&](size_t i) {
      Upload& upload = *uploads[i];
      lease_->require_held();
      if (upload.may_have_twins) {
        abort_other_uploads(client_, upload.path, upload.id, Duty::stops_at_once);
      }
      complete_upload(client_, upload);
    });
  }

  void undo() {
    std::exception_ptr failure;
    try {
      requests_.for_each(uploads_.size(), [&](size_t i) {
        const Upload& upload = uploads_[i];
        if (!upload.id.empty()) abort_upload(client_, upload.path, upload.id, Duty::cleans_up);
      });
    } catch (const Error&) {
      // The failure is thrown later, since it matters more that the finished objects are removed.
      failure = std::current_exception();
    }
    // Without the lease, what lies there may be another writer's.
    if (!lease_->stop_and_check(Duty::cleans_up) || has_leftovers_) return;
    // The indexes go first, so that what is left at any moment passes for no checkpoint.
    if (is_folder_) {
      std::for_each(turns_.rbegin(), turns_.rend(), [&](auto& turn) { take_back(turn); });
    }
    if (failure) std::rethrow_exception(failure);
    requests_.for_each(uploads_.size(), [&](size_t i) {
      const Upload& upload = uploads_[i];
      if (upload.may_have_twins) {
        abort_other_uploads(client_, upload.path, /*kept=*/"", Duty::cleans_up);
      }
    });
    lease_->release(Duty::cleans_up);
  }

  void take_back(std::span<Upload* const> uploads) const {
    requests_.for_each(uploads.size(), [&](size_t i) {
      if (!uploads[i]->may_be_complete) return;
      delete_object_of(writer_id_, client_, uploads[i]->path, Duty::cleans_up);
    });
  }

  S3Client client_;
  S3Path path_;
  const Runtime& runtime_;
  RequestPolicy requests_ = request_policy(Latency::network, runtime_.threads);
  std::optional<Lease> lease_;
  std::string writer_id_;
  std::deque<Upload> uploads_;
  /// The uploads in the order in which the commit completes them.
  std::vector<std::vector<Upload*>> turns_;
  bool replaces_ = false;
  bool is_folder_ = true;
  /// A dead writer's files are not cleared yet. The lease must then stay, since only it lists them.
  bool has_leftovers_ = false;
  bool is_committed_ = false;
};

}  // namespace

std::unique_ptr<RemoteSink> make_s3_sink(S3Settings settings, const std::string& url,
                                         const Runtime& runtime) {
  return std::make_unique<S3Sink>(std::move(settings), url, runtime);
}

}  // namespace shardkit
