"""Real DeepSpeed saves two layers of experts from 2 CPU ranks: deepspeed_experts_job.py FOLDER

FOLDER gets the run `run`, and want/model.safetensors with the weights that the ranks held.
"""

import re
import sys
from pathlib import Path

import torch
from deepspeed_pieces_job import deepspeed
from forked_ranks import from_all_ranks, on_ranks
from safetensors.torch import save_file

RANKS = 2
EXPERTS = [4, 2]


def save(folder):
    from deepspeed.moe.layer import MoE
    from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer

    deepspeed.init_distributed("gloo")
    rank = torch.distributed.get_rank()
    layers = [MoE(4, torch.nn.Linear(4, 4), num_experts=n, ep_size=RANKS) for n in EXPERTS]
    model = torch.nn.ModuleDict({"norm": torch.nn.BatchNorm1d(4), "0": layers[0], "1": layers[1]})
    torch.manual_seed(rank)
    for weight in model.parameters():
        weight.data.normal_()
    groups = split_params_into_different_moe_groups_for_optimizer(
        {"params": list(model.parameters()), "name": "all"}
    )
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 1}}
    config["zero_optimization"]["reduce_bucket_size"] = 1000
    optimizer = torch.optim.AdamW(groups)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    engine.save_checkpoint(folder / "run")

    own = {}
    for key, tensor in model.state_dict().items():
        if found := re.fullmatch(r"(\d)(.*_experts\.)(\d+)(\..*)", key):
            layer, module, local, name = found.groups()
            key = f"{layer}{module}{rank * EXPERTS[int(layer)] // RANKS + int(local)}{name}"
        own[f"model.{key}"] = tensor.clone()
    first, second = from_all_ranks(own)
    if rank == 0:
        (folder / "want").mkdir()
        save_file(second | first, folder / "want/model.safetensors")


if __name__ == "__main__":
    on_ranks(RANKS, save, Path(sys.argv[1]))
