#include "lib/io/s3/s3_sink.hpp"

#include <deque>
#include <random>

#include "lib/base/gather.hpp"
#include "lib/base/limits.hpp"
#include "lib/base/text.hpp"
#include "lib/io/s3/listing.hpp"
#include "lib/io/s3/multipart.hpp"
#include "lib/io/s3/s3_site.hpp"

namespace shardkit {
namespace {

std::string random_run_name() {
  std::random_device random;
  return fmt::format("{:08x}{:08x}{:08x}{:08x}", random(), random(), random(), random());
}

/// The uploads of one plan.
class S3Files final : public PartFiles {
 public:
  S3Files(const S3Client& client, const Lease& lease, Team& team, std::vector<Upload*> uploads)
      : client_(client), lease_(lease), team_(team), uploads_(std::move(uploads)) {}

  [[nodiscard]] PartLimits limits() const override {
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
    parallel_for(uploads_.size(), kRemoteThreads, [&](int, size_t file) {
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
      // The lease stays, so the prefix counts as unfinished, and a later run clears it.
      return;
    }
  }

  void require_free(std::span<const OutputFile> files) const override {
    const S3Site site(client_, path_, files);
    const std::optional<FoundLease> dead = site.require_free();
    if (dead) site.require_empty(dead->files.names);
  }

  void claim(std::span<const OutputFile> files, bool replaces) override {
    const S3Site site(client_, path_, files);
    is_folder_ = site.is_folder();
    replaces_ = replaces;
    run_ = broadcast(*runtime_.team, random_run_name());
    if (!runtime_.team->leads()) {
      lease_.emplace(client_, site.lease_path(), run_);
      return;
    }
    const std::optional<FoundLease> dead = site.require_free();
    lease_.emplace(client_, site.lease_path(), run_);
    has_leftovers_ = dead && !dead->files.names.empty();
    if (!lease_->take(dead)) site.throw_busy(client_.settings().lease_seconds);
    if (dead) site.clear(dead->files);
    has_leftovers_ = false;
    // Another run may have begun and finished since the first look.
    site.require_empty();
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
          {.path = path_ / (folder + file.name), .run = run_, .replaces = replaces_});
      uploads.push_back(&uploads_.back());
    }
    std::vector<std::string> ids(uploads.size());
    parallel_for(team.leads() ? uploads.size() : 0, kRemoteThreads, [&](int, size_t i) {
      begin_upload(client_, *uploads[i]);
      ids[i] = uploads[i]->id;
    });
    ids = broadcast(team, std::move(ids));
    for (size_t i = 0; i < uploads.size(); ++i) uploads[i]->id = ids[i];
    // Only the leader may have spoken to the server so far.
    client_.note_answer();
    return std::make_unique<S3Files>(client_, *lease_, team, std::move(uploads));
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
    parallel_for(uploads.size(), kRemoteThreads, [&](int, size_t i) {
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
      parallel_for(uploads_.size(), kRemoteThreads, [&](int, size_t i) {
        const Upload& upload = uploads_[i];
        if (!upload.id.empty()) abort_upload(client_, upload.path, upload.id, Duty::cleans_up);
      });
    } catch (const Error&) {
      // The failure is thrown later, since it matters more that the finished objects are removed.
      failure = std::current_exception();
    }
    // Without the lease, what lies there may be another run's.
    if (!lease_->stop_and_check(Duty::cleans_up) || has_leftovers_) return;
    // The indexes go first, so that what is left at any moment passes for no checkpoint.
    if (is_folder_) {
      std::for_each(turns_.rbegin(), turns_.rend(), [&](auto& turn) { take_back(turn); });
    }
    if (failure) std::rethrow_exception(failure);
    parallel_for(uploads_.size(), kRemoteThreads, [&](int, size_t i) {
      const Upload& upload = uploads_[i];
      if (upload.may_have_twins) {
        abort_other_uploads(client_, upload.path, /*kept=*/"", Duty::cleans_up);
      }
    });
    lease_->release(Duty::cleans_up);
  }

  void take_back(std::span<Upload* const> uploads) const {
    parallel_for(uploads.size(), kRemoteThreads, [&](int, size_t i) {
      if (!uploads[i]->may_be_complete) return;
      delete_object_of(run_, client_, uploads[i]->path, Duty::cleans_up);
    });
  }

  S3Client client_;
  S3Path path_;
  const Runtime& runtime_;
  std::optional<Lease> lease_;
  std::string run_;
  std::deque<Upload> uploads_;
  /// The uploads in the order in which the commit completes them.
  std::vector<std::vector<Upload*>> turns_;
  bool replaces_ = false;
  bool is_folder_ = true;
  /// A dead run's files are not cleared yet. The lease must then stay, since only it lists them.
  bool has_leftovers_ = false;
  bool is_committed_ = false;
};

}  // namespace

std::unique_ptr<RemoteSink> make_s3_sink(S3Settings settings, const std::string& url,
                                         const Runtime& runtime) {
  return std::make_unique<S3Sink>(std::move(settings), url, runtime);
}

}  // namespace shardkit
