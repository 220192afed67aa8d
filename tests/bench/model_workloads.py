"""The benchmark's checkpoints of models, and the export that loads a whole one."""

import functools
import json
import math
import os
import pickle
import tempfile

import checkpoints
import torch
from safetensors.torch import save_file
from torch.distributed.checkpoint.filesystem import _StorageInfo

QWEN = {
    "model_type": "qwen3_moe",
    "dtype": "bfloat16",
    "tie_word_embeddings": False,
    "vocab_size": 8000,
    "num_hidden_layers": 6,
    "hidden_size": 2048,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 28,
    "moe_intermediate_size": 768,
}
# Of one layer: Megatron's name, its shape, and the model's name where it is only renamed.
QWEN_LAYER = {
    "self_attention.linear_qkv.weight": ((40 * 128, 2048), None),
    "self_attention.linear_qkv.layer_norm_weight": ((2048,), "input_layernorm"),
    "self_attention.q_layernorm.weight": ((128,), "self_attn.q_norm"),
    "self_attention.k_layernorm.weight": ((128,), "self_attn.k_norm"),
    "self_attention.linear_proj.weight": ((2048, 32 * 128), "self_attn.o_proj"),
    "pre_mlp_layernorm.weight": ((2048,), "post_attention_layernorm"),
    "mlp.router.weight": ((28, 2048), "mlp.gate"),
    "mlp.experts.experts.linear_fc1.weight": ((28, 2 * 768, 2048), None),
    "mlp.experts.experts.linear_fc2.weight": ((28, 2048, 768), None),
}
EMBEDDING, HEAD = "embedding.word_embeddings.weight", "output_layer.weight"
NORM = "decoder.final_layernorm.weight"
OUTER_NAMES = {EMBEDDING: "model.embed_tokens", HEAD: "lm_head", NORM: "model.norm"}


def qwen_for_megatron(path):
    """1.8 GiB under stacked keys, with a padded vocabulary, split on dim 1 over 8 ranks."""
    shapes = {f"decoder.layers.{key}": (6, *shape) for key, (shape, _) in QWEN_LAYER.items()}
    shapes |= {EMBEDDING: (8192, 2048), HEAD: (8192, 2048), NORM: (2048,)}
    noise = torch.randn(max(map(math.prod, shapes.values())), dtype=torch.bfloat16)
    tensors = {key: noise[: math.prod(shape)].view(shape) for key, shape in shapes.items()}
    checkpoints.save(tensors, path, 8, dim=1)
    (path / "config.json").write_text(json.dumps(QWEN))


def export_qwen(source, out):
    stored = checkpoints.load(source)
    model = {name: stored[key][: QWEN["vocab_size"]] for key, name in OUTER_NAMES.items()}
    for number in range(QWEN["num_hidden_layers"]):
        layer = {key: stored[f"decoder.layers.{key}"][number] for key in QWEN_LAYER}
        named = {name: layer[key] for key, (_, name) in QWEN_LAYER.items() if name}
        groups = layer["self_attention.linear_qkv.weight"].view(4, 10, 128, -1)
        for name, heads in zip("qkv", groups.split([8, 1, 1], dim=1)):
            named[f"self_attn.{name}_proj"] = heads.flatten(0, 2)
        for expert in range(QWEN["num_experts"]):
            gate, up = layer["mlp.experts.experts.linear_fc1.weight"][expert].chunk(2)
            down = layer["mlp.experts.experts.linear_fc2.weight"][expert]
            for name, tensor in {"gate": gate, "up": up, "down": down}.items():
                named[f"mlp.experts.{expert}.{name}_proj"] = tensor
        model |= {f"model.layers.{number}.{name}": tensor for name, tensor in named.items()}
    save_file({f"{name}.weight": tensor.clone() for name, tensor in model.items()}, out)
    os.fsync(os.open(out, os.O_RDONLY))


