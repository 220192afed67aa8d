#pragma once

#include <barrier>
#include <functional>
#include <string>
#include <thread>
#include <vector>

#include "shardkit/resources.hpp"

namespace shardkit::testing {

/// Threads that stand in for the processes of an MPI job.
class ThreadTeam final : public Team {
 public:
  struct Shared {
    explicit Shared(int size) : barrier(size), messages(size) {}
    std::barrier<> barrier;
    std::vector<std::string> messages;
  };

  ThreadTeam(Shared& shared, int member) : shared_(shared), member_(member) {}
  [[nodiscard]] int member() const override { return member_; }
  [[nodiscard]] int size() const override { return static_cast<int>(shared_.messages.size()); }

  void collect(std::string_view message,
               const std::function<void(std::string_view)>& receive) override {
    shared_.messages[member_] = message;
    shared_.barrier.arrive_and_wait();
    for (int from = 0; leads() && from < size(); ++from) receive(shared_.messages[from]);
    shared_.barrier.arrive_and_wait();
  }

  std::string broadcast(std::string message) override {
    if (leads()) shared_.messages[0] = message;
    shared_.barrier.arrive_and_wait();
    message = shared_.messages[0];
    shared_.barrier.arrive_and_wait();
    return message;
  }

  static void run(int size, const std::function<void(Team&)>& work) {
    Shared shared(size);
    std::vector<std::jthread> members;
    for (int member = 0; member < size; ++member) {
      members.emplace_back([&, member] {
        ThreadTeam team(shared, member);
        work(team);
      });
    }
  }

 private:
  Shared& shared_;
  int member_;
};

}  // namespace shardkit::testing
