/// Sharing one job among several processes, such as those of an MPI launch.
#pragma once

#include <functional>
#include <string>
#include <string_view>

namespace shardkit {

/// Processes that run the same build of the library on a shared file system. Each calls the same
/// job with the same arguments, and the job calls the team from that thread alone. If the job
/// throws on one member, the others may wait for it for ever, so the caller must then end them all.
class Team {
 public:
  virtual ~Team() = default;

  /// This process's number, from 0 up to size().
  [[nodiscard]] virtual int member() const = 0;
  [[nodiscard]] virtual int size() const = 0;
  [[nodiscard]] bool leads() const { return member() == 0; }

  /// Every member calls it. The leader's `receive` gets each member's message in order, its own
  /// first.
  virtual void collect(std::string_view message,
                       const std::function<void(std::string_view)>& receive) = 0;

  /// Every member calls it, and gets the leader's message.
  virtual std::string broadcast(std::string message) = 0;
};

}  // namespace shardkit
