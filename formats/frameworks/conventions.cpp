#include "formats/frameworks/conventions.hpp"

#include "lib/base/text.hpp"

namespace shardkit::frameworks {
namespace {

/// DeepSpeed's tag is the folder's name. Megatron and verl write just the step's number.
std::vector<std::string> step_folders(const std::string& tag) {
  std::vector<std::string> names{tag, "global_step_" + tag};
  if (const std::optional<int64_t> step = parse_integer(tag)) {
    names.push_back(fmt::format("iter_{:07}", *step));
  }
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
      .pointer_files = {"latest", "latest_checkpointed_iteration.txt", "latest_universal"},
      // DeepSpeed takes the run's folder, and reads the tag from its pointer.
      .loaded_through_pointer = {"*mp_rank_#_model_states.pt"},
      .step_folders = step_folders,
      .step_words = {"step", "steps", "iter", "iteration", "epoch", "ep", "checkpoint", "ckpt"},
      .step_files = {"*.pth.tar"},
      // These are the shards of a Hugging Face model, and the modules of sentence-transformers.
      .never_steps = {"*-#-of-#.*", "#_Dense", "#_Transformer"},
      .pieces =
          {
              // Megatron and DeepSpeed save a file or a folder for each model-parallel rank.
              {.glob = "*expert_#_*", .counts_ranks = false},
              {.glob = "*mp_rank_#*"},
              // A DeepSpeed pipeline saves no file for a layer without parameters.
              {.glob = "layer_#-model*states.pt", .counts_ranks = false},
              // Meta released its Llama models in this form.
              {.glob = "consolidated.#.pth"},
          },
      .training_state = {"optim",
                         "optim[._-]*",
                         "optimizer*",
                         "*_optim_states.pt",
                         "distrib_optim*",
                         "*scheduler*",
                         "*scaler*",
                         "rng*",
                         "random_states*",
                         "sampler*",
                         "dl_state_dict*",
                         "dataloader*",
                         "custom_checkpoint_*",
                         "training_args*",
                         "train",
                         "train_state*",
                         "trainer",
                         "trainer[._]*",
                         "extra_state*",
                         "common.pt",
                         "meta.pt",
                         "data.pt"},
      // accelerate numbers the models of a job.
      .numbered_models = {"pytorch_model_fsdp_#*"},
      // transformers' Trainer, Megatron and OLMo-core write these after all the rest.
      .last_written_files = {"trainer_state.json", "metadata.json", ".metadata.json"},
      .model_configs = {"adapter_config.json", "config.json"},
      .pipeline_indexes = {"model_index.json"},
      .counted_files = {"*-#-of-#.*"},
      // DeepSpeed's universal format has a folder for each parameter.
      .companions = {{.file = "exp_avg.pt", .needs = "fp32.pt"},
                     {.file = "exp_avg.pt", .needs = "exp_avg_sq.pt"}},
      .other_weights = {"*.onnx", "*.onnx[._]data", "*.gguf", "*.h#", "*.keras", "*.msgpack",
                        "*.npz", "*.npy", "*.ot", "*.tflite", "*.pdparams", "*.nemo", "*.pkl",
                        "*.distcp", "*.pt[._]*", "*.pth.tar", "*.ckpt.data-*"},
      .added_suffixes = {"*.gz", "*.zst", "*.xz", "*.bz#", "*.zip", "*.tmp", "*.part", "*.bak"},
      // Megatron names its per-rank objects by their position: shard_<rank>_<world size>.
      .rank_words = {"rank", "rerun_state_machine_state/shard"},
      // accelerate and transformers' Trainer save each rank's random state under these names.
      .per_rank_files = {"random_states_#.pkl", "rng_state_#.pth"},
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
