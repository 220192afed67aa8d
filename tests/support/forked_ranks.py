"""Runs a function on several CPU ranks, which talk through gloo on the loopback interface."""

import gc
import os
import tempfile

import torch
import torch._dynamo  # every rank would import it on making an optimizer, which takes seconds
import torch.distributed as dist


def from_all_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def join_and_call(rank, world, store, function, arguments):
    os.environ |= dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank))
    os.environ |= dict.fromkeys(["WORLD_SIZE", "LOCAL_SIZE", "LOCAL_WORLD_SIZE"], str(world))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=world)
    function(*arguments)
    dist.barrier()


def on_ranks(world, function, *arguments):
    """Forks the ranks, so that a framework is imported only once."""
    gc.freeze()  # DeepSpeed collects often, and need not look through all that was imported
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.start_processes(
            join_and_call,
            (world, f"{scratch}/store", function, arguments),
            nprocs=world,
            start_method="fork",
        )
