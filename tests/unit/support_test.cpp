#include <doctest/doctest.h>

#include <zlib.h>
#include <filesystem>
#include <fstream>

#include <random>

#include "lib/base/crc.hpp"
#include "lib/base/keys.hpp"
#include "lib/base/runtime.hpp"
#include "lib/base/text.hpp"
#include "lib/io/s3/settings.hpp"
#include "lib/io/store.hpp"
#include "tests/support/helpers.hpp"

namespace shardkit::testing {
namespace {

TEST_CASE("the CRC is zlib's at every length and alignment, and from parts in any order") {
  std::mt19937 random(1);
  std::string bytes(5000, '\0');
  for (char& byte : bytes) byte = static_cast<char>(random());
  for (size_t length = 1; length < 4900; length += 7) {
    const std::string_view part = std::string_view(bytes).substr(length % 61, length);
    REQUIRE(crc_of(part, 99) ==
            crc32(99, reinterpret_cast<const Bytef*>(part.data()), part.size()));
  }
  CrcLedger ledger;
  const auto add = [&](int64_t offset, int64_t length) {
    return ledger.add({1, 5000}, {offset, length}, crc_of(bytes.substr(offset, length)));
  };
  CHECK_FALSE(add(3000, 2000));
  CHECK_FALSE(add(0, 1));
  CHECK(add(1, 2999) == crc_of(bytes));
}

TEST_CASE("sizes keep binary and decimal units apart") {
  CHECK(parse_size("512MiB") == 512 << 20);
  CHECK(parse_size("5GB") == 5'000'000'000);
  CHECK(parse_size("1.5 kib") == 1536);
  CHECK(parse_size("2G") == int64_t{2} << 30);
  for (const char* text : {"", "-1", "GB", "5 apples", "1e99", "9999999PB", "nan"}) {
    CHECK_FALSE(parse_size(text));
  }
  CHECK(format_bytes(1023) == "1023 B");
  CHECK(format_bytes((1 << 20) - 1) == "1.00 MiB");
}

TEST_CASE("names cannot drive a terminal") {
  CHECK(printable("a\n\x1b[2J\xff\xc2\x9b é") == R"(a\n\x1b[2J\xff\xc2\x9b é)");
  // These are the bidirectional controls U+202E, U+202C and U+200F, after a Hebrew letter.
  CHECK(printable("א\xe2\x80\xae-\xe2\x80\xac\xe2\x80\x8f") ==
        R"(א\xe2\x80\xae-\xe2\x80\xac\xe2\x80\x8f)");
  CHECK(printable_json("[\"é\x7f\xc2\x9b\xe2\x80\x8f\",\n1]") ==
        "[\"é\\u007f\\u009b\\u200f\",\n1]");
}

TEST_CASE("keys sort by the value of their numbers") {
  CHECK(natural_less("step-9", "step-10"));
  CHECK(natural_less("iter_0000009", "iter_0000010"));
  CHECK(natural_less("a01", "a1") != natural_less("a1", "a01"));
}

TEST_CASE("a folded pattern stands for exactly its keys") {
  std::vector<LabelledKey> keys{{"l.0.e.0.w1"},  {"l.0.e.1.w1"}, {"l.1.e.0.w1"}, {"l.1.e.1.w1"},
                                {"l.10.e.0.w1"}, {"l.0.e.0.w2"}, {"l.3.e.0.w2"}};
  keys.push_back({"l.4.e.0.w2", "another shape"});
  std::vector<std::string> patterns;
  for (const FoldedKeys& row : fold_keys(keys)) patterns.push_back(row.pattern);
  CHECK(join(patterns, " ") == "l.{0..1}.e.{0..1}.w1 l.{0,3}.e.0.w2 l.4.e.0.w2 l.10.e.0.w1");
}

TEST_CASE("no path in an index leads outside") {
  for (const char* path : {"", "/a", "..", "../a", "a/../../b", "a/.."}) {
    CHECK_FALSE(is_safe_path(path));
  }
  for (const char* path : {"a", "a/b", "..a", "a..b"}) CHECK(is_safe_path(path));
}

TEST_CASE("the tightest limit of a control group and of those above it counts") {
  const TempFolder root;
  const auto put = [&](const std::string& name, const char* text) {
    std::filesystem::create_directories(parent_of(root / name));
    std::ofstream(root / name) << text << "\n";
  };
  CHECK(!read_cgroup_limits(root.path()).cores);

  put("proc/self/cgroup", "0::/job/step");
  put("sys/fs/cgroup/job/step/cpu.max", "max 100000");
  put("sys/fs/cgroup/job/step/memory.max", "max");
  CHECK(!read_cgroup_limits(root.path()).cores);
  CHECK(!read_cgroup_limits(root.path()).memory_bytes);
  put("sys/fs/cgroup/job/cpu.max", "250000 100000");
  put("sys/fs/cgroup/job/memory.max", "4096");
  put("sys/fs/cgroup/memory.max", "8192");
  put("sys/fs/cgroup/other/memory.max", "1");
  CHECK(read_cgroup_limits(root.path()).cores == 3);
  CHECK(read_cgroup_limits(root.path()).memory_bytes == 4096);

  put("proc/self/cgroup", "5:cpu,cpuacct:/pod\n4:memory:/unseen\n1:name=systemd:/");
  put("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "-1");
  put("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000");
  put("sys/fs/cgroup/cpu,cpuacct/pod/cpu.cfs_quota_us", "50000");
  put("sys/fs/cgroup/cpu,cpuacct/pod/cpu.cfs_period_us", "100000");
  put("sys/fs/cgroup/memory/memory.limit_in_bytes", "1024");
  CHECK(read_cgroup_limits(root.path()).cores == 1);
  CHECK(read_cgroup_limits(root.path()).memory_bytes == 1024);
}

#ifdef SHARDKIT_WITH_S3
TEST_CASE("S3 URLs are encoded for signing") {
  CHECK(s3_url({.region = "eu-west-1"}, "runs", "a b/c+é") ==
        "https://runs.s3.eu-west-1.amazonaws.com/a%20b/c%2B%C3%A9");
  CHECK(s3_url({}, "my.runs", "k") == "https://s3.us-east-1.amazonaws.com/my.runs/k");
  CHECK(s3_url({.endpoint = "http://localhost:9000"}, "runs", "") == "http://localhost:9000/runs/");
  CHECK(s3_url({.addressing = S3Settings::Addressing::path}, "runs", "k") ==
        "https://s3.us-east-1.amazonaws.com/runs/k");
  CHECK(s3_url({.uses_fips = true, .uses_dualstack = true}, "runs", "k") ==
        "https://runs.s3-fips.dualstack.us-east-1.amazonaws.com/k");
}

TEST_CASE("a container's token goes only over TLS, or to this host or its agent") {
  // The function only reads the text, and asks nobody.
  for (const char* url : {"https://agent.invalid/x", "http://127.0.0.9:80/x", "http://localhost/",
                          "http://[::1]:80/x"}) {
    CHECK(is_safe_container_url(url));
  }
  for (const char* url : {"http://agent.invalid/", "http://127.0.0.1.invalid/", "",
                          "http://localhost@agent.invalid/", "ftp://localhost/", "localhost"}) {
    CHECK(!is_safe_container_url(url));
  }
}
#endif

}  // namespace
}  // namespace shardkit::testing
