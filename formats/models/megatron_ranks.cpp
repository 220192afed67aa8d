#include "formats/models/megatron_ranks.hpp"

#include <algorithm>
#include <set>

#include "formats/common/pieces.hpp"
#include "lib/base/keys.hpp"
#include "lib/base/limits.hpp"
#include "lib/base/text.hpp"

namespace shardkit::models {
namespace {

constexpr std::string_view kLegacyFile = "model_optim_rng.pt";

int64_t parallel_size_in(const Json& args, const char* name, int64_t if_absent) {
  const Json size = args.value(name, Json());
  if (size.is_null()) return if_absent;
  if (!size.is_number_integer() || size < 1 || size > limits::kRanks) {
    throw_cannot_run("the job's {} is {}", name, printable(size.dump()));
  }
  return size.get<int64_t>();
}

std::string legacy_file_of(const ParallelRank& rank, const ParallelSizes& sizes) {
  std::string folder = fmt::format("mp_rank_{:02}", rank.tensor);
  if (sizes.pipeline > 1) folder += fmt::format("_{:03}", rank.pipeline);
  if (sizes.expert > 1) folder += fmt::format("_{:03}", rank.expert);
  return fmt::format("{}/{}", folder, kLegacyFile);
}

}  // namespace

std::vector<int64_t> numbers_of_legacy_file(const std::string& file) {
  if (name_of(file) != kLegacyFile) return {};
  for (const char* pattern : {"mp_rank_#", "mp_rank_#_#", "mp_rank_#_#_#"}) {
    std::vector<int64_t> numbers = match_numbers(pattern, name_of(parent_of(file)));
    if (!numbers.empty()) return numbers;
  }
  return {};
}

ParallelSizes::ParallelSizes(const Json& args)
    : tensor(parallel_size_in(args, "tensor_model_parallel_size", 1)),
      pipeline(parallel_size_in(args, "pipeline_model_parallel_size", 1)),
      expert(parallel_size_in(args, "expert_model_parallel_size", 1)),
      expert_tensor(parallel_size_in(args, "expert_tensor_parallel_size", tensor)) {
  if (checked_volume(Shape{tensor, pipeline, expert}).value_or(limits::kRanks + 1) >
      limits::kRanks) {
    throw_cannot_run("the job has more ranks than the limit of {}", limits::kRanks);
  }
}

std::vector<ParallelRank> ranks_of_pieces(std::span<const ModelPiece> pieces,
                                          const ParallelSizes& sizes) {
  const std::string folder = folder_of_pieces(pieces, /*depth=*/1);
  const std::string job =
      fmt::format("a job with TP {}, PP {} and EP {}", sizes.tensor, sizes.pipeline, sizes.expert);
  std::vector<ParallelRank> ranks;
  for (const ModelPiece& piece : pieces) {
    const std::vector<int64_t> numbers = numbers_of_legacy_file(piece.file);
    const ParallelRank rank{.tensor = numbers[0],
                            .pipeline = sizes.pipeline > 1 && numbers.size() > 1 ? numbers[1] : 0,
                            .expert = sizes.expert > 1 ? numbers.back() : 0};
    if (rank.tensor >= sizes.tensor || rank.pipeline >= sizes.pipeline ||
        rank.expert >= sizes.expert || piece.file != folder + legacy_file_of(rank, sizes)) {
      throw_cannot_run("{} is no piece of {}", printable(piece.file), job);
    }
    ranks.push_back(rank);
  }
  if (sizes.tensor % sizes.expert_tensor != 0) {
    throw_cannot_run(
        "the job cut each expert over {} ranks, which its files' names cannot tell "
        "apart under TP {}",
        sizes.expert_tensor, sizes.tensor);
  }
  // Within a stage, a rank saves if it is the first with its share of the dense layers or of the
  // experts. Both kinds of tensor parallelism count the ranks fastest.
  std::set<std::string> wanted;
  for (int64_t stage = 0; stage < sizes.pipeline; ++stage) {
    for (int64_t i = 0; i < std::max(sizes.tensor, sizes.expert_tensor * sizes.expert); ++i) {
      const ParallelRank rank{i % sizes.tensor, stage, i / sizes.expert_tensor % sizes.expert};
      wanted.insert(folder + legacy_file_of(rank, sizes));
    }
  }
  require_pieces(pieces, wanted, job);
  return ranks;
}

}  // namespace shardkit::models
