#include "formats/deepspeed/names.hpp"

#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"

namespace shardkit::deepspeed {
namespace {

constexpr std::string_view kBf16Prefix = "bf16_";

}  // namespace

std::optional<OptimizerFile> parse_optimizer_file(std::string_view name) {
  const bool is_bf16 = name.starts_with(kBf16Prefix);
  if (is_bf16) name.remove_prefix(kBf16Prefix.size());
  const std::vector<int64_t> numbers =
      match_numbers("zero_pp_rank_#_mp_rank_#_optim_states.pt", name);
  if (numbers.empty()) return std::nullopt;
  return OptimizerFile{.is_bf16 = is_bf16, .rank = numbers[0], .model_parallel_rank = numbers[1]};
}

bool is_optimizer_file(const std::string& name) { return parse_optimizer_file(name).has_value(); }

std::string optimizer_file_name(bool is_bf16, int rank) {
  return fmt::format("{}zero_pp_rank_{}_mp_rank_00_optim_states.pt", is_bf16 ? kBf16Prefix : "",
                     rank);
}

bool is_model_file(const std::string& name) { return name.ends_with("_model_states.pt"); }

std::string model_file_name(bool is_stage_3, int rank) {
  return (is_stage_3 ? fmt::format("zero_pp_rank_{}_", rank) : "") + "mp_rank_00_model_states.pt";
}

bool shows_model_parallelism(const std::string& name) {
  if (!name.ends_with("states.pt")) return false;
  if (name.find("expert_") != std::string::npos || name.starts_with("layer_")) return true;
  return name.find("mp_rank_") != std::string::npos && name.find("mp_rank_00") == std::string::npos;
}

NestingPath path_of(const std::string& param, const std::string& state) {
  return state.empty() ? NestingPath{"model", param} : NestingPath{"optim", "state", param, state};
}

}  // namespace shardkit::deepspeed
