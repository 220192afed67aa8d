#define DOCTEST_CONFIG_IMPLEMENT
#include <doctest/doctest.h>

#include <cstdlib>

int main(int argc, char** argv) {
  // The property tests are the same on every run, unless RC_PARAMS asks for another seed.
  setenv("RC_PARAMS", "seed=1", /*replace=*/0);
  return doctest::Context(argc, argv).run();
}
