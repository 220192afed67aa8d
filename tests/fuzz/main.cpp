/// libFuzzer's entry point. SHARDKIT_FUZZ_TARGET names the target; `./dev fuzz` runs them all.
#include <cstdint>
#include <cstdlib>

#include "tests/fuzz/targets.hpp"

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  static const char* const name = std::getenv("SHARDKIT_FUZZ_TARGET");
  static const shardkit::fuzz::Target target =
      shardkit::fuzz::targets().at(name != nullptr ? name : "pickle");
  target({reinterpret_cast<const char*>(data), size});
  return 0;
}
