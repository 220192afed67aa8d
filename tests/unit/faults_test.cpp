/// Whatever fails, the source and any earlier output stay whole, and nothing looks finished.
#include <doctest/doctest.h>
#include <fcntl.h>

#include <filesystem>

#include "lib/io/staging.hpp"
#include "lib/write/write_plan.hpp"
#include "tests/support/faulty_posix.hpp"
#include "tests/support/helpers.hpp"

namespace shardkit::testing {
namespace {

/// One writer, with an earlier output in its way.
class Replacement {
 public:
  Replacement(const std::string& source, WriteOptions options, const std::vector<std::string>& keys)
      : options_(std::move(options)), open_{.include = keys} {
    std::filesystem::copy(fixture(source), work_ / "in", std::filesystem::copy_options::recursive);
    options_.force = true;
    write(work_ / "out", options_, Runtime());
    finished = snapshot(work_.path());
    WriteOptions other = options_;
    other.dtype = DType::float64;
    write(spare_ / "earlier", other, Runtime());
    reset();
    untouched = snapshot(work_.path());
  }

  void reset() const {
    std::filesystem::remove_all(work_ / "out");
    std::filesystem::remove_all(work_ / ".out.shardkit-backup");
    std::filesystem::copy(spare_ / "earlier", work_ / "out",
                          std::filesystem::copy_options::recursive);
  }

  [[nodiscard]] std::string run(const Posix& posix,
                                const std::atomic<bool>* cancel = nullptr) const {
    Runtime runtime{{.threads = 1, .cancel = cancel}};
    runtime.posix = &posix;
    return error_of([&] { write(work_ / "out", options_, runtime); });
  }

  /// Without a backup, which a failure to clear it may leave beside a finished output.
  [[nodiscard]] Snapshot state() const {
    Snapshot files = snapshot(work_.path());
    if (files.contains("out")) {
      std::erase_if(
          files, [](const auto& file) { return file.first.starts_with(".out.shardkit-backup"); });
    }
    return files;
  }

  [[nodiscard]] std::string path(const std::string& name) const { return work_ / name; }

  Snapshot untouched;
  Snapshot finished;

 private:
  /// Converts the source if the options name a format, and else reshards it.
  void write(const std::string& target, const WriteOptions& options, const Runtime& runtime) const {
    const auto source = open_checkpoint(work_ / "in", open_, runtime);
    run_write(options.format.empty() ? reshard_recipe(*source, options)
                                     : convert_recipe(*source, options, options.format),
              target, runtime);
  }

