#include <doctest/doctest.h>

#include "lib/base/text.hpp"
#include "tests/fuzz/writers.hpp"
#include "tests/support/helpers.hpp"

namespace shardkit::testing {
namespace {

TEST_CASE("the writers' fuzz target takes a checkpoint of each format, but not one cut short") {
  for (const char* name :
       {"good/objects", "good/hf_index", "good/torch_nested", "good/verl_small"}) {
    INFO(std::string(name));
    std::string packed;
    for (const auto& [file, bytes] : snapshot(fixture(name))) {
      packed += fmt::format("{}{}\n{}", fuzz::kFileMark, file, bytes);
    }
    CHECK(fuzz::fuzz_writers(packed));
    CHECK_FALSE(fuzz::fuzz_writers(packed.substr(0, packed.size() - 100)));
  }
}

}  // namespace
}  // namespace shardkit::testing
