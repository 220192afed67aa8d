"""One step of a transformers model under FSDP2 on two ranks: fine_tune.py MODEL CHECKPOINT RESULT

It trains on the tokens in RESULT.tokens, and RESULT gets the logits for them after the step.
"""

import multiprocessing
import os
import sys
import tempfile

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM

WORLD = 2


def run_rank(rank, meeting, pretrained, checkpoint, result):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{meeting}/store", rank=rank, world_size=WORLD)
    model = AutoModelForCausalLM.from_pretrained(pretrained, dtype=torch.float32)
    mesh = init_device_mesh("cpu", (WORLD,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)

    tokens, optimizer = torch.load(f"{result}.tokens"), torch.optim.AdamW(model.parameters(), 1e-4)
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    state = dict(zip(("model", "optim"), get_state_dict(model, optimizer)))
    dcp.save({"app": state}, checkpoint_id=checkpoint)
    with torch.no_grad():
        logits = model.eval()(tokens).logits
    if rank == 0:
        torch.save(logits, result)
    dist.barrier()
    os._exit(0)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as meeting:
        fork = multiprocessing.get_context("fork")
        ranks = [
            fork.Process(target=run_rank, args=(rank, meeting, *sys.argv[1:]))
            for rank in range(WORLD)
        ]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
    sys.exit(any(process.exitcode for process in ranks))
