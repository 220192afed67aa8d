"""Resumes jobs of zero_jobs.py under real FSDP2, on CPUs, and makes one step.

zero_to_fsdp.py FOLDER WORLD_SIZE JOB...

A job loads FOLDER/JOB/dcp. It writes its tensors after the step to FOLDER/JOB/next-of-fsdp.pt, and
its own checkpoint to FOLDER/JOB/of-fsdp.
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from forked_ranks import on_ranks
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from zero_engine import Net, groups_of, loss_at
from zero_jobs import MOVING_JOBS

# What DeepSpeed clips the gradients to, unless its config says otherwise.
LARGEST_NORM = 1.0


def resume(job, folder):
    torch.manual_seed(1)
    net = Net(job)
    dtype = torch.bfloat16 if job.config()["bf16"]["enabled"] else torch.float32
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    fully_shard(net, mesh=mesh, mp_policy=MixedPrecisionPolicy(param_dtype=dtype))
    # The groups have the frozen parameters too, and settings that the checkpoint must replace.
    groups = [group | {"weight_decay": 0.5} for group in groups_of(list(net.parameters()))]
    if job.optimizer == "sgd":
        optimizer = torch.optim.SGD(groups, momentum=0.1)
    else:
        optimizer = torch.optim.AdamW(groups, betas=(0.5, 0.5))

    weights, states = get_state_dict(net, optimizer)
    state = {"model": weights, "optim": states, "global_steps": 0}
    dcp.load(state, checkpoint_id=folder / "dcp")
    set_state_dict(net, optimizer, model_state_dict=state["model"], optim_state_dict=state["optim"])

    loss_at(state["global_steps"], net).backward()
    torch.nn.utils.clip_grad_norm_(net.parameters(), LARGEST_NORM)
    optimizer.step()

    weights, states = get_state_dict(net, optimizer)
    dcp.save({"model": weights, "optim": states}, checkpoint_id=folder / "of-fsdp")
    weights, states = get_state_dict(net, optimizer, options=StateDictOptions(full_state_dict=True))
    tensors = {f"model.{name}": weight for name, weight in weights.items()}
    for name, slots in states["state"].items():
        tensors |= {f"optim.state.{name}.{slot}": value for slot, value in slots.items()}
    if dist.get_rank() == 0:
        torch.save(tensors, folder / "next-of-fsdp.pt")


if __name__ == "__main__":
    root, world_size, *job_names = sys.argv[1:]
    for job_name in job_names:
        on_ranks(int(world_size), resume, MOVING_JOBS[job_name], Path(root, job_name))
