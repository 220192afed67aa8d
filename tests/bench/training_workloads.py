"""A Llama with Adam's state, in the forms that trainers save. Its values compress as real ones do."""

import os
import shutil

import checkpoints
import tiny_llama
import torch
import torch.distributed as dist
from model_workloads import save_hollow
from torch.distributed.tensor import DeviceMesh, Shard, distribute_tensor
from torch.testing._internal.distributed.fake_pg import FakeStore


def llama_weights(layers, width=2048, inner=5632, vocabulary=6000):
    """The tests' Llama, grown, in bfloat16."""
    small = [tiny_llama.SIZES[key] for key in ("hidden_size", "intermediate_size", "vocab_size")]
    grown = dict(zip(small, (width, inner, vocabulary)))
    return {
        key: torch.empty([grown[size] for size in tensor.shape]).normal_(0, 0.02).bfloat16()
        for key, tensor in tiny_llama.llama(layers).items()
    }


def adam_moments(weights):
    """Each row's gradients have a size of their own, and the second moment stays near its square."""
    moments = {}
    for key, weight in weights.items():
        rows = torch.empty(len(weight), *(1 for _ in weight.shape[1:])).log_normal_(-9, 1)
        moments[f"optim.{key}.exp_avg"] = rows * torch.randn(weight.shape)
        moments[f"optim.{key}.exp_avg_sq"] = rows**2 * torch.empty(weight.shape).log_normal_(0, 0.8)
    return moments


def with_adam(weights):
    return {f"model.{key}": weight for key, weight in weights.items()} | adam_moments(weights)


def trained(path, factor=1):
    """0.71 GiB on 8 ranks. A `factor` changes every value, as a step of training does."""
    state = with_adam(llama_weights(1))
    checkpoints.save({key: tensor.mul_(factor) for key, tensor in state.items()}, path, 8)


def loose_optimizer(path):
    """The same as a step whose model is sharded, and whose optimizer is one file."""
    weights = llama_weights(1)
    checkpoints.save(weights, path / "pytorch_model_fsdp_0", 8)
    torch.save(adam_moments(weights), path / "optimizer.bin")
    torch.save({"last_epoch": 1}, path / "scheduler.bin")


def rank_files(path, world=64):
    """873 small DTensors in one torch.save file from each rank."""
    state = with_adam(llama_weights(32, width=256, inner=384, vocabulary=512))
    path.mkdir()
    for rank in range(world):
        dist.init_process_group("fake", store=FakeStore(), world_size=world, rank=rank)
        mesh = DeviceMesh("cpu", list(range(world)), mesh_dim_names=("dp",))
        own = {
            key: distribute_tensor(tensor, mesh, [Shard(0)], src_data_rank=None)
            for key, tensor in state.items()
        }
        torch.save(own, path / f"rank_{rank}.pt")
        dist.destroy_process_group()


def hollow_llama(path, layers=32, world=64):
    """8B parameters, which are 75 GiB in 55,872 records, over data that is holes."""
    with torch.device("meta"):
        state = with_adam(llama_weights(layers, width=4096, inner=12_288, vocabulary=128_256))
    save_hollow(state, path, checkpoints.even_boxes(state, world, 0))


def long_run(path):
    """200 steps of 32 ranks. Their files are hard links, so that they take the room of one."""
    first, *others = (path / f"step-{step}" for step in range(500, 100_001, 500))
    path.mkdir()
    hollow_llama(first, layers=2, world=32)
    for step in others:
        shutil.copytree(first, step, copy_function=os.link)
