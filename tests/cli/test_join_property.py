"""A model that is cut as Megatron cuts it, under any parallelism and names, is exported whole."""

import argparse
import random
import re

import checkpoints
import pytest
import torch
from harness import run
from model_cases import assert_same, config_of, weights, write_model

FAMILIES = ["qwen2", "qwen3", "deepseek-v3-te-keys", "mixtral-singleton", "gpt-oss"]
BY_ROWS = r"word_embeddings|output_layer|linear_qkv\.[wb]|q_proj|up_proj\.w|softmax_offset"
BY_COLUMNS = r"(linear_proj|linear_fc2)\.weight"
GATED = r"linear_fc1\.[wb]"


def share_of(key, tensor, rank, ranks):
    if re.search("word_embeddings|output_layer", key):
        tensor = torch.cat([tensor, tensor.new_ones(-len(tensor) % (128 * ranks), tensor.shape[1])])
    if re.search(BY_ROWS, key):
        return tensor.chunk(ranks)[rank].clone()
    if re.search(BY_COLUMNS, key):
        return tensor.chunk(ranks, 1)[rank].clone()
    if re.search(GATED, key):
        return torch.cat([half.chunk(ranks)[rank] for half in tensor.chunk(2)])
    return tensor


def state_of_stage(whole, layers, ends, job, ranks):
    """What the rank with these tensor and expert `ranks` holds of `layers` and the model's `ends`."""
    tensor_rank, expert_rank = ranks
    state = {}
    for key, tensor in whole.items():
        found = re.fullmatch(r"decoder\.layers\.(\d+)\.(.*)", key)
        if not found:
            if ("first" if key.startswith("embedding") else "last") in ends:
                state[key] = share_of(key, tensor, tensor_rank, job.tp)
            continue
        if int(found[1]) not in layers:
            continue
        layer, name = f"decoder.layers.{layers.index(int(found[1]))}.", found[2]
        if not name.startswith("mlp.experts.experts."):
            state[layer + name] = share_of(name, tensor, tensor_rank, job.tp)
            continue
        name = name.removeprefix("mlp.experts.experts.")
        for n, expert in enumerate(tensor.chunk(job.ep)[expert_rank]):
            own = f"local_experts.{n}.{name}" if job.is_local else f"{name}{n}"
            share = share_of(name, expert, tensor_rank % job.etp, job.etp)
            state[f"{layer}mlp.experts.{own}"] = share
    return state | {"decoder.final_layernorm._extra_state": torch.zeros(3, dtype=torch.uint8)}


def save_pieces(step, whole, layer_count, job):
    stages = job.pp * job.chunks
    cuts = sorted(job.random.randint(0, layer_count) for _ in range(stages - 1))
    bounds = [0, *cuts, layer_count]
    if stages > 1:
        whole.setdefault("output_layer.weight", whole["embedding.word_embeddings.weight"])
    args = argparse.Namespace(
        tensor_model_parallel_size=job.tp,
        pipeline_model_parallel_size=job.pp,
        expert_model_parallel_size=job.ep,
        expert_tensor_parallel_size=job.etp,
    )
    for pipeline_rank in range(job.pp):
        for rank in range(max(job.tp, job.etp * job.ep)):
            ranks = rank % job.tp, rank // job.etp % job.ep
            saved = {"args": args, "checkpoint_version": 3.0, "iteration": 7}
            for chunk in range(job.chunks):
                stage = chunk * job.pp + pipeline_rank
                ends = ["first"] * (stage == 0) + ["last"] * (stage == stages - 1)
                layers = list(range(bounds[stage], bounds[stage + 1]))
                name = f"model{chunk}" if job.chunks > 1 else "model"
                saved[name] = state_of_stage(whole, layers, ends, job, ranks)
            folder = f"mp_rank_{ranks[0]:02}" + f"_{pipeline_rank:03}" * (job.pp > 1)
            folder += f"_{ranks[1]:03}" * (job.ep > 1)
            (step / folder).mkdir(parents=True)
            torch.save(saved, step / folder / "model_optim_rng.pt")


def with_even_sizes(case, work):
    """Megatron's tensors for the case, with twice its feed-forward sizes, and their config."""
    run("convert", case, work / "import", "--to", "megatron:numbered")
    loaded = checkpoints.load(work / "import/release")
    whole = {key: value for key, value in loaded.items() if torch.is_tensor(value)}
    for key, tensor in whole.items():
        if re.search(GATED, key) or key.endswith("linear_fc2.weight"):
            dim = -2 if key.endswith("linear_fc1.weight") else -1
            whole[key] = torch.cat([tensor, torch.rand_like(tensor)], dim)
    config = config_of(case)
    doubled = {key: 2 * size for key, size in config.items() if key.endswith("intermediate_size")}
    return whole, write_model(work / "base", config | doubled)


@pytest.mark.parametrize("seed", range(2 * len(FAMILIES)))
def test_any_parallelism_gives_the_same_model(models, tmp_path, seed):
    torch.manual_seed(seed)
    case = models / f"megatron-{FAMILIES[seed % len(FAMILIES)]}" / "hf"
    whole, base = with_even_sizes(case, tmp_path)
    torch.save({"model": whole}, tmp_path / "whole.pt")
    run("convert", tmp_path / "whole.pt", tmp_path / "want", "--to", "hf", "--model", base)
    choices = random.Random(seed)
    job = argparse.Namespace(random=choices, is_local=seed % 2 == 0)
    job.tp = 2 if seed < len(FAMILIES) else choices.choice([1, 2])
    job.pp = choices.choice([1, 2, 3] if job.tp > 1 else [2, 3])
    job.chunks = choices.choice([1, 2]) if job.pp > 1 else 1
    job.ep = choices.choice([1, 2]) if any(".experts." in key for key in whole) else 1
    job.etp = job.tp if seed < len(FAMILIES) else 1
    # The import gives each norm under the names of both kinds of layers.
    other_names = "layer_norm_weight" if job.is_local else "mlp_layernorm"
    whole = {key: tensor for key, tensor in whole.items() if other_names not in key}
    save_pieces(tmp_path / "iter_0000007", whole, config_of(base)["num_hidden_layers"], job)

    run("convert", tmp_path / "iter_0000007", tmp_path / "out", "--to", "hf", "--model", base)

    assert_same(weights(tmp_path / "out"), weights(tmp_path / "want"))
