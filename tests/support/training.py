"""Real jobs on gloo ranks: training.py JSON, with the arguments of `job`.

It runs under every version of PyTorch that the tests use. Rank 0 saves what it saw as RESULT.
"""

import json
import multiprocessing
import os
import runpy
import sys
import tempfile

import torch
import torch._dynamo  # optimizers import it; once is enough for all the forked ranks
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed._composable.fsdp import fully_shard
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

VOCABULARY = 38
write_flat_params = runpy.run_path(f"{os.path.dirname(__file__)}/../../docs/flat_params.py")[
    "write_flat_params"
]


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.ffn_norm = nn.LayerNorm(width, bias=False)
        self.feed_forward = nn.ModuleDict(
            {"w1": nn.Linear(width, 20, bias=False), "w2": nn.Linear(20, width, bias=False)}
        )

    def forward(self, x):
        return x + self.feed_forward["w2"](self.feed_forward["w1"](self.ffn_norm(x)).relu())


class Net(nn.Module):
    def __init__(self, layers, width=8):
        super().__init__()
        self.tok_embeddings = nn.Embedding(VOCABULARY, width)
        self.layers = nn.Sequential(*(Block(width) for _ in range(layers)))
        self.output = nn.Linear(width, VOCABULARY, bias=False)

    def forward(self, tokens):
        return self.output(self.layers(self.tok_embeddings(tokens)))


def build(style, mesh, layers, pretrained):
    torch.manual_seed(0)
    model = Net(layers)
    if pretrained:
        from transformers import AutoModelForCausalLM

        model = AutoModelForCausalLM.from_pretrained(pretrained).eval()
    if style == "fsdp1":
        from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType

        model = FullyShardedDataParallel(model, device_id=torch.device("cpu"))
        FullyShardedDataParallel.set_state_dict_type(model, StateDictType.SHARDED_STATE_DICT)
        return model
    names = {"fsdp": ("dp",), "hsdp": ("replicate", "dp"), "tp": ("dp", "tp")}[style]
    grid = init_device_mesh("cpu", tuple(mesh), mesh_dim_names=names)
    if style == "tp":
        plan = {"feed_forward.w1": ColwiseParallel(), "feed_forward.w2": RowwiseParallel()}
        for block in model.layers:
            parallelize_module(block, grid["tp"], plan)
        grid = grid["dp"]
    fully_shard(model, mesh=grid)
    return model


def train(model, optimizer, steps):
    """Every rank gets the same batches, so that losses compare across world sizes."""
    losses = []
    for step in steps:
        tokens = torch.randint(VOCABULARY, (4, 9), generator=torch.Generator().manual_seed(step))
        logits = model(tokens[:, :-1])
        logits = getattr(logits, "logits", logits)
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def whole(value):
    if isinstance(value, dict):
        return {key: whole(inner) for key, inner in value.items()}
    if hasattr(value, "local_shards"):
        out = torch.empty(value.size()) if dist.get_rank() == 0 else None
        value.gather(0, out)
        return out
    value = value.full_tensor() if hasattr(value, "full_tensor") else value
    return value.detach().clone() if torch.is_tensor(value) else value


class WatchedReader(dcp.FileSystemReader):
    def read_data(self, plan, planner):
        self.asked = [
            (i.storage_index.fqn, self.storage_data[i.storage_index].length) for i in plan.items
        ]
        return super().read_data(plan, planner)


def rank_file(path, kind):
    return f"{path}/{kind}_world_size_{dist.get_world_size()}_rank_{dist.get_rank()}.pt"


def dcp_state(model, optimizer, step):
    return dict(zip(("model", "optim"), get_state_dict(model, optimizer)), step=step)


def save(model, optimizer, path, rank_files):
    if not rank_files:
        return dcp.save(dcp_state(model, optimizer, 1000), checkpoint_id=path)
    os.makedirs(path, exist_ok=True)
    write_flat_params(model, f"{path}-flat-{dist.get_rank()}.json")
    torch.save(model.state_dict(), rank_file(path, "model"))
    torch.save(optimizer.state_dict(), rank_file(path, "optim"))
    torch.save({"rng": torch.get_rng_state()[:16].clone()}, rank_file(path, "extra_state"))


def load(model, optimizer, path, rank_files):
    """Returns what each rank asked DCP's reader for."""
    if rank_files:
        model.load_state_dict(torch.load(rank_file(path, "model"), weights_only=False))
        optimizer.load_state_dict(torch.load(rank_file(path, "optim"), weights_only=False))
        return torch.load(rank_file(path, "extra_state"))["rng"].numel()
    state, reader = dcp_state(model, optimizer, 0), WatchedReader(path)
    dcp.load(state, storage_reader=reader)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optim"]
    )
    asked = [None] * dist.get_world_size()
    dist.all_gather_object(asked, reader.asked)
    return asked


def job(
    path, result, mesh, resume, style="fsdp", rank_files=False, layers=2, pretrained=None, lr=None
):
    model = build(style, mesh, layers, pretrained)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4 if pretrained else 1e-2)
    seen = {}
    if resume:
        seen["asked"] = load(model, optimizer, path, rank_files)
    else:
        train(model, optimizer, range(3))
        save(model, optimizer, path, rank_files)
    if lr is not None:
        optimizer.param_groups[0]["lr"] = lr
    seen["state"] = whole({"model": model.state_dict()})
    if style != "fsdp1":
        seen["state"]["optim"] = whole(optimizer.state_dict()["state"])
    seen["losses"] = train(model, optimizer, range(3, 6))
    if dist.get_rank() == 0:
        torch.save(seen, result)


def run_rank(rank, world, meeting, arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", init_method=f"file://{meeting}/store", rank=rank, world_size=world
    )
    job(**arguments)
    dist.barrier()
    os._exit(0)


def launch(arguments):
    world = torch.Size(arguments["mesh"]).numel()
    with tempfile.TemporaryDirectory() as meeting:
        fork = multiprocessing.get_context("fork")
        ranks = [
            fork.Process(target=run_rank, args=(r, world, meeting, arguments)) for r in range(world)
        ]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
    return all(rank.exitcode == 0 for rank in ranks)


if __name__ == "__main__":
    sys.exit(0 if all(launch(arguments) for arguments in json.loads(sys.argv[1])) else 1)
