/// Which accelerator each rank's tensors lie on.
#pragma once

#include <optional>
#include <vector>

#include "formats/torch_save/archive.hpp"

namespace shardkit::rank_files {

class RankDevices {
 public:
  /// Takes the location of one of a rank's storages, such as "cuda:3". The first location that
  /// has an index decides the rank's device.
  void add_location(int rank, std::string_view location);
  /// Looks for a period in the devices, once every rank has been added.
  void find_period(int world_size);

  /// The index of the device that `rank` gets in a job of any size; nothing if no old rank had one.
  [[nodiscard]] std::optional<int64_t> index_for(int rank) const;

  /// Says what has to be assumed about the devices of a job of `world_size`; empty if nothing.
  [[nodiscard]] std::string describe_assumption(int world_size) const;

  /// Moves whatever lies on rank 0's device, in rank 0's pickle, to the device of `rank`.
  void move(torch_save::Archive& archive, int rank) const;

  /// Returns a pickled torch.device with the index of `rank`. One without an index stays as it is.
  [[nodiscard]] pickle::Value device_for(pickle::Document& document, pickle::Value device,
                                         int rank) const;

 private:
  std::string type_;
  std::vector<std::optional<int64_t>> by_rank_;
  /// The period is set if the ranks take the devices from 0 up, and then start again.
  std::optional<int64_t> period_;
};

}  // namespace shardkit::rank_files
