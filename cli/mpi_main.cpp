/// shardkit-mpi: the same commands and the same engine, with MPI as the team.
#include <mpi.h>

#include <algorithm>
#include <chrono>
#include <thread>

#include "cli/program.hpp"
#include "cli/signals.hpp"

namespace shardkit::cli {
namespace {

class MpiTeam final : public Team {
 public:
  MpiTeam() {
    MPI_Comm_rank(MPI_COMM_WORLD, &member_);
    MPI_Comm_size(MPI_COMM_WORLD, &size_);
  }

  [[nodiscard]] int member() const override { return member_; }
  [[nodiscard]] int size() const override { return size_; }

  /// Receives from one member at a time, so that the leader never holds more than one message.
  void collect(std::string_view message,
               const std::function<void(std::string_view)>& receive) override {
    if (!leads()) {
      std::string copy(message);
      transfer(copy, [](char* data, int count, MPI_Request* request) {
        MPI_Issend(data, count, MPI_BYTE, kLeader, kTag, MPI_COMM_WORLD, request);
      });
      return;
    }
    receive(message);
    for (int from = 1; from < size_; ++from) {
      std::string received;
      transfer(received, [&](char* data, int count, MPI_Request* request) {
        MPI_Irecv(data, count, MPI_BYTE, from, kTag, MPI_COMM_WORLD, request);
      });
      receive(received);
    }
  }

  std::string broadcast(std::string message) override {
    transfer(message, [](char* data, int count, MPI_Request* request) {
      MPI_Ibcast(data, count, MPI_BYTE, kLeader, MPI_COMM_WORLD, request);
    });
    return message;
  }

 private:
  static constexpr int kLeader = 0;
  static constexpr int kTag = 0;

  using Start = std::function<void(char* data, int count, MPI_Request*)>;

  /// Moves a length and then the bytes, in whichever direction `start` does. The bytes go in
  /// blocks, since MPI counts them in an int.
  static void transfer(std::string& message, const Start& start) {
    constexpr size_t kBlockBytes = 1 << 30;
    size_t length = message.size();
    wait(start, reinterpret_cast<char*>(&length), sizeof length);
    message.resize(length);
    for (size_t done = 0; done < length; done += kBlockBytes) {
      wait(start, &message[done], std::min(kBlockBytes, length - done));
    }
  }

  /// Starts a transfer and polls until it ends. MPI's own wait spins on a core that a copying
  /// thread could use, and is deaf to signals.
  static void wait(const Start& start, char* data, size_t count) {
    MPI_Request request = MPI_REQUEST_NULL;
    start(data, static_cast<int>(count), &request);
    while (true) {
      int done = 0;
      const int result = MPI_Test(&request, &done, MPI_STATUS_IGNORE);
      if (result != MPI_SUCCESS || done != 0) return;
      if (cancel_flag()) throw Error("interrupted");
      std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
  }

  int member_ = 0;
  int size_ = 1;
};

}  // namespace
}  // namespace shardkit::cli

int main(int argc, char** argv) {
  int threading = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &threading);
  shardkit::cli::MpiTeam team;
  shardkit::cli::Program program(/*under_mpi=*/true);
  const int status = program.run(argc, argv, &team);
  // The others may be copying or waiting, and only MPI can reach them.
  if (program.threw() && team.size() > 1) MPI_Abort(MPI_COMM_WORLD, status);
  MPI_Finalize();
  // Only the leader gives a status. If another member failed first, the launcher would end the
  // leader before it has printed its report.
  return team.leads() ? status : 0;
}
