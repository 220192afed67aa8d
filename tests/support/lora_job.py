"""Two steps of LoRA on two ranks: lora_job.py MODEL FOLDER STRATEGY...

It trains on FOLDER/tokens.pt. Each job saves its state and its adapter's config in
FOLDER/STRATEGY/step, and PEFT saves the adapter, gathered from the ranks, in FOLDER/STRATEGY/adapter.
"""

import sys
from pathlib import Path

import zero_engine  # it sets the environment that DeepSpeed reads on import

# isort: split
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from forked_ranks import on_ranks
from peft import LoraConfig, get_peft_model
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import LlamaForCausalLM

WORLD = 2
STEPS = 2


def trained_weights(model):
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def new_optimizer(model):
    return torch.optim.AdamW(trained_weights(model).values(), 1e-3)


def under_fsdp2(model, tokens, step):
    mesh = init_device_mesh("cpu", (WORLD,))
    for module in (*model.get_base_model().model.layers, model):
        fully_shard(module, mesh=mesh)
    optimizer = new_optimizer(model)
    for _ in range(STEPS):
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    state = dict(zip(("model", "optim"), get_state_dict(model, optimizer)))
    dcp.save({"app": state}, checkpoint_id=step)
    return {name: weight.full_tensor() for name, weight in trained_weights(model).items()}


def under_zero3(model, tokens, step):
    config = {
        "train_batch_size": WORLD,
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": {"stage": 3, "reduce_bucket_size": 10**6},
    }
    optimizer = new_optimizer(model)
    engine = zero_engine.deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    for _ in range(STEPS):
        engine.backward(engine(tokens, labels=tokens).loss)
        engine.step()
    # The Trainer too leaves the base out of a PEFT model's checkpoint.
    engine.save_checkpoint(step.parent, step.name, exclude_frozen_parameters=True)
    gather = zero_engine.safe_get_full_fp32_param
    return {name: gather(weight) for name, weight in trained_weights(model).items()}


def train(pretrained, folder, strategy):
    torch.manual_seed(0)
    config = LoraConfig(r=8, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    model = get_peft_model(
        LlamaForCausalLM.from_pretrained(pretrained, dtype=torch.float32), config
    )
    job = {"fsdp2": under_fsdp2, "zero3": under_zero3}[strategy]
    trained = job(model, torch.load(folder / "tokens.pt"), folder / strategy / "step")
    if dist.get_rank() == 0:
        model.peft_config["default"].save_pretrained(folder / strategy / "step")
        gathered = {name: weight.detach().clone() for name, weight in trained.items()}
        model.save_pretrained(folder / strategy / "adapter", state_dict=gathered)


if __name__ == "__main__":
    pretrained, folder, *strategies = sys.argv[1:]
    for name in strategies:
        on_ranks(WORLD, train, pretrained, Path(folder), name)
