/// The policy for latency, and the reads and writes that follow it.
#include <doctest/doctest.h>

#include <fcntl.h>
#include <linux/magic.h>

#include <cstring>
#include <fstream>
#include <latch>
#include <random>
#include <thread>

#include "lib/io/direct_io.hpp"
#include "lib/io/output_files.hpp"
#include "lib/io/read_ahead.hpp"
#include "lib/io/store.hpp"
#include "lib/read/source.hpp"
#include "tests/support/thread_team.hpp"
#include "tests/support/workshop.hpp"

namespace shardkit::testing {
namespace {

constexpr uint32_t kFuseMagic = 0x65735546;

/// The real files, said to lie on another file system. It counts the bytes of direct requests, and
/// refuses those that are not aligned, as a disk does.
class PosixOfKind final : public Posix {
 public:
  explicit PosixOfKind(uint32_t magic, int64_t block_bytes = 4096) : kind_{magic, block_bytes} {}

  bool refuses_direct_reads = false;
  mutable std::atomic<int64_t> direct_bytes = 0;

  [[nodiscard]] FileSystemKind kind_of_file_system(const char* /*path*/) const override {
    return kind_;
  }

  int open(const char* path, int flags, mode_t mode) const override {
    const int fd = Posix::open(path, flags & ~O_DIRECT, mode);
    if (fd >= 0) is_direct_.at(fd) = (flags & O_DIRECT) != 0;
    return fd;
  }
  ssize_t pread(int fd, char* into, size_t count, int64_t offset) const override {
    const bool fails = is_direct_.at(fd) && (refuses_direct_reads || !admits(into, count, offset));
    return fails ? refuse() : Posix::pread(fd, into, count, offset);
  }
  ssize_t pwritev(int fd, const iovec* parts, int count, int64_t offset) const override {
    const bool fails =
        is_direct_.at(fd) && (count != 1 || !admits(parts->iov_base, parts->iov_len, offset));
    return fails ? refuse() : Posix::pwritev(fd, parts, count, offset);
  }

 private:
  bool admits(const void* bytes, size_t count, int64_t offset) const {
    const bool is_aligned =
        (reinterpret_cast<uintptr_t>(bytes) | count | offset) % page_bytes() == 0;
    if (is_aligned) direct_bytes += static_cast<int64_t>(count);
    return is_aligned;
  }
  static ssize_t refuse() {
    errno = EINVAL;
    return -1;
  }

