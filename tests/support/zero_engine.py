"""Runs the jobs of zero_jobs.py under real DeepSpeed, on CPUs, and records what the engine holds.

zero_engine.py save | resume FOLDER WORLD_SIZE JOB...

`save` trains and writes FOLDER/JOB/ckpt. `resume` loads that, and saves it again as `again`. Both
leave a record in FOLDER/JOB/record.pt and the tensors of the next step in FOLDER/JOB/next.pt, or
else the failure in FOLDER/JOB/error.txt.
"""

import os

os.environ |= {
    "DS_ACCELERATOR": "cpu",
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
}

import importlib
import sys
from pathlib import Path

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state
from forked_ranks import from_all_ranks, on_ranks
from torch import nn
from zero_jobs import BATCH, JOBS, MOVING_JOBS

TOKENS = 13
CLIENT_STATE = {"epoch": 4, "sampler": {"order": torch.tensor([2, 0, 1])}}

# DeepSpeed would compile an all-reduce over shared memory. Without it, it uses gloo's.
importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None


class Net(nn.Module):
    """Its vectors have 9 elements in all, so the last of 4 ranks holds only their padding."""

    def __init__(self, job):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(() if job.scalar else (1,)) + 1)
        self.embed = nn.Embedding(TOKENS, 5)
        self.first = nn.Linear(5, 3)
        self.second = nn.Linear(3, 3, bias=False)
        self.third = nn.Linear(3, 5)
        self.head = nn.Linear(5, TOKENS, bias=False)
        self.register_buffer("centre", torch.rand(5))
        self.register_buffer("batches", torch.tensor(2**40 + 1))  # no float32 can hold it
        if job.empty_parameters:
            self.no_rows = nn.Parameter(torch.empty(0, 4))
            self.no_columns = nn.Parameter(torch.empty(2, 0))
        if job.tied:
            self.head.weight = self.embed.weight
        for name in job.frozen:
            self.get_parameter(name).requires_grad_(False)

    def forward(self, tokens):
        self.batches += 1
        hidden = self.embed(tokens)
        inner = self.first(hidden - self.centre.to(hidden.dtype)).tanh()
        inner = self.second(inner.to(self.second.weight.dtype)).tanh().to(hidden.dtype)
        return self.head(hidden + self.third(inner)).float() * self.gain


def groups_of(weights):
    return [
        {"params": [weight for weight in weights if weight.ndim == 2], "weight_decay": 0.1},
        {"params": [weight for weight in weights if weight.ndim < 2], "weight_decay": 0.0},
    ]


def start(job, seed):
    torch.manual_seed(seed)
    net = Net(job)
    weights = [weight for weight in net.parameters() if weight.requires_grad]
    groups = groups_of(weights)
    if job.optimizer == "muon":
        options = {"model_parameters": weights}
    elif job.optimizer == "fused":
        options = {"model_parameters": groups}
    elif job.optimizer == "sgd":
        options = {"optimizer": torch.optim.SGD(groups, momentum=0.8)}
    else:
        options = {"optimizer": torch.optim.AdamW(groups)}
    return deepspeed.initialize(model=net, config=job.config(), **options)[0]


def loss_at(step, model):
    """The loss of this rank's share of the step's batch."""
    batch = torch.randint(TOKENS, (BATCH,), generator=torch.Generator().manual_seed(step))
    tokens = batch.view(dist.get_world_size(), -1)[dist.get_rank()]
    return nn.functional.cross_entropy(model(tokens), (tokens + 3) % TOKENS)


def train(engine, steps):
    """The loss of each step over the whole batch, which is the same at every world size."""
    losses = []
    for _ in range(steps):
        loss = loss_at(engine.global_steps, engine)
        engine.backward(loss)
        engine.step()
        losses.append(sum(from_all_ranks(loss.item())) / dist.get_world_size())
    return losses


def states_of(zero, master):
    states = zero.optimizer.state.get(master, {})
    return {name: value for name, value in states.items() if name != "step"}


# Each of the next three gives every trained weight, its master and its states by name.
def stage_0_values(zero):
    for weights, masters in zip(zero.fp16_groups, zero.fp32_groups):
        for weight, master in zip(weights, masters):
            yield weight, master, states_of(zero, master)


