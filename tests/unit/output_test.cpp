/// Where an output is built and how it is published, on file systems that the tests pretend.
#include <doctest/doctest.h>
#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <filesystem>
#include <fstream>

#include "lib/copy/engine.hpp"
#include "lib/io/paths.hpp"
#include "lib/write/overwrite.hpp"
#include "lib/write/target.hpp"
#include "tests/support/faulty_posix.hpp"
#include "tests/support/helpers.hpp"
#include "tests/support/memory_store.hpp"
#include "tests/support/thread_team.hpp"

namespace shardkit::testing {
namespace {

namespace fs = std::filesystem;

using Names = std::vector<std::string>;

/// One host's view of a file system. Its locks keep nobody out, as a lock on another host does not.
class Host final : public FaultyPosix {
 public:
  std::string id = "one";
  Mount mount{.type = "lustre", .options = "rw,localflock"};
  std::string mount_point;

  mutable Names renamed_to;
  /// A folder is opened only to be synced.
  mutable Names synced_folders;
  /// The errno of an attempt to rename a folder, if that fails.
  int folder_rename_error = 0;

  int flock(int /*fd*/, int /*operation*/) const override { return 0; }
  [[nodiscard]] Mount mount_of(const char* /*path*/) const override { return mount; }
  [[nodiscard]] bool is_mount_point(const char* path) const override { return path == mount_point; }
  [[nodiscard]] std::string boot_id() const override { return id; }

