"""Weights as they are published. Each Hugging Face folder is 0.47 GiB once it is in bfloat16."""

import quantized
import tiny_llama
import torch
import torch_files
from model_cases import write_model
from training_workloads import llama_weights

LLAMA = tiny_llama.CONFIG | {
    "dtype": "bfloat16",
    "num_hidden_layers": 4,
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_attention_heads": 32,
    "vocab_size": 11_400,
}
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}

WIDTH, EXPERTS, QUERIES, KEYS = 2880, 3, 16 * 64, 8 * 64
GPT_OSS = {
    "model_type": "gpt_oss",
    "dtype": "bfloat16",
    "tie_word_embeddings": False,
    "vocab_size": 1000,
    "num_hidden_layers": 3,
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH,
    "num_local_experts": EXPERTS,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "attention_bias": True,
}
GPT_OSS_LAYER = {
    "input_layernorm.weight": (WIDTH,),
    "self_attn.q_proj.weight": (QUERIES, WIDTH),
    "self_attn.q_proj.bias": (QUERIES,),
    "self_attn.k_proj.weight": (KEYS, WIDTH),
    "self_attn.k_proj.bias": (KEYS,),
    "self_attn.v_proj.weight": (KEYS, WIDTH),
    "self_attn.v_proj.bias": (KEYS,),
    "self_attn.o_proj.weight": (WIDTH, QUERIES),
    "self_attn.o_proj.bias": (WIDTH,),
    "self_attn.sinks": (16,),
    "post_attention_layernorm.weight": (WIDTH,),
    "mlp.router.weight": (EXPERTS, WIDTH),
    "mlp.router.bias": (EXPERTS,),
    "mlp.experts.gate_up_proj": (EXPERTS, WIDTH, 2 * WIDTH),
    "mlp.experts.gate_up_proj_bias": (EXPERTS, 2 * WIDTH),
    "mlp.experts.down_proj": (EXPERTS, WIDTH, WIDTH),
    "mlp.experts.down_proj_bias": (EXPERTS, WIDTH),
}


def released_weights():
    return llama_weights(LLAMA["num_hidden_layers"], vocabulary=LLAMA["vocab_size"])


def llama_in_bfloat16(path):
    write_model(path, LLAMA, released_weights())


def llama_in_fp8(path):
    stored = {}
    for key, weight in released_weights().items():
        # A quantizer spreads the values over the range of fp8.
        stored |= quantized.fp8_blocks({key: weight * 2048}, FP8["weight_block_size"])[0]
    write_model(path, LLAMA | {"quantization_config": FP8}, stored)


def gpt_oss_in_mxfp4(path):
    shapes = dict.fromkeys((tiny_llama.EMBEDDING, tiny_llama.HEAD), (GPT_OSS["vocab_size"], WIDTH))
    shapes["model.norm.weight"] = (WIDTH,)
    for layer in range(GPT_OSS["num_hidden_layers"]):
        shapes |= {f"model.layers.{layer}.{key}": shape for key, shape in GPT_OSS_LAYER.items()}
    stored = {}
    for key, shape in shapes.items():
        stored |= quantized.mxfp4({key: torch.randn(shape).bfloat16()})[0]
    write_model(path, GPT_OSS | {"quantization_config": {"quant_method": "mxfp4"}}, stored)


def deflated(path):
    """0.24 GiB of bfloat16 in a torch.save file that an archiver has packed anew."""
    path.mkdir()
    torch.save(llama_weights(2), path / "stored.pt")
    torch_files.rezip(path / "stored.pt", path / "model.pt")
    (path / "stored.pt").unlink()
