"""transformers' Trainer on CPU ranks: transformers_trainer.py FOLDER WORLD_SIZE STRATEGY...

Each strategy's job has the run FOLDER/STRATEGY/run. The job resumes if transformers finds a step
there, and else starts from random weights. FOLDER/STRATEGY/record.pt gets the step at which it
started, its state at the saved step, and the losses after that step.
"""

import sys
from pathlib import Path

import zero_engine  # it sets the environment that DeepSpeed reads on import

# isort: split
import torch
import torch.distributed as dist
from accelerate import DistributedType, PartialState
from forked_ranks import on_ranks
from torch.distributed.tensor import DTensor
from transformers import (
    LlamaConfig,
    LlamaForCausalLM,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)
from transformers.trainer_utils import get_last_checkpoint

BATCH = 12
SAVED_STEP = 3
LAST_STEP = 5


def zero_options(stage):
    automatic = ["train_batch_size", "train_micro_batch_size_per_gpu", "gradient_clipping"]
    zero = {"stage": stage, "reduce_bucket_size": 500, "allgather_bucket_size": 500}
    zero["stage3_gather_16bit_weights_on_model_save"] = stage == 3
    return {"deepspeed": dict.fromkeys(automatic, "auto") | {"zero_optimization": zero}}


FSDP_CONFIG = {"version": 2, "state_dict_type": "SHARDED_STATE_DICT"}
# accelerate takes each CPU rank under DeepSpeed for a whole job, and uses FSDP only on GPUs. So each
# strategy names the kind of job that accelerate is to assume, beside its TrainingArguments.
STRATEGIES = {
    "zero2": (DistributedType.DEEPSPEED, zero_options(2)),
    "zero3": (DistributedType.DEEPSPEED, zero_options(3)),
    "fsdp": (DistributedType.MULTI_GPU, {"fsdp": True, "fsdp_config": FSDP_CONFIG}),
    "ddp": (DistributedType.MULTI_CPU, {}),
}


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


def live_state(trainer):
    if trainer.is_deepspeed_enabled:
        tensors = zero_engine.live_tensors(trainer.model_wrapped)
        states = trainer.model_wrapped.optimizer.optimizer.state
    else:
        tensors, states = {}, trainer.optimizer.state
        for name, weight in trainer.model.named_parameters():
            tensors[f"model.{name}"] = whole(weight)
            for moment in ("exp_avg", "exp_avg_sq"):
                tensors[f"optim.state.{name}.{moment}"] = whole(states[weight][moment])
    counters = {
        "optimizer_steps": {int(state["step"]) for state in states.values()},
        "lr_scheduler": trainer.lr_scheduler.state_dict(),
    }
    return {"tensors": tensors, "counters": counters}


class Recorder(TrainerCallback):
    """Keeps the first step, and what the job holds as the step after the saved one begins."""

    def __init__(self, trainer):
        self.trainer = trainer
        self.record = {}

    def on_step_begin(self, args, state, control, **others):
        self.record.setdefault("first_step", state.global_step)
        if state.global_step == SAVED_STEP:
            self.record |= live_state(self.trainer)

    def on_step_end(self, args, state, control, **others):
        # The Trainer would save its last step too, and the run would then end with that one.
        control.should_save = state.global_step == SAVED_STEP


def make_trainer(run, strategy):
    kind_of_job, options = STRATEGIES[strategy]
    PartialState(cpu=True).distributed_type = kind_of_job
    arguments = TrainingArguments(
        output_dir=str(run),
        max_steps=LAST_STEP,
        logging_steps=1,
        per_device_train_batch_size=BATCH // dist.get_world_size(),
        learning_rate=0.02,
        weight_decay=0.1,
        optim="adamw_torch",
        report_to=[],
        disable_tqdm=True,
        accelerator_config={"use_configured_state": True},
        **options,
    )
    torch.manual_seed(0)
    samples = [{"input_ids": row, "labels": row} for row in torch.randint(11, (8 * BATCH, 6))]
    # Each world size has other first weights, so a weight that was not loaded shows.
    torch.manual_seed(dist.get_world_size())
    sizes = {"vocab_size": 11, "hidden_size": 8, "intermediate_size": 7}
    config = LlamaConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    return Trainer(LlamaForCausalLM(config), arguments, train_dataset=samples)


def train(folder, strategy):
    run = folder / "run"
    trainer = make_trainer(run, strategy)
    recorder = Recorder(trainer)
    trainer.add_callback(recorder)
    run.mkdir(parents=True, exist_ok=True)
    trainer.train(resume_from_checkpoint=get_last_checkpoint(run))
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    if dist.get_rank() == 0:
        torch.save(recorder.record | {"losses": losses[SAVED_STEP:]}, folder / "record.pt")


if __name__ == "__main__":
    root, world_size, *strategies = sys.argv[1:]
    for name in strategies:
        on_ranks(int(world_size), train, Path(root, name), name)
