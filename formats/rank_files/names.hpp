/// The names of rank files, as verl writes them: `model_world_size_4_rank_0.pt`.
#pragma once

#include <array>
#include <optional>
#include <string>

namespace shardkit::rank_files {

/// The scheduler and the random number generators, which are each rank's own.
constexpr std::string_view kExtraKind = "extra_state";
/// The values of every kind but kExtraKind become entries, under keys that start with the kind.
constexpr std::array<std::string_view, 3> kFileKinds = {"model", "optim", kExtraKind};
constexpr const char* kConfigFile = "fsdp_config.json";

struct FileName {
  std::string_view kind;
  int world_size = 0;
  int rank = 0;

  [[nodiscard]] std::string spelled() const;
};

[[nodiscard]] std::optional<FileName> parse_name(const std::string& name);

}  // namespace shardkit::rank_files
