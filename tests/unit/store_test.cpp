/// What every store must do. cli/test_s3.py lays the files out and names them in SHARDKIT_STORE.
#include <doctest/doctest.h>

#include <cstdlib>

#include "lib/io/store.hpp"

namespace shardkit::testing {
namespace {

Folder store_under_test() {
  const char* path = std::getenv("SHARDKIT_STORE");
  if (path == nullptr) throw_cannot_run("SHARDKIT_STORE is not set");
  return {store_for(path, Runtime()), path};
}

TEST_SUITE("store") {
  TEST_CASE("a listing has files and folders, in order") {
    const Folder root = store_under_test();
    std::string names;
    for (const FileInfo& file : root.listing()) {
      names += file.name + (file.is_folder ? "/ " : fmt::format(":{} ", file.size));
    }
    CHECK(names == "a b+c&d=%20.bin:10 empty:0 large:3000000 many/ é重 dir/ ");
  }

  TEST_CASE("a listing goes on past a thousand files") {
    const Folder many = store_under_test().subfolder("many");
    REQUIRE(many.listing().size() == 1010);
    CHECK(many.listing().back().name == "f 1009+");
  }

  TEST_CASE("files, folders and absent paths are told apart") {
    const Folder root = store_under_test();
    CHECK(root.store().stat(root.path_of("é重 dir")).value().is_folder);
    CHECK(root.store().stat(root.path_of("large")).value().size == 3'000'000);
    CHECK_FALSE(root.store().stat(root.path_of("lar")));
    CHECK(root.open("absent") == nullptr);
    CHECK(root.open("many") == nullptr);
  }

  TEST_CASE("any range can be read, and none beyond the end") {
    const Folder root = store_under_test();
    CHECK(root.open("a b+c&d=%20.bin")->read({3, 4}) == "3456");
    CHECK(read_all(*root.open("é重 dir/ü+.txt"), 100) == "inner");
    CHECK(read_all(*root.open("empty"), 100).empty());
    CHECK_THROWS_AS(static_cast<void>(root.open("large")->read({2'999'999, 2})), Fault);
  }

  TEST_CASE("threads read one file at once") {
    const auto large = store_under_test().open("large");
    std::vector<std::string> parts(30);
    parallel_for(parts.size(), 8, [&](int, size_t i) {
      parts[i] = large->read({static_cast<int64_t>(i) * 100'000, 100'000});
    });
    for (size_t i = 0; i < parts.size(); ++i) {
      CHECK((parts[i] == std::string(100'000, static_cast<char>(i))));
    }
  }
}

}  // namespace
}  // namespace shardkit::testing