  TempFolder work_;
  TempFolder spare_;
  WriteOptions options_;
  OpenOptions open_;
};

Replacement small_dcp_job() {
  return {"good/version_2_14", {.layout = {.world_size = 3}}, {"table", "step"}};
}

/// As NFS: no exchange, no reservation and perhaps no locks.
int plain_file_system(std::string_view call) {
  return call == "renameat2"   ? EINVAL
         : call == "fallocate" ? EOPNOTSUPP
         : call == "flock"     ? ENOLCK
                               : FaultyPosix::kPass;
}

void inject_in_turn(const Replacement& job, int fault, bool plain) {
  REQUIRE((job.untouched != job.finished));
  // The loop ends after the first run that does not get as far as the chosen call.
  for (int target = 0, calls = 0; target <= calls; ++target) {
    FaultyPosix posix;
    std::string hit;
    calls = 0;
    posix.decide = [&](std::string_view call) {
      if (plain && plain_file_system(call) != FaultyPosix::kPass) return plain_file_system(call);
      if (calls++ != target) return FaultyPosix::kPass;
      hit = call;
      return fault;
    };
    const std::string error = job.run(posix);
    INFO("call ", target, ", ", hit, ": ", error);
    const bool succeeded = error == "no error";
    CHECK((job.state() == (succeeded ? job.finished : job.untouched)));
    if (fault == FaultyPosix::kCutShort) {
      CHECK(succeeded);
    } else if (hit == "pread" || hit == "pwritev" || hit == "fsync" || hit == "renameat2") {
      CHECK(mentions(error, "Input/output error"));
    }
    if (succeeded) job.reset();
  }
}

TEST_CASE("each system call of each writer fails or is cut short in turn") {
  const std::vector<std::string> some{"table", "step", "model.0.bias"};
  const auto test = [](const Replacement& job) {
    inject_in_turn(job, EIO, false);
    inject_in_turn(job, EIO, true);
    inject_in_turn(job, FaultyPosix::kCutShort, false);
  };
  test({"good/version_2_14", {.layout = {.world_size = 3}}, some});
  test({"good/zstd", {.layout = {.world_size = 2}, .zstd_level = 1}, {"model.w", "step"}});
  test({"good/version_2_14", {.format = "safetensors"}, some});
  test({"good/version_2_14", {.format = "hf", .max_shard_bytes = 16}, some});
  test({"good/objects", {.format = "torch"}, {"w", "tensors_in_tuple"}});
  test({"good/verl_small", {.layout = {.world_size = 3}}, {}});
}

TEST_CASE("a full disk and a read-only target are named") {
  const Replacement job = small_dcp_job();
  FaultyPosix posix;
  posix.decide = [&](std::string_view call) {
    // There is room for the trial file, but not for a record.
    return call == "pwritev" && posix.written_bytes > 1 ? ENOSPC : FaultyPosix::kPass;
  };
  CHECK(mentions(job.run(posix), "_0.distcp: No space left on device"));
  posix.decide = [](std::string_view call) { return call == "mkdir" ? EROFS : FaultyPosix::kPass; };
  CHECK(mentions(job.run(posix), "Read-only file system"));
  CHECK((job.state() == job.untouched));
}

TEST_CASE("a source that shrinks or is rewritten in mid-run is an error") {
  for (const bool shrinks : {true, false}) {
    const Replacement job = small_dcp_job();
    const Snapshot earlier = snapshot(job.path("out"));
    FaultyPosix posix;
    posix.decide = [&](std::string_view call) {
      if (call == "mkdir" && shrinks) std::filesystem::resize_file(job.path("in/__1_0.distcp"), 10);
      if (call == "mkdir") std::filesystem::last_write_time(job.path("in/__1_0.distcp"), {});
      return FaultyPosix::kPass;
    };
    CHECK(mentions(job.run(posix), shrinks ? "__1_0.distcp shrank" : "__1_0.distcp changed"));
    CHECK((snapshot(job.path("out")) == earlier));
  }
}

TEST_CASE("a run that is cancelled at any call leaves the old output or the new") {
  const Replacement job = small_dcp_job();
  int interrupted = 0;
  // The loop ends after the first run that does not get as far as the chosen call.
  for (int target = 0, calls = 0; target <= calls; ++target) {
    std::atomic<bool> cancel = false;
    FaultyPosix posix;
    calls = 0;
    posix.decide = [&](std::string_view) {
      if (calls++ == target) cancel = true;
      return FaultyPosix::kPass;
    };
    const bool stopped = job.run(posix, &cancel) == "interrupted";
    interrupted += stopped ? 1 : 0;
    CHECK((job.state() == (stopped ? job.untouched : job.finished)));
    job.reset();
  }
  CHECK(interrupted > 10);
}

TEST_CASE("a second run to one target is refused, and leaves the first alone") {
  const Replacement job = small_dcp_job();
  const Staging first(system_posix(), choose_staging_paths(system_posix(), job.path("out")));
  const std::string partial = Staging::output_in(first.folder());
  File(system_posix(), partial, O_WRONLY | O_CREAT).close();
  CHECK(mentions(job.run(system_posix()), "another run is writing"));
  CHECK(std::filesystem::exists(partial));

  // A run that has no locks goes ahead in a folder of its own. It takes the shared lock's file
  // away when it ends, and the next run must still find that the first is alive.
  FaultyPosix posix;
  posix.decide = plain_file_system;
  CHECK(job.run(posix) == "no error");
  CHECK(mentions(job.run(system_posix()), "another run is writing"));
  CHECK(std::filesystem::exists(partial));
}

TEST_CASE("the backup of a run that died between its two renames is restored") {
  const Replacement job = small_dcp_job();
  std::filesystem::rename(job.path("out"), job.path(".out.shardkit-backup"));
  const std::string scope = lock_scope_of(system_posix(), job.path("."));
  std::filesystem::create_directories(job.path(".out.shardkit-staging/run." + scope + ".1/output"));
  FaultyPosix posix;
  posix.decide = [](std::string_view call) {
    return call == "pwritev" ? ENOSPC : FaultyPosix::kPass;
  };
  CHECK(mentions(job.run(posix), "No space"));
  CHECK((job.state() == job.untouched));
}

}  // namespace
}  // namespace shardkit::testing
