"""A Llama with every tensor that its config gives it, and random values."""

import torch

SIZES = {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2, "vocab_size": 20}
CONFIG = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "num_hidden_layers": 2}
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
LAYER = {f"self_attn.{x}_proj": (8, 8) for x in "qkvo"} | {
    "mlp.gate_proj": (12, 8),
    "mlp.up_proj": (12, 8),
    "mlp.down_proj": (8, 12),
    "input_layernorm": (8,),
    "post_attention_layernorm": (8,),
}


def llama(layers=2, rows=20):
    shapes = {EMBEDDING: (rows, 8), HEAD: (rows, 8), "model.norm.weight": (8,)}
    for n in range(layers):
        shapes |= {f"model.layers.{n}.{name}.weight": shape for name, shape in LAYER.items()}
    return {key: torch.rand(shape) for key, shape in shapes.items()}