def stage_1_or_2_values(zero):
    """DeepSpeed's own getters are wrong under round robin, so this goes by the weights' memory."""
    groups = zero.bf16_groups if hasattr(zero, "bf16_groups") else zero.bit16_groups
    for number, (weights, settings) in enumerate(zip(groups, zero.optimizer.param_groups)):
        [part] = settings["params"]
        arrays = {"master": part.detach()} | states_of(zero, part)
        momenta = {}
        if settings.get("use_muon"):
            momenta = muon_momenta(zero, number, arrays.pop("momentum_buffer"))
        arrays = {name: torch.cat(from_all_ranks(array)) for name, array in arrays.items()}
        for weight in weights:
            place = (0, weight.storage_offset(), weight.numel())
            states = {name: array.narrow(*place) for name, array in arrays.items()}
            if momenta:
                states["momentum_buffer"] = momenta[zero.param_names[weight]]
            yield weight, states.pop("master"), states


def stage_3_values(zero):
    for weights, part in zip(zero.fp16_groups, zero.fp32_partitioned_groups_flat):
        for weight in weights:
            # The getter gives float32, whatever the state is kept in.
            states = {
                name: safe_get_full_optimizer_state(weight, name).to(state.dtype)
                for name, state in states_of(zero, part).items()
            }
            yield weight, safe_get_full_fp32_param(weight), states


def muon_momenta(zero, group, buffer):
    """A rank's buffer has the whole momentum of each matrix that it owns any part of."""
    owned = zero.params_in_partition[group]
    pieces = buffer.split([weight.numel() for weight in owned])
    own = {zero.param_names[weight]: piece for weight, piece in zip(owned, pieces)}
    return {name: piece for pieces in from_all_ranks(own) for name, piece in pieces.items()}


def live_tensors(engine):
    """Under shardkit's keys: master weights, frozen weights, buffers and optimizer states."""
    with deepspeed.zero.GatheredParameters(list(engine.module.parameters())):
        working = {name: value.clone() for name, value in engine.module.state_dict().items()}
    tensors = {f"model.{name}": value for name, value in working.items()}
    every_name = list(engine.module.named_parameters(remove_duplicate=False))
    readers = [stage_0_values, stage_1_or_2_values, stage_1_or_2_values, stage_3_values]
    for weight, master, states in readers[engine.zero_optimization_stage()](engine.optimizer):
        names = [name for name, other in every_name if other is weight]
        shape = working[names[0]].shape
        master = master.detach().reshape(shape).clone()
        assert torch.equal(master.to(weight.dtype), working[names[0]]), names
        tensors |= {f"model.{name}": master for name in names}
        for state, value in states.items():
            tensors[f"optim.state.{names[0]}.{state}"] = value.reshape(shape).clone()
    return tensors


def record(engine, client_state, folder):
    """Writes the engine's state, and the losses of three further steps."""
    states = engine.optimizer.optimizer.state.values()
    facts = {
        "tensors": live_tensors(engine),
        "counters": {
            "global_steps": engine.global_steps,
            "global_samples": engine.global_samples,
            "optimizer_steps": {int(state["step"]) for state in states if "step" in state},
            "lr": engine.get_lr(),
            "lr_scheduler": engine.lr_scheduler.state_dict(),
        },
        "client_state": {name: client_state[name] for name in CLIENT_STATE},
    }
    facts["losses"] = train(engine, 1)
    after_one_step = live_tensors(engine)
    facts["losses"] += train(engine, 2)
    if dist.get_rank() == 0:
        torch.save(after_one_step, folder / "next.pt")
        torch.save(facts, folder / "record.pt")


def write_checkpoint(engine, job, path):
    engine.save_checkpoint(
        str(path), client_state=CLIENT_STATE, exclude_frozen_parameters=job.exclude_frozen
    )


def save(job, folder):
    engine = start(job, seed=0)
    train(engine, 3)
    write_checkpoint(engine, job, folder / "ckpt")
    record(engine, CLIENT_STATE, folder)


def resume(job, folder):
    # Other first weights show what was not loaded, but excluded ones must be there already.
    engine = start(job, seed=0 if job.exclude_frozen else 1)
    path, client_state = engine.load_checkpoint(
        str(folder / "ckpt"), load_module_strict=not job.exclude_frozen
    )
    assert path is not None, "DeepSpeed found no checkpoint"
    write_checkpoint(engine, job, folder / "again")
    record(engine, client_state, folder)


if __name__ == "__main__":
    action, root, world_size, *job_names = sys.argv[1:]
    for job_name in job_names:
        job_folder = Path(root, job_name)
        job_folder.mkdir(parents=True, exist_ok=True)
        try:
            work = {"save": save, "resume": resume}[action]
            on_ranks(int(world_size), work, (JOBS | MOVING_JOBS)[job_name], job_folder)
        except torch.multiprocessing.ProcessRaisedException as error:
            (job_folder / "error.txt").write_text(str(error))