  FileSystemKind kind_;
  mutable std::array<std::atomic<bool>, 4096> is_direct_{};
};

std::string noise_of(int64_t size) {
  std::mt19937_64 random(1);
  std::string bytes(round_up(size, 8), '\0');
  for (size_t at = 0; at < bytes.size(); at += 8) {
    const uint64_t word = random();
    std::memcpy(&bytes[at], &word, sizeof word);
  }
  bytes.resize(size);
  return bytes;
}

/// Ranges of up to `longest` bytes that together are `size` bytes, in no order.
std::vector<ByteRange> shuffled_pieces(int64_t size, int64_t longest, std::mt19937& random) {
  std::vector<ByteRange> pieces;
  for (int64_t at = 0; at < size; at += pieces.back().length) {
    const int64_t most = random() % 2 == 0 ? longest : std::max<int64_t>(1, longest / 1000);
    pieces.push_back({at, std::min<int64_t>(1 + random() % most, size - at)});
  }
  std::ranges::shuffle(pieces, random);
  return pieces;
}

TEST_SUITE("engine") {
  TEST_CASE("a file system that is not known to be local counts as slow") {
    constexpr uint32_t kLustreMagic = 0x0bd00bd0;
    const auto of = [](uint32_t magic) { return file_system_of(PosixOfKind(magic), "/"); };
    CHECK(of(TMPFS_MAGIC).latency == Latency::memory);
    CHECK(of(EXT4_SUPER_MAGIC).latency == Latency::disk);
    for (const uint32_t magic : {uint32_t{NFS_SUPER_MAGIC}, kLustreMagic, kFuseMagic}) {
      CHECK(of(magic).latency == Latency::network);
      CHECK_FALSE(of(magic).writes_direct);
    }
    CHECK(of(XFS_SUPER_MAGIC).writes_direct);
    CHECK_FALSE(file_system_of(PosixOfKind(XFS_SUPER_MAGIC, 2 * page_bytes()), "/").writes_direct);
  }

  TEST_CASE("members cut the same tasks, whichever of them has a limit or a slow store") {
    const StateDict source = CountingStateDict().add("w", {4}, {whole_box(Shape{4})}).get();
    for (const int limit : {0, 3}) {
      std::array<Budget, 2> budgets;
      ThreadTeam::run(2, [&](Team& team) {
        const Runtime runtime = make_runtime({.threads = team.leads() ? limit : 0}, &team);
        const Latency latency = team.leads() ? Latency::disk : Latency::network;
        budgets.at(team.member()) = make_budget(source, with_latency(runtime, latency));
      });
      CHECK(budgets[0].planned_workers == budgets[1].planned_workers);
      CHECK(budgets[0].tile_bytes == budgets[1].tile_bytes);
      CHECK(budgets[0].tile_bytes > kMiB);
    }
  }

  TEST_CASE("nested loops share one limit on threads") {
    constexpr int kLimit = 6;
    std::atomic<int> running = 0;
    std::atomic<int> done = 0;
    std::atomic<bool> went_past = false;
    parallel_for(8, 4, [&](int, size_t) {
      parallel_for(20, kLimit, [&](int worker, size_t) {
        if (++running > kLimit || worker >= kLimit) went_past = true;
        std::this_thread::yield();
        --running;
        ++done;
      });
    });
    CHECK_FALSE(went_past);
    CHECK(done == 160);
  }

  TEST_CASE("an inner loop gets the threads that the outer one leaves") {
    std::latch all_at_once(4);
    std::atomic<int> done = 0;
    parallel_for(1, 4, [&](int, size_t) {
      parallel_for(4, 4, [&](int, size_t) {
        all_at_once.arrive_and_wait();
        ++done;
      });
    });
    CHECK(done == 4);
  }

  TEST_CASE("what is read ahead is the files' bytes, whatever the ranges, the room and the gaps") {
    std::mt19937 random(2);
    const std::array files{MeteredFile(noise_of(3000)), MeteredFile(noise_of(4000).substr(1000))};
    ReadAhead ahead;
    for (int round = 0; round < 500; ++round) {
      std::vector<std::pair<const MeteredFile*, ByteRange>> wanted(random() % 20);
      int64_t wanted_bytes = 0;
      for (auto& [file, range] : wanted) {
        file = &files.at(random() % 2);
        range = {static_cast<int64_t>(random() % 2800), static_cast<int64_t>(random() % 200)};
        ahead.want(*file, range);
        wanted_bytes += range.length;
      }
      std::string room(random() % 4000, '\0');
      std::ranges::fill(ahead.fetch(room, random() % 300, request_policy(Latency::network, 3)),
                        'x');
      for (const auto& [file, range] : wanted) {
        if (wanted_bytes <= std::ssize(room)) REQUIRE(ahead.find(*file, range) != nullptr);
        REQUIRE(FileReadAhead(*file, ahead).read(range) ==
                file->bytes.substr(range.offset, range.length));
      }
    }
  }

  TEST_CASE("ranges with short gaps between them share a request") {
    const MeteredFile file(noise_of(1000));
    ReadAhead ahead;
    for (const int64_t offset : {900, 0, 20, 40}) ahead.want(file, {offset, 10});
    std::string room(1000, '\0');
    CHECK(ahead.fetch(room, /*gap_bytes=*/10, request_policy(Latency::memory)).size() == 940);
    CHECK(file.requests == 2);
  }

  TEST_CASE("writes in any order become whole pages, and none is lost where too many wait") {
    constexpr int64_t kPage = 16;
    struct Recorder final : Writable {
      std::string bytes = std::string(20'005, '\0');
      std::atomic<int64_t> written_bytes = 0;
      std::atomic<int> ragged = 0;
      void write(uint32_t /*file*/, int64_t offset,
                 std::span<const std::string_view> parts) override {
        written_bytes += total_size(parts);
        if (offset % kPage != 0 || total_size(parts) % kPage != 0) ++ragged;
        for (const std::string_view part : parts) {
          offset += static_cast<int64_t>(part.copy(&bytes.at(offset), part.size()));
        }
      }
    };
    std::mt19937 random(3);
    for (const std::optional<size_t> most_pages :
         {std::optional<size_t>(), std::optional<size_t>(5)}) {
      Recorder file;
      const std::string bytes = noise_of(std::ssize(file.bytes));
      const std::vector<ByteRange> pieces = shuffled_pieces(std::ssize(bytes), 70, random);
      WholePages pages(file, kPage, most_pages);
      parallel_for(pieces.size(), 4, [&](int, size_t i) {
        const auto piece = std::string_view(bytes).substr(pieces[i].offset, pieces[i].length);
        pages.write(0, pieces[i].offset, std::array{piece.substr(0, 1), piece.substr(1)});
      });
      CHECK((file.ragged == 0) == !most_pages);
      pages.hand_over(solo_team());
      CHECK((file.bytes == bytes));
      CHECK(file.written_bytes == std::ssize(bytes));
    }
  }

  TEST_CASE("a large file is written and read by direct requests, at any offsets") {
    const TempFolder work;
    const std::string bytes = noise_of(kLeastDirectTotalBytes + 12'345);
    std::mt19937 random(4);
    const std::vector<ByteRange> pieces = shuffled_pieces(std::ssize(bytes), 5 * kMiB, random);

    const PosixOfKind disk(EXT4_SUPER_MAGIC);
    Runtime runtime;
    runtime.posix = &disk;
    const std::array planned{OutputFile{"file", std::ssize(bytes)}};
    OutputFiles files(runtime, file_system_of(disk, work.path()), work / "out", "out", planned,
                      std::ssize(bytes));
    files.create(runtime);
    parallel_for(pieces.size(), 4, [&](int, size_t i) {
      files.write_bytes(0, pieces[i].offset,
                        std::string_view(bytes).substr(pieces[i].offset, pieces[i].length));
    });
    files.sync(runtime);
    CHECK(disk.direct_bytes > std::ssize(bytes) * 9 / 10);
    CHECK(files.total_bytes() == std::ssize(bytes));

    for (const bool refuses : {false, true}) {
      PosixOfKind mount(kFuseMagic);
      mount.refuses_direct_reads = refuses;
      const auto file = make_local_store(mount)->open(work / "out/file");
      for (const ByteRange piece : pieces) {
        REQUIRE((file->read(piece) == std::string_view(bytes).substr(piece.offset, piece.length)));
      }
      CHECK((file->read({file->size() - kMiB, kMiB}) == bytes.substr(bytes.size() - kMiB)));
      CHECK((mount.direct_bytes > std::ssize(bytes) * 9 / 10) == !refuses);
    }
  }

  TEST_CASE("a pointer that grows after its folder was listed is read whole") {
    const TempFolder work;
    std::ofstream(work / "latest") << "step-900";
    const Folder run(make_local_store(system_posix()), work.path());
    std::ofstream(work / "latest") << "step-1000";
    CHECK(run.store().read_head(work / "latest", 100) == "step-1000");
  }
}

}  // namespace
}  // namespace shardkit::testing