  int open(const char* path, int flags, mode_t mode) const override {
    if ((flags & O_DIRECTORY) != 0) synced_folders.emplace_back(path);
    return FaultyPosix::open(path, flags, mode);
  }
  int rename(const char* from, const char* to, unsigned flags) const override {
    if (folder_rename_error != 0 && fs::is_directory(from)) {
      errno = folder_rename_error;
      return -1;
    }
    renamed_to.emplace_back(to);
    return FaultyPosix::rename(from, to, flags);
  }
};

Runtime runtime_on(const Posix& posix) {
  Runtime runtime{{.threads = 1}};
  runtime.posix = &posix;
  return runtime;
}

WriteReport write_table(const Posix& posix, const std::string& target,
                        const WriteOptions& options = {.layout = {.world_size = 2}}) {
  const StateDict table = CountingStateDict().add("w", {6, 4}, {Box{{0, 0}, {6, 4}}}).get();
  return write_state_dict(table, target, options, runtime_on(posix));
}

void put_file(const std::string& path) {
  fs::create_directories(parent_of(path));
  std::ofstream(path) << "old";
}

TEST_CASE(
    "two hosts whose locks do not meet publish one whole output, whenever the second starts") {
  const TempFolder alone;
  const WriteOptions two_ranks{.layout = {.world_size = 2}, .force = true};
  const WriteOptions three_ranks{.layout = {.world_size = 3}, .force = true};
  write_table(system_posix(), alone / "first", two_ranks);
  write_table(system_posix(), alone / "second", three_ranks);
  int both_finished = 0;
  // The loop ends after the first run that does not get as far as the chosen call.
  for (int start = 0, calls = 0; start <= calls; ++start) {
    const TempFolder work;
    Host first;
    Host second;
    second.id = "two";
    std::string second_error = "not started";
    calls = 0;
    first.decide = [&](std::string_view) {
      if (calls++ != start) return FaultyPosix::kPass;
      second_error = error_of([&] { write_table(second, work / "out", three_ranks); });
      if (second_error == "no error") CHECK((snapshot(work / "out") == snapshot(alone / "second")));
      return FaultyPosix::kPass;
    };
    const std::string first_error = error_of([&] { write_table(first, work / "out", two_ranks); });
    INFO("call ", start, ": ", first_error, "; ", second_error);
    const Snapshot published = snapshot(work / "out");
    CHECK(((first_error == "no error" && published == snapshot(alone / "first")) ||
           (second_error == "no error" && published == snapshot(alone / "second"))));
    CHECK((second_error == "no error" || second_error == "not started" ||
           mentions(second_error, "another run is writing")));
    if (first_error == second_error) ++both_finished;
  }
  CHECK(both_finished > 10);
}

TEST_CASE("a run clears what a dead run of its own host left, and only names another host's") {
  const TempFolder work;
  put_file(work / ".out.shardkit-staging/run.one.1234/output/data");
  put_file(work / ".out.shardkit-staging/run.two.1234/output/data");
  const WriteReport report = write_table(Host(), work / "out");
  CHECK(list_names(work / ".out.shardkit-staging") == Names{"run.two.1234"});
  REQUIRE(report.warnings.size() == 1);
  CHECK(mentions(report.warnings[0].message, "run.two.1234; remove it once no run"));
}

TEST_CASE("a file system that cannot rename a folder is found out before the copy") {
  const TempFolder work;
  Host bucket;
  // This is how gcsfuse refuses.
  bucket.folder_rename_error = EMFILE;
  CHECK(mentions(error_of([&] { write_table(bucket, work / "new/out"); }),
                 "cannot take the output: cannot rename a trial folder"));
  CHECK(bucket.written_bytes == 2);
  CHECK(list_names(work.path()).empty());

  // One file needs no folder to be renamed, and neither does a mount point that is filled.
  write_table(bucket, work / "one.safetensors", {.format = "safetensors"});
  CHECK(counts_up(work / "one.safetensors"));
  bucket.mount_point = work / "bucket";
  fs::create_directory(bucket.mount_point);
  write_table(bucket, bucket.mount_point);
  CHECK(counts_up(bucket.mount_point));
}

TEST_CASE("a dry run finds out a file system that takes no writes at offsets") {
  const TempFolder work;
  Host bucket;
  bucket.mount = {.type = "fuse", .source = "mountpoint-s3"};
  for (const bool dry_run : {true, false}) {
    const WriteOptions options{.layout = {.world_size = 2}, .dry_run = dry_run};
    CHECK(mentions(error_of([&] { write_table(bucket, work / "out", options); }),
                   "takes no writes at offsets"));
  }
  CHECK(list_names(work.path()).empty());
}

TEST_CASE("the table of mounts is read") {
  CHECK(system_posix().mount_of("/proc/self").type == "proc");
  CHECK(system_posix().is_mount_point("/proc"));
  CHECK_FALSE(system_posix().is_mount_point(TempFolder().path().c_str()));
}

TEST_CASE("an empty mount point is filled with its index last, and a full one is not replaced") {
  const TempFolder work;
  Host host;
  host.mount_point = work / "volume";
  fs::create_directories(work / "volume/lost+found");
  write_table(host, host.mount_point);
  CHECK(host.renamed_to.back() == work / "volume/.metadata");
  CHECK(list_names(host.mount_point) ==
        Names{".metadata", "__0_0.distcp", "__1_0.distcp", "lost+found"});
  CHECK(counts_up(host.mount_point));

  fs::remove(work / "volume/lost+found");
  const Snapshot before = snapshot(work.path());
  const WriteOptions forced{.layout = {.world_size = 3}, .force = true};
  CHECK(mentions(error_of([&] { write_table(host, host.mount_point, forced); }),
                 "since it is a mount point"));
  CHECK((snapshot(work.path()) == before));
}

TEST_CASE("whichever call fails, an empty target stays empty and no new parent folder stays") {
  for (const std::string name : {"volume", "prepared", "new/deeper/out"}) {
    // The loop ends after the first run that does not get as far as the chosen call.
    for (int failing = 0, calls = 0; failing <= calls; ++failing) {
      const TempFolder work;
      Host host;
      host.mount_point = work / "volume";
      fs::create_directory(host.mount_point);
      fs::create_directory(work / "prepared");
      const Snapshot before = snapshot(work.path());
      calls = 0;
      host.decide = [&](std::string_view) { return calls++ == failing ? EIO : FaultyPosix::kPass; };
      const std::string error = error_of([&] { write_table(host, work / name); });
      INFO(name, ", call ", failing, ": ", error);
      if (error == "no error") {
        CHECK(counts_up(work / name));
      } else {
        CHECK(mentions(error, "Input/output error"));
        CHECK((snapshot(work.path()) == before));
      }
    }
  }
}

/// Writes a step of several plans. Each file starts with its own name, and fills several pages.
void write_step(const std::string& source_folder, const std::string& target,
                const Runtime& runtime) {
  const std::vector<std::pair<std::string, Names>> plans = {
      {"actor/model", {"a", "b"}}, {"", {"state.json", "logs/x/y"}},
      {"actor/model", {"c"}},      {"actor/rng.pt", {""}},
      {"actor", {"secret"}},       {"empty", {}}};
  const std::unique_ptr<Target> output = make_local_target(target, /*force=*/true, runtime);
  output->add_source_folder(source_folder);
  output->add_copy("actor/secret", source_folder + "/actor/secret", source_folder);
  Findings warnings;
  output->stage(warnings);
  const StateDict nothing = state_dict_of({});
  std::vector<OutputFile> all_files;
  for (const auto& [subfolder, names] : plans) {
    CopyPlan plan;
    for (const std::string& name : names) {
      const std::string path = name.empty() ? subfolder : (fs::path(subfolder) / name).string();
      plan.append(plan.add_file(name), path + std::string(10000, '.'));
      all_files.push_back({.name = path});
    }
    Source source(nothing, output->runtime());
    run_copy_plan(source, plan, *output, subfolder.empty() ? "" : subfolder + "/");
  }
  if (runtime.team->leads()) output->commit(all_files);
}

TEST_CASE("several plans go out in one commit, alone or in a team, with the source's modes") {
  const TempFolder work;
  put_file(work / "in/actor/secret");
  fs::permissions(work / "in/actor/secret", fs::perms(0600));
  fs::permissions(work / "in/actor", fs::perms(0750));
  fs::permissions(work / "in", fs::perms(0750));
  const mode_t usual_mask = umask(022);
  Host host;
  write_step(work / "in", work / "alone", runtime_on(host));
  // The second round replaces the output of the first.
  for (int round = 0; round < 2; ++round) {
    ThreadTeam::run(3, [&](Team& team) {
      write_step(work / "in", work / "new/team", make_runtime({}, &team));
    });
  }
  umask(usual_mask);

  const Snapshot written = snapshot(work / "alone");
  CHECK((snapshot(work / "new/team") == written));
  CHECK(list_names(work / "new") == Names{"team"});
  CHECK(written.size() == 7 + 4);
  for (const auto& [name, bytes] : written) {
    const std::string path = work / ("alone/" + name);
    INFO(path);
    if (!fs::is_directory(path)) {
      CHECK((bytes == name + std::string(10000, '.')));
      CHECK(fs::status(path).permissions() == fs::perms(name == "actor/secret" ? 0600 : 0644));
      continue;
    }
    CHECK(fs::status(path).permissions() == fs::perms(0750));
    const std::string staged = "/output/" + name;
    CHECK(std::any_of(host.synced_folders.begin(), host.synced_folders.end(),
                      [&](const std::string& folder) { return folder.ends_with(staged); }));
  }
}

TEST_CASE("a step is not written over a folder that its source links into") {
  const TempFolder work;
  put_file(work / "out/state.json");
  fs::create_directories(work / "in/inner");
  fs::create_symlink(work / "out/state.json", work / "in/inner/state.json");
  for (const char* target : {"out", "in/new/out"}) {
    CHECK(mentions(error_of([&] { write_step(work / "in", work / target, Runtime()); }),
                   "overlaps the source"));
  }
}

TEST_CASE("force replaces the parts of an earlier step, and nothing else") {
  const std::vector<OutputFile> files = {{.name = "model/.metadata"},
                                         {.name = "model/__0_0.distcp"},
                                         {.name = "export/config.json"},
                                         {.name = "state.json"}};
  const auto verdict_on = [&](const std::string& extra) {
    const TempFolder old;
    for (const OutputFile& file : files) put_file(old / file.name);
    put_file(old / extra);
    return error_of([&] {
      const bool replaces = must_replace(old.path(), "out", files, /*force=*/true);
      CHECK(replaces);
    });
  };
  CHECK(verdict_on("model/__7_0.distcp") == "no error");
  CHECK(mentions(verdict_on("model/notes.txt"), "holds 'model/notes.txt'"));
  CHECK(mentions(verdict_on("step-2/.metadata"), "holds 'step-2'"));
  CHECK(mentions(verdict_on("export/model.safetensors"), "holds 'export/model.safetensors'"));
}

}  // namespace
}  // namespace shardkit::testing
