#include "cli/program.hpp"
#include "cli/signals.hpp"

int main(int argc, char** argv) {
  shardkit::cli::Program program(/*under_mpi=*/false);
  const int status = program.run(argc, argv);
  shardkit::cli::die_if_signalled();
  return status;
}
