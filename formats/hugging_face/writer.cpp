#include "formats/hugging_face/writer.hpp"

#include "formats/hugging_face/names.hpp"
#include "formats/safetensors/writer.hpp"
#include "lib/support/json.hpp"

namespace shardkit::hugging_face {
namespace {

constexpr int64_t kDefaultShardBytes = 5'000'000'000;

/// Each key with the file that holds it.
using WeightMap = std::vector<std::pair<std::string, std::string>>;

std::string encode_weight_index(const WeightMap& weight_map, int64_t total_bytes) {
  Json files = Json::object();
  for (const auto& [key, file] : weight_map) append_member(files, key, file);
  return dump_json({{"metadata", {{"total_size", total_bytes}}}, {"weight_map", std::move(files)}},
                   2) +
         "\n";
}

}  // namespace

CopyPlan plan_folder(const WriteJob& job) {
  const int64_t max_shard_bytes = job.options.max_shard_bytes.value_or(kDefaultShardBytes);
  std::vector<std::vector<const Entry*>> shards(1);
  int64_t shard_bytes = 0;
  int64_t total_bytes = 0;
  for (const Entry* entry : safetensors::writable_tensors(job)) {
    const int64_t bytes = safetensors::written_bytes(job, *entry);
    if (!shards.back().empty() && shard_bytes + bytes > max_shard_bytes) {
      shards.emplace_back();
      shard_bytes = 0;
    }
    shards.back().push_back(entry);
    shard_bytes += bytes;
    total_bytes += bytes;
  }

  CopyPlan plan;
  WeightMap weight_map;
  for (size_t shard = 0; shard < shards.size(); ++shard) {
    const std::string name =
        fmt::format("model-{:05}-of-{:05}.safetensors", shard + 1, shards.size());
    for (const Entry* entry : shards[shard]) weight_map.emplace_back(entry->key, name);
    safetensors::add_file(plan, job, name, shards[shard]);
  }
  plan.append(plan.add_file(kIndexName), encode_weight_index(weight_map, total_bytes));
  plan.add_side_files(model_files(job.checkpoint()));
  return plan;
}

}  // namespace shardkit::hugging_face
