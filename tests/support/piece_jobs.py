"""The model-parallel jobs whose pieces the tests join, and how to have the frameworks run them."""

import json

import torch
from harness import run_script

SMALL = {
    "num_hidden_layers": 2,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 37,
    "max_position_embeddings": 64,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
TOKENS = torch.arange(32).view(2, 16)

TP2, PP2 = "--tensor-model-parallel-size 2 ", "--pipeline-model-parallel-size 2 "
EP2 = "--expert-model-parallel-size 2 "
MOE = "--num-experts 4 --moe-ffn-hidden-size 8 --moe-router-topk 2 "
QWEN3_MOE = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 8,
    "norm_topk_prob": True,
}
DEEPSEEK = {
    "num_key_value_heads": 4,
    "q_lora_rank": 8,
    "kv_lora_rank": 12,
    "qk_nope_head_dim": 6,
    "qk_rope_head_dim": 4,
    "v_head_dim": 6,
    "first_k_dense_replace": 1,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 8,
    "n_group": 1,
    "topk_group": 1,
}
DEEPSEEK_FLAGS = """--multi-latent-attention --q-lora-rank 8 --kv-lora-rank 12 --qk-head-dim 6
    --qk-pos-emb-head-dim 4 --v-head-dim 6 --kv-channels 6 --qk-layernorm
    --rope-type rope --moe-layer-freq [0,1]
    --moe-shared-expert-intermediate-size 8 --moe-router-score-function sigmoid
    --moe-router-enable-expert-bias --moe-router-topk-scaling-factor 2.5 """

# Each job's model type, what its config adds to SMALL, its number of ranks, and its flags.
MEGATRON_JOBS = {
    "tp2-pp2": ("qwen2", {"tie_word_embeddings": True}, 4, TP2 + PP2 + "--add-qkv-bias"),
    "tp4-over-2-groups": ("llama", {}, 4, "--tensor-model-parallel-size 4"),
    "virtual-stages": (
        "llama",
        {"num_hidden_layers": 4},
        2,
        PP2 + "--num-layers-per-virtual-pipeline-stage 1",
    ),
    "uneven-stages": (
        "llama",
        {"num_hidden_layers": 3},
        2,
        PP2 + "--decoder-first-pipeline-num-layers 1",
    ),
    "tp2-ep2": ("qwen3_moe", QWEN3_MOE, 4, TP2 + EP2 + MOE + "--qk-layernorm"),
    "tp2-pp2-whole-experts": (
        "qwen3_moe",
        QWEN3_MOE,
        4,
        TP2 + PP2 + EP2 + MOE + "--qk-layernorm --expert-tensor-parallel-size 1",
    ),
    "one-rank-of-experts": ("mixtral", {"num_local_experts": 4, "intermediate_size": 8}, 1, MOE),
    "latent-attention": ("deepseek_v3", DEEPSEEK, 2, TP2 + MOE + DEEPSEEK_FLAGS),
}
# The same, with the ZeRO stage in the place of the flags.
AUTOTP_JOBS = {
    "uneven": (
        "llama",
        {"hidden_size": 24, "num_attention_heads": 6, "num_key_value_heads": 3},
        2,
        1,
    ),
    "fused": ("phi3", {"num_key_value_heads": 4}, 2, 2),
    "tied-without-zero": ("qwen2", {"tie_word_embeddings": True}, 2, 0),
    "fewer-groups-than-ranks": ("llama", {}, 4, 1),
    "fused-by-head": ("gpt_neox", {}, 2, 1),
}


def config_of_job(model_type, more):
    from transformers import AutoConfig

    return AutoConfig.for_model(model_type, **SMALL | more)


def run_megatron(root, names):
    for name in names:
        model_type, more, ranks, flags = MEGATRON_JOBS[name]
        config_of_job(model_type, more).save_pretrained(root / name / "base")
        (root / name / "job.json").write_text(json.dumps({"ranks": ranks, "flags": flags}))
    run_script("megatron_pieces_job.py", *(root / name for name in names))


def run_autotp(root, names):
    from transformers import AutoModelForCausalLM

    for name in names:
        model_type, more, ranks, stage = AUTOTP_JOBS[name]
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config_of_job(model_type, more))
        for weight in model.parameters():
            weight.data.normal_()
        model.save_pretrained(root / name / "base")
        # DeepSpeed cannot follow the plan that transformers has for Phi-3, and has one of its own.
        job = {"ranks": ranks, "stage": stage, "preset": "phi3" if model_type == "phi3" else None}
        (root / name / "job.json").write_text(json.dumps(job))
    run_script("deepspeed_pieces_job.py", *(root / name for name in names))
