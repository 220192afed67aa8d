/// Which accelerator each rank's tensors lie on.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "formats/torch_save/archive.hpp"

namespace shardkit::rank_files {

class RankDevices {
 public:
  /// Takes the location of one of a rank's storages, such as "cuda:3". The first that has an index
  /// counts.
  void note(int rank, std::string_view location);
  /// Looks for the pattern, once every rank has been noted.
  void settle(int world_size);

  /// The index of the device that `rank` gets in a job of any size; nothing if no old rank had one.
  [[nodiscard]] std::optional<int64_t> index_for(int rank) const;

  /// What has to be assumed for a job of `world_size`; empty if nothing.
  [[nodiscard]] std::string doubt(int world_size) const;

  /// Moves whatever lies on rank 0's device, in rank 0's pickle, to the device of `rank`.
  void move(torch_save::Archive& archive, int rank) const;

  /// For a torch.device: the same kind of device with the index of `rank`, if it has an index.
  [[nodiscard]] pickle::Value device_for(pickle::Document& document, pickle::Value device,
                                         int rank) const;

 private:
  std::string type_;
  std::vector<std::optional<int64_t>> by_rank_;
  /// Set if the ranks take the devices from 0 up, and then start again.
  std::optional<int64_t> period_;
};

}  // namespace shardkit::rank_files
