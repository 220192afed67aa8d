/// shardkit-toy: the real command line, with one more format. cli/test_toy_format.py runs it.
#include "cli/program.hpp"
#include "lib/format/registry.hpp"
#include "tests/toy/toy_format.hpp"

int main(int argc, char** argv) {
  shardkit::register_format(shardkit::testing::make_toy_format());
  return shardkit::cli::Program(/*under_mpi=*/false).run(argc, argv);
}