WIDTH, EXPERTS, BLOCK = 7168, 256, 128
DEEPSEEK = {
    "model_type": "deepseek_v3",
    "dtype": "bfloat16",
    "tie_word_embeddings": False,
    "vocab_size": 129280,
    "num_hidden_layers": 61,
    "first_k_dense_replace": 3,
    "hidden_size": WIDTH,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "n_routed_experts": EXPERTS,
    "n_shared_experts": 1,
    "num_attention_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
DEEPSEEK_ATTENTION = [
    ("linear_q_down_proj", "q_a_proj", (1536, WIDTH)),
    ("q_layernorm", "q_a_layernorm", (1536,)),
    ("linear_q_up_proj", "q_b_proj", (128 * 192, 1536)),
    ("linear_kv_down_proj", "kv_a_proj_with_mqa", (576, WIDTH)),
    ("kv_layernorm", "kv_a_layernorm", (512,)),
    ("linear_kv_up_proj", "kv_b_proj", (128 * 256, 512)),
    ("linear_proj", "o_proj", (WIDTH, 128 * 128)),
]


def feed_forward(stored, name, inner, expert=()):
    for key, part, row, shape in [
        ("linear_fc1", "gate", 0, (inner, WIDTH)),
        ("linear_fc1", "up", inner, (inner, WIDTH)),
        ("linear_fc2", "down", 0, (WIDTH, inner)),
    ]:
        yield f"{stored}.{key}.weight", (*expert, row, 0), f"{name}.{part}_proj.weight", shape


def deepseek_layer(is_dense):
    plain = [
        (f"self_attention.{stored}.weight", f"self_attn.{name}.weight", shape)
        for stored, name, shape in DEEPSEEK_ATTENTION
    ]
    plain.append(("input_layernorm.weight", "input_layernorm.weight", (WIDTH,)))
    plain.append(("pre_mlp_layernorm.weight", "post_attention_layernorm.weight", (WIDTH,)))
    if is_dense:
        yield from feed_forward("mlp", "mlp", 18432)
    else:
        plain.append(("mlp.router.weight", "mlp.gate.weight", (EXPERTS, WIDTH)))
        plain.append(("mlp.router.expert_bias", "mlp.gate.e_score_correction_bias", (EXPERTS,)))
        yield from feed_forward("mlp.shared_experts", "mlp.shared_experts", 2048)
        for expert in range(EXPERTS):
            yield from feed_forward("mlp.experts.experts", f"mlp.experts.{expert}", 2048, [expert])
    for stored, name, shape in plain:
        yield stored, (0,) * len(shape), name, shape


def deepseek_weights():
    """Each weight's key in Megatron and its offsets there, and its own name and shape."""
    for key, name in OUTER_NAMES.items():
        shape = (WIDTH,) if key == NORM else (DEEPSEEK["vocab_size"], WIDTH)
        yield key, (0,) * len(shape), f"{name}.weight", shape
    for number in range(DEEPSEEK["num_hidden_layers"]):
        for key, offsets, name, shape in deepseek_layer(number < DEEPSEEK["first_k_dense_replace"]):
            yield f"decoder.layers.{number}.{key}", offsets, f"model.layers.{number}.{name}", shape


@functools.cache
def hollow_record(sizes, dtype):
    """The length of torch.save's record of such a tensor, and its two ends by their offsets."""
    with tempfile.NamedTemporaryFile() as file:
        with torch.serialization.skip_data():
            torch.save(torch.empty(sizes, dtype=dtype), file.name)
        length = os.path.getsize(file.name)
        return length, {at: os.pread(file.fileno(), 2048, at) for at in (0, max(0, length - 2048))}


def save_hollow(tensors, path, ranks):
    """As checkpoints.save_boxes, with records that are real but for their data, which is holes."""
    plans, index = checkpoints.plan_boxes(tensors, ranks)
    index.storage_data = {}
    path.mkdir()
    for rank, plan in enumerate(plans):
        name, start = f"__{rank}_0.distcp", 0
        with open(path / name, "wb") as file:
            for item in plan.items:
                data = item.tensor_data
                length, ends = hollow_record(data.chunk.sizes, data.properties.dtype)
                for at, content in ends.items():
                    os.pwrite(file.fileno(), content, start + at)
                index.storage_data[item.index] = _StorageInfo(name, start, length)
                start += length
    (path / ".metadata").write_bytes(pickle.dumps(index))


def deepseek_for_megatron(path):
    """1.2 TiB in bfloat16 on 64 ranks, over data that is holes."""
    ranks, shapes = [[] for _ in range(64)], {}
    for key, offsets, _, shape in deepseek_weights():
        sizes = (1,) * (len(offsets) - len(shape)) + shape
        ranks[offsets[0] // 4 if len(sizes) == 3 else 0].append((key, offsets, sizes))
        shapes[key] = [offset + size for offset, size in zip(offsets, sizes)]
    tensors = {k: torch.empty(s, dtype=torch.bfloat16, device="meta") for k, s in shapes.items()}
    save_hollow(tensors, path, ranks)
    (path / "config.json").write_text(json.dumps(DEEPSEEK))


def deepseek_as_released(path):
    """A Hugging Face folder in block-scaled fp8, with a shard for each layer. Its data is holes."""
    shards, weight_map = {}, {}
    for _, _, name, shape in deepseek_weights():
        shard = shards.setdefault(name.split(".")[2] if ".layers." in name else "outer", {})
        shard[name] = ("F8_E4M3", 1, shape) if "_proj" in name else ("BF16", 2, shape)
        if "_proj" in name:
            shard[f"{name}_scale_inv"] = ("F32", 4, [-(-size // BLOCK) for size in shape])
    path.mkdir()
    for number, shard in enumerate(shards.values(), 1):
        file, header, end = path / f"model-{number:05}-of-{len(shards):05}.safetensors", {}, 0
        for name, (dtype, element_bytes, shape) in shard.items():
            start, end = end, end + element_bytes * math.prod(shape)
            header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
            weight_map[name] = file.name
        text = json.dumps(header).encode()
        file.write_bytes(len(text).to_bytes(8, "little") + text)
        os.truncate(file, 8 + len(text) + end)
    (path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    settings = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [BLOCK, BLOCK]}
    (path / "config.json").write_text(json.dumps(DEEPSEEK | {"quantization_config": settings}))
