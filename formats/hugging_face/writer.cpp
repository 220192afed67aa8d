#include "formats/hugging_face/hugging_face.hpp"

#include <algorithm>

#include "formats/hugging_face/base_model.hpp"
#include "formats/hugging_face/export_files.hpp"
#include "formats/hugging_face/output_config.hpp"
#include "formats/safetensors/safetensors.hpp"
#include "lib/base/json.hpp"
#include "lib/base/text.hpp"

namespace shardkit::hugging_face {
namespace {

constexpr int64_t kDefaultShardBytes = 5'000'000'000;

/// Each key with the file that holds it.
using WeightMap = std::vector<std::pair<std::string, std::string>>;

std::string encode_weight_index(const WeightMap& weight_map, int64_t total_bytes) {
  Json files = Json::object();
  for (const auto& [key, file] : weight_map) append_member(files, key, file);
  const Json index = {{"metadata", {{"total_size", total_bytes}}},
                      {"weight_map", std::move(files)}};
  return dump_json(index, /*indent=*/2) + "\n";
}

void add_shards(CopyPlan& plan, const WriteJob& job, const std::vector<const Entry*>& tensors,
                const std::string& index_name) {
  const int64_t max_shard_bytes = job.options.max_shard_bytes.value_or(kDefaultShardBytes);
  std::vector<std::vector<const Entry*>> shards(1);
  int64_t shard_bytes = 0;
  int64_t total_bytes = 0;
  for (const Entry* entry : tensors) {
    const int64_t bytes = safetensors::written_bytes(job, *entry);
    if (!shards.back().empty() && shard_bytes + bytes > max_shard_bytes) {
      shards.emplace_back();
      shard_bytes = 0;
    }
    shards.back().push_back(entry);
    shard_bytes += bytes;
    total_bytes += bytes;
  }

  const std::string stem = index_name.substr(0, index_name.rfind(".safetensors"));
  WeightMap weight_map;
  for (size_t shard = 0; shard < shards.size(); ++shard) {
    const std::string name =
        fmt::format("{}-{:05}-of-{:05}.safetensors", stem, shard + 1, shards.size());
    for (const Entry* entry : shards[shard]) weight_map.emplace_back(entry->key, name);
    safetensors::add_file(plan, job, name, shards[shard]);
  }
  plan.append(plan.add_file(index_name), encode_weight_index(weight_map, total_bytes));
}

/// PEFT moves a layer that it adapts to "base_layer", and puts the adapter's tensors beside it.
bool is_adapter_word(const std::string& word) {
  return word == "base_layer" || word == "lora_a" || word == "lora_b" ||
         word.starts_with("lora_embedding_");
}

void warn_of_adapters(const WriteJob& job) {
  const auto is_of_adapter = [](const Entry& entry) {
    return entry.is_tensor &&
           std::ranges::any_of(split(lower_case(entry.key), '.'), is_adapter_word);
  };
  job.warnings.warn_of_keys(
      Code::unmerged_adapter,
      "the model will not load these until PEFT has merged their adapter into it",
      keys_where(job.state_dict(), is_of_adapter));
}

void warn_if_it_will_not_load(const WriteJob& job, const OutputNames& names,
                              const SourceFiles& files) {
  if (!names.config.empty() && !files.contains(names.config)) {
    job.warnings.add(make_finding(
        Code::no_config,
        {.message = fmt::format(
             "the source has no {}, so name the model with --model, or add its own to the output",
             names.config)}));
  }
  job.warnings.warn_of_keys(
      Code::optimizer_in_export,
      "optimizer state is written among the weights; leave it out with --exclude",
      keys_where(job.state_dict(),
                 [](const Entry& entry) { return entry.role == EntryRole::optimizer_state; }));
  if (!loads_adapters(names.library)) warn_of_adapters(job);
}

CopyPlan plan_weights(const WriteJob& job, const std::vector<const Entry*>& tensors,
                      const OutputNames& names) {
  CopyPlan plan;
  if (is_index_name(name_of(names.weights))) {
    add_shards(plan, job, tensors, names.weights);
  } else {
    safetensors::add_file(plan, job, names.weights, tensors);
  }
  return plan;
}

}  // namespace

CopyPlan plan_folder(const WriteJob& job) {
  const std::vector<const Entry*> tensors = safetensors::writable_tensors(job);
  if (const BaseModel* base = base_model_of(job.state_dict())) {
    warn_of_adapters(job);
    CopyPlan plan = plan_weights(job, tensors, base->output_names);
    plan.append(plan.add_file(kModelConfig),
                config_for_weights(job.state_dict(), cast_of(job.options), *base));
    plan.add_side_files(base->side_files);
    return plan;
  }
  const SourceFiles files = as_in_model_folder(job.side_files);
  const OutputNames names = choose_output_names(job.state_dict(), files);
  warn_if_it_will_not_load(job, names, files);
  CopyPlan plan = plan_weights(job, tensors, names);
  plan.add_side_files(files_after_cast(files_that_go_along(job.state_dict(), files, names.library),
                                       job.state_dict(), cast_of(job.options)));
  return plan;
}

CopyPlan plan_shards(const WriteJob& job, const std::string& index_name) {
  CopyPlan plan;
  add_shards(plan, job, safetensors::writable_tensors(job), index_name);
  return plan;
}

}  // namespace shardkit::hugging_face
