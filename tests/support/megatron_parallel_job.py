"""Real Megatron trains under any parallelism, on CPU ranks: megatron_parallel_job.py FOLDER RANKS FLAG...

The job resumes from FOLDER/run if there is a step, and else trains and saves there as it does by
default. Either way it then saves its state as fully_reshardable in FOLDER/truth, and trains on.
FOLDER/record.json gets the step at which it started, its counters and its further losses.
"""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from forked_ranks import from_all_ranks, on_ranks
from megatron.core import mpu, utils
from megatron.core.distributed import finalize_model_grads
from megatron.core.enums import ModelType
from megatron.core.optimizer import DistributedOptimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.rerun_state_machine import RerunDataIterator
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.training import checkpointing, global_vars, training
from megatron_job import OnTheCpu, initialize_megatron, pretend_to_have_a_gpu

BATCH = 12
SEQUENCE = 8
TOKENS = 32
SAVED_STEP = 3
LAST_STEP = 5
FLAGS = f"""--use-distributed-optimizer --vocab-size {TOKENS} --make-vocab-size-divisible-by 4
    --seq-length {SEQUENCE} --max-position-embeddings {SEQUENCE} --hidden-dropout 0
    --attention-dropout 0 --no-bias-gelu-fusion --micro-batch-size 1 --global-batch-size {BATCH}
    --train-iters 9 --lr 0.02 --lr-decay-style linear --init-method-std 0.1 --no-save-rng"""


def do_without_fused_kernels():
    """Mends what Megatron takes for granted of a GPU and a fused Adam. No layout is changed."""
    save, load = DistributedOptimizer.state_dict, DistributedOptimizer.load_state_dict
    run_experts, exchange = MoELayer.forward, dist.all_to_all_single

    def save_with_a_state(optimizer):
        if not optimizer.optimizer.state:
            optimizer.init_state_fn(optimizer.optimizer)
            for state in optimizer.optimizer.state.values():
                state["step"] = torch.tensor(0.0)
        return save(optimizer)

    def load_a_counter_for_each(optimizer, saved):
        load(optimizer, saved)
        for state in optimizer.optimizer.state.values():
            state["step"] = state["step"].clone()

    def run_without_sequence_parallelism(layer, *arguments, **options):
        layer.training = False
        return run_experts(layer, *arguments, **options)

    def exchange_by_lists(*arguments, **options):
        lists = {name: one.tolist() for name, one in options.items() if torch.is_tensor(one)}
        return exchange(*arguments, **options | lists)

    DistributedOptimizer.state_dict = save_with_a_state
    DistributedOptimizer.load_state_dict = load_a_counter_for_each
    MoELayer.forward = run_without_sequence_parallelism
    dist.all_to_all_single = exchange_by_lists
    torch.Tensor.record_stream = lambda *_: None
    torch.cuda.FloatTensor, torch.cuda.default_stream = torch.FloatTensor, torch.cuda.current_stream
    training.report_memory = lambda *_, **__: None


def train_one_step(model, optimizer, scheduler):
    """Returns the loss over the whole batch, which is the same under any parallelism."""
    state = global_vars.get_train_state()
    generator = torch.Generator().manual_seed(state.iteration)
    batch = torch.randint(TOKENS, (BATCH, SEQUENCE), generator=generator)
    own = batch.chunk(mpu.get_data_parallel_world_size())[mpu.get_data_parallel_rank()]
    losses = []

    def mean_loss(token_losses):
        losses.append(token_losses.float().mean().item())
        return token_losses.float().mean(), {}

    def forward(rows, gpt):
        tokens = next(rows)
        positions = torch.arange(SEQUENCE).expand_as(tokens)
        return gpt(tokens, positions, None, labels=(tokens + 3) % TOKENS), mean_loss

    config = utils.get_model_config(model[0])
    rows = [RerunDataIterator(iter(own.split(1))) for _ in model]
    rows = rows if len(model) > 1 else rows[0]
    schedule = get_forward_backward_func()
    training.train_step(
        forward, rows, model, optimizer, scheduler, config, schedule, state.iteration
    )
    state.iteration += 1
    state.consumed_train_samples += BATCH
    return torch.tensor(sum(from_all_ranks(losses), [])).mean().item()


def save(settings, folder, by_parameter, *job):
    settings.checkpoint.save = str(folder)
    settings.checkpoint.dist_ckpt_optim_fully_reshardable = by_parameter
    # The padding of a bucket is whatever its memory held, and this mode makes that NaN.
    torch.use_deterministic_algorithms(True)
    checkpointing.save_checkpoint(SAVED_STEP, *job, 0)
    torch.use_deterministic_algorithms(False)


def counters_of(optimizer, scheduler):
    """What every rank has alike."""
    groups = [
        [group["step"], group["lr"]]
        for part in optimizer.chained_optimizers
        for group in part.state_dict()["optimizer"]["param_groups"]
    ]
    own = {
        "samples": global_vars.get_train_state().consumed_train_samples,
        "scheduler": scheduler.num_steps,
        "loss_scale": optimizer.get_loss_scale().item(),
        "step_and_rate": groups[0],
    }
    assert all(group == groups[0] for group in groups)
    assert all(other == own for other in from_all_ranks(own))
    return own


def train(folder, flags):
    # The saved settings then hold no path of this machine.
    os.chdir(folder)
    # A job that resumes starts from other weights, so one that was not loaded shows.
    seed = 2 if Path("run").exists() else 1
    with OnTheCpu():
        settings = initialize_megatron(
            [*FLAGS.split(), *flags, f"--seed={seed}", "--load=run", "--save=run"]
        )
        job = model, optimizer, scheduler = training.setup_model_and_optimizer(
            ModelType.encoder_or_decoder,
            cfg_container=settings,
            pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
        )
        config = utils.get_model_config(model[0])
        config.grad_scale_func = optimizer.scale_loss
        config.finalize_model_grads_func = finalize_model_grads
        if settings.ddp.overlap_grad_reduce:
            no_syncs = [stage.no_sync for stage in model]
            config.no_sync_func = no_syncs if len(model) > 1 else no_syncs[0]
        first_step = global_vars.get_train_state().iteration
        if first_step == 0:
            for _ in range(SAVED_STEP):
                train_one_step(*job)
            save(settings, "run", False, *job)
        save(settings, "truth", True, *job)
        record = {"first_step": first_step, "counters": counters_of(optimizer, scheduler)}
        record["losses"] = [train_one_step(*job) for _ in range(SAVED_STEP, LAST_STEP)]
    if dist.get_rank() == 0:
        Path("record.json").write_text(json.dumps(record))


if __name__ == "__main__":
    os.environ.update(CUDA_DEVICE_MAX_CONNECTIONS="1")
    torch.compiler.set_stance("force_eager")  # compiling would look for the GPU
    pretend_to_have_a_gpu()
    do_without_fused_kernels()
    Path(sys.argv[1]).mkdir(parents=True, exist_ok=True)
    on_ranks(int(sys.argv[2]), train, sys.argv[1], sys.argv[3:])
