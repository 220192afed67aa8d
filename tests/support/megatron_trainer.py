"""Real Megatron trains on CPU ranks: megatron_trainer.py FOLDER WORLD_SIZE OPTIMIZER...

Each optimizer's job has the run FOLDER/OPTIMIZER/run. As under pretrain_gpt.py, the job resumes if
Megatron finds a step there, and else starts from random weights. FOLDER/OPTIMIZER/record.pt gets the
step at which it started, its state at the saved step, and the losses after that step.
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from forked_ranks import from_all_ranks, on_ranks
from megatron.core import utils
from megatron.core.distributed import finalize_model_grads
from megatron.core.enums import ModelType
from megatron.core.optimizer import DistributedOptimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.rerun_state_machine import RerunDataIterator
from megatron.training import checkpointing, global_vars, training
from megatron_job import OnTheCpu, initialize_megatron, pretend_to_have_a_gpu

BATCH = 12
MICRO_BATCH = 2
SEQUENCE = 8
TOKENS = 31
SAVED_STEP = 3
LAST_STEP = 5
FLAGS = f"""--num-layers 2 --hidden-size 16 --num-attention-heads 2 --vocab-size {TOKENS}
    --seq-length {SEQUENCE} --max-position-embeddings {SEQUENCE} --hidden-dropout 0
    --attention-dropout 0 --micro-batch-size {MICRO_BATCH} --global-batch-size {BATCH}
    --train-iters {LAST_STEP} --lr 0.02 --lr-decay-style linear"""
OPTIMIZERS = {
    "replicated": "",
    "dp_reshardable": "--use-distributed-optimizer",
    "fully_reshardable": "--use-distributed-optimizer --dist-ckpt-optim-fully-reshardable",
}


def micro_batches(step):
    """This rank's share of a batch that is the same at every world size."""
    generator = torch.Generator().manual_seed(step)
    batch = torch.randint(TOKENS, (BATCH, SEQUENCE), generator=generator)
    return iter(batch.chunk(dist.get_world_size())[dist.get_rank()].split(MICRO_BATCH))


def train_one_step(model, optimizer, scheduler):
    """Returns the loss over the whole batch."""
    state = global_vars.get_train_state()
    losses = []

    def mean_loss(token_losses):
        losses.append(token_losses.mean().item())
        return token_losses.mean(), {}

    def forward(batches, gpt):
        tokens = next(batches)
        positions = torch.arange(SEQUENCE).expand_as(tokens)
        return gpt(tokens, positions, None, labels=(tokens + 3) % TOKENS), mean_loss

    config = utils.get_model_config(model[0])
    config.finalize_model_grads_func = finalize_model_grads
    batches = RerunDataIterator(micro_batches(state.iteration))
    schedule = get_forward_backward_func()
    training.train_step(
        forward, batches, model, optimizer, scheduler, config, schedule, state.iteration
    )
    state.iteration += 1
    state.consumed_train_samples += BATCH
    return torch.tensor(from_all_ranks(losses)).mean().item()


def moments_of(optimizer, weight):
    """Adam's moments of a whole weight. A distributed optimizer has a slice on each rank."""
    names = ("exp_avg", "exp_avg_sq")
    if not isinstance(optimizer, DistributedOptimizer):
        return {name: optimizer.state[weight][name].clone() for name in names}
    own = {}
    if weight in optimizer.model_param_group_index_map:
        group, position = optimizer.model_param_group_index_map[weight]
        state = optimizer.state[optimizer.param_groups[group]["params"][position]]
        own = {name: state[name].clone() for name in names}
    slices = [one for one in from_all_ranks(own) if one]
    return {name: torch.cat([one[name] for one in slices]).view_as(weight) for name in names}


def live_state(model, optimizer, scheduler):
    [adam] = optimizer.chained_optimizers
    tensors = {}
    for name, weight in utils.unwrap_model(model[0]).named_parameters():
        tensors[f"model.{name}"] = weight.detach().clone()
        for moment, value in moments_of(adam, weight).items():
            tensors[f"optim.state.{name}.{moment}"] = value
    counters = {
        "samples": global_vars.get_train_state().consumed_train_samples,
        "optimizer_steps": {int(state["step"]) for state in adam.state.values()},
        "lr_scheduler": scheduler.state_dict(),
    }
    return {"tensors": tensors, "counters": counters}


def with_initial_state(make_optimizer):
    """Without Apex, a distributed optimizer fails to load until PyTorch's Adam has a state."""

    def make(*arguments, **options):
        optimizer = make_optimizer(*arguments, **options)
        [adam] = optimizer.chained_optimizers
        if isinstance(adam, DistributedOptimizer):
            adam.init_state_fn(adam.optimizer)
            for state in adam.state.values():
                state["step"] = torch.tensor(0.0)
        return optimizer

    return make


def separate_step_counters(optimizer):
    """Without Apex, Megatron loads one counter for all weights, and each weight would advance it."""
    for state in optimizer.chained_optimizers[0].state.values():
        state["step"] = state["step"].clone()


def train(folder, optimizer_flags):
    run = folder / "run"
    # Each world size has other first weights, so a weight that was not loaded shows.
    seed = dist.get_world_size()
    flags = [*FLAGS.split(), *optimizer_flags.split(), f"--seed={seed}"]
    with OnTheCpu():
        settings = initialize_megatron([*flags, f"--load={run}", f"--save={run}"])
        model, optimizer, scheduler = training.setup_model_and_optimizer(
            ModelType.encoder_or_decoder,
            cfg_container=settings,
            pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
        )
        separate_step_counters(optimizer)
        first_step = global_vars.get_train_state().iteration
        if first_step == 0:
            for _ in range(SAVED_STEP):
                train_one_step(model, optimizer, scheduler)
            checkpointing.save_checkpoint(SAVED_STEP, model, optimizer, scheduler, 0)
        record = {"first_step": first_step} | live_state(model, optimizer, scheduler)
        later_steps = range(SAVED_STEP, LAST_STEP)
        record["losses"] = [train_one_step(model, optimizer, scheduler) for _ in later_steps]
    if dist.get_rank() == 0:
        torch.save(record, folder / "record.pt")


if __name__ == "__main__":
    root, world_size, *optimizer_names = sys.argv[1:]
    os.environ.update(CUDA_DEVICE_MAX_CONNECTIONS="1")
    torch.compiler.set_stance("force_eager")  # compiling would look for the GPU
    pretend_to_have_a_gpu()
    training.get_megatron_optimizer = with_initial_state(training.get_megatron_optimizer)
    for optimizer_name in optimizer_names:
        on_ranks(int(world_size), train, Path(root, optimizer_name), OPTIMIZERS[optimizer_name])
