#include "formats/frameworks/conventions.hpp"

#include "lib/text/format.hpp"

namespace shardkit::frameworks {
namespace {

/// DeepSpeed's tag is the folder's name. Megatron and verl write just the step's number.
std::vector<std::string> step_folders(const std::string& tag) {
  std::vector<std::string> names{tag, "global_step_" + tag};
  if (const std::optional<int64_t> step = parse_integer(tag))
    names.push_back(fmt::format("iter_{:07}", *step));
  return names;
}

bool is_megatron_rng(const Entry& entry) { return entry.key.starts_with("rng_state/shard_"); }

bool is_dp_reshardable(const Entry& entry) {
  return entry.is_tensor &&
         entry.key.find("optimizer.distributed.dp_group_idx_") != std::string::npos;
}

}  // namespace

Conventions make_conventions() {
  return {
      .pointer_files = {"latest", "latest_checkpointed_iteration.txt"},
      .step_folders = step_folders,
      // Megatron names its per-rank objects by their position: shard_<rank>_<world size>.
      .rank_words = {"rank", "rerun_state_machine_state/shard"},
      // accelerate saves each rank's random state under this name.
      .per_rank_files = {"random_states_#.pkl"},
      .resume_blockers =
          {
              {.matches = is_megatron_rng,
               .code = Code::per_rank_state,
               .message = "Megatron's RNG state loads only with the same TP and PP; otherwise pass "
                          "--no-load-rng"},
              {.matches = is_dp_reshardable,
               .code = Code::megatron_optimizer,
               .message = "Megatron's dp_reshardable optimizer loads only with the same TP and PP, "
                          "however it is cut; save it as fully_reshardable to change them"},
          },
  };
}

}  // namespace shardkit::frameworks
