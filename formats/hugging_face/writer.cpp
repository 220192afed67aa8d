#include "formats/hugging_face/hugging_face.hpp"

#include <algorithm>

#include "formats/hugging_face/base_model.hpp"
#include "formats/hugging_face/export_files.hpp"
#include "formats/hugging_face/file_secrets.hpp"
#include "formats/hugging_face/output_config.hpp"
#include "formats/safetensors/safetensors.hpp"
#include "lib/base/json.hpp"
#include "lib/base/text.hpp"
#include "lib/transform/unflatten.hpp"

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
                const OutputNames& names, const safetensors::Metadata& metadata) {
  const std::string& index_name = names.weights;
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
  if (shards.size() == 1 && !names.needs_index) {
    return safetensors::add_file(plan, job, stem + ".safetensors", tensors, metadata);
  }
  WeightMap weight_map;
  for (size_t shard = 0; shard < shards.size(); ++shard) {
    const std::string name =
        fmt::format("{}-{:05}-of-{:05}.safetensors", stem, shard + 1, shards.size());
    for (const Entry* entry : shards[shard]) weight_map.emplace_back(entry->key, name);
    safetensors::add_file(plan, job, name, shards[shard], metadata);
  }
  plan.append(plan.add_file(index_name), encode_weight_index(weight_map, total_bytes));
}

/// PEFT moves a layer that it adapts to "base_layer", and puts the adapter's tensors beside it.
bool is_adapter_word(const std::string& word) {
  return word == "base_layer" || word == "lora_a" || word == "lora_b" ||
         word.starts_with("lora_embedding_");
}

/// Adds a loss for each kind of tensor that the model's library would pass over.
void warn_of_unloadable(const WriteJob& job, const std::vector<const Entry*>& tensors,
                        Library library) {
  std::vector<std::string> of_adapters;
  std::vector<std::string> flat;
  for (const Entry* entry : tensors) {
    if (is_flat(*entry)) flat.push_back(entry->key);
    if (!loads_adapters(library) &&
        std::ranges::any_of(split(lower_case(entry->key), '.'), is_adapter_word)) {
      of_adapters.push_back(entry->key);
    }
  }
  job.warnings.warn_of_keys(
      Code::unmerged_adapter,
      "the model will not load these until PEFT has merged their adapter into it", of_adapters);
  job.warnings.warn_of_keys(
      Code::unplaced,
      "the model will not load flat parameters until --flat-params has given them their names and "
      "shapes",
      flat);
}

/// A reader names the parameters that a job left unsaved, which have no entries, in a finding that
/// has no scope. An adapter does without them.
void warn_of_unsaved_weights(const WriteJob& job) {
  for (const auto& [finding, scope] : job.state_dict().findings()) {
    if (!has_code(finding, Code::no_data) || !scope.is_everything()) continue;
    job.warnings.add(make_finding(Code::unplaced,
                                  {.message = "the model would lack weights: " + finding.message}));
  }
}

void warn_of_missing_config(const WriteJob& job, const std::string& config) {
  job.warnings.add(make_finding(
      Code::no_config,
      {.message = fmt::format(
           "the source has no {}, so {}name the model with --model, or add its own to the output",
           config,
           job.state_dict().origin().is_single_file ? "export a folder that has one, " : "")}));
  job.warnings.warn_of_keys(
      Code::optimizer_in_export,
      "optimizer state is written among the weights; leave it out with --exclude",
      keys_where(job.state_dict(),
                 [](const Entry& entry) { return entry.role == EntryRole::optimizer_state; }));
}

constexpr const char* kNoSecrets = "an export holds no secrets";

void add_exported(CopyPlan& plan, const WriteJob& job, ExportedFiles exported) {
  std::map<std::pair<Code, std::string_view>, std::vector<std::string>> missed;
  for (const auto& [name, file] : exported.missed) {
    missed[{file.code.value(), file.reason}].push_back(name);
  }
  for (const auto& [why, names] : missed) {
    job.warnings.warn_of_keys(
        why.first, fmt::format("each of these is left out, since {}", why.second), names);
  }
  job.key_actions.leave_out(kNoSecrets, std::move(exported.secrets));
  plan.add_side_files(std::move(exported.files));
  plan.side_file_reasons = std::move(exported.reasons);
}

CopyPlan plan_weights(const WriteJob& job, const std::vector<const Entry*>& tensors,
                      const OutputNames& names) {
  CopyPlan plan;
  safetensors::Metadata metadata = safetensors::metadata_of(job.state_dict());
  job.key_actions.leave_out(kNoSecrets, remove_secrets_from(metadata));
  if (is_index_name(name_of(names.weights))) {
    add_shards(plan, job, tensors, names, metadata);
  } else {
    safetensors::add_file(plan, job, names.weights, tensors, metadata);
  }
  return plan;
}

}  // namespace

CopyPlan plan_folder(const WriteJob& job) {
  using safetensors::Purpose;
  if (const BaseModel* base = base_model_of(job.state_dict())) {
    // The mapping has chosen the tensors.
    const std::vector<const Entry*> tensors = safetensors::writable_tensors(job, Purpose::tensors);
    const Library library = base->output_names.library;
    warn_of_unloadable(job, tensors, library);
    // A base's weights either fill what the job did not save, or prove that it is missing.
    if (!base->weights && !base->has_merged_adapter && !loads_adapters(library)) {
      warn_of_unsaved_weights(job);
    }
    CopyPlan plan = plan_weights(job, tensors, base->output_names);
    add_exported(plan, job,
                 files_of_mapped(job.state_dict(), *base, job.side_files, cast_of(job.options)));
    return plan;
  }
  const SourceFiles files = by_name(job.side_files);
  const OutputNames names = choose_output_names(job.state_dict(), files);
  const bool is_model = names.config.empty() || files.contains(names.config);
  const std::vector<const Entry*> tensors =
      safetensors::writable_tensors(job, is_model ? Purpose::model : Purpose::tensors);
  if (is_model) {
    warn_of_unloadable(job, tensors, names.library);
    if (!loads_adapters(names.library)) warn_of_unsaved_weights(job);
  } else {
    warn_of_missing_config(job, names.config);
  }
  CopyPlan plan = plan_weights(job, tensors, names);
  add_exported(plan, job,
               with_mended_config(files_that_go_along(job.state_dict(), files, names.library),
                                  job.state_dict(), cast_of(job.options)));
  return plan;
}

CopyPlan plan_shards(const WriteJob& job, const std::string& index_name) {
  CopyPlan plan;
  add_shards(plan, job, safetensors::writable_tensors(job, safetensors::Purpose::tensors),
             {.weights = index_name, .needs_index = true},
             safetensors::metadata_of(job.state_dict()));
  return plan;
}

}  // namespace shardkit::hugging_face
