"""A run of transformers' Trainer under DeepSpeed, on CPUs: zero_trainer.py RUN WORLD_SIZE [STEP]

It trains stages 2 and 3 in RUN/stage2 and RUN/stage3, from the start or from the step of that name.
Each folder gets a record.pt with the engine's state at the saved step, and the losses after it.
"""

import sys
from pathlib import Path

import zero_engine  # it sets the environment that DeepSpeed reads on import

# isort: split
import torch
from accelerate import DistributedType, PartialState
from transformers import (
    LlamaConfig,
    LlamaForCausalLM,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

BATCH = 12
SAVED_STEP = 3


class Recorder(TrainerCallback):
    """Keeps what the engine holds as the step after the saved one begins."""

    def __init__(self, trainer):
        self.trainer = trainer
        self.tensors = None

    def on_step_begin(self, args, state, control, **others):
        if state.global_step == SAVED_STEP:
            self.tensors = zero_engine.live_tensors(self.trainer.model_wrapped)


def make_trainer(run, stage, seed):
    # Left to itself, accelerate takes each CPU rank under DeepSpeed for a whole job.
    processes = PartialState(cpu=True)
    processes.distributed_type = DistributedType.DEEPSPEED
    automatic = ["train_batch_size", "train_micro_batch_size_per_gpu", "gradient_clipping"]
    zero = {"stage": stage, "reduce_bucket_size": 500, "allgather_bucket_size": 500}
    zero["stage3_gather_16bit_weights_on_model_save"] = stage == 3
    arguments = TrainingArguments(
        output_dir=str(run),
        max_steps=SAVED_STEP + 2,
        save_steps=SAVED_STEP,
        logging_steps=1,
        per_device_train_batch_size=BATCH // processes.num_processes,
        learning_rate=0.02,
        weight_decay=0.1,
        optim="adamw_torch",
        report_to=[],
        disable_tqdm=True,
        accelerator_config={"use_configured_state": True},
        deepspeed=dict.fromkeys(automatic, "auto") | {"zero_optimization": zero},
    )
    torch.manual_seed(0)
    samples = [{"input_ids": row, "labels": row} for row in torch.randint(11, (8 * BATCH, 6))]
    torch.manual_seed(seed)
    sizes = {"vocab_size": 11, "hidden_size": 8, "intermediate_size": 7}
    config = LlamaConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    return Trainer(LlamaForCausalLM(config), arguments, train_dataset=samples)


def train(run, stage, step):
    trainer = make_trainer(run, stage, seed=2 if step else 1)
    recorder = Recorder(trainer)
    trainer.add_callback(recorder)
    trainer.train(resume_from_checkpoint=str(run / step) if step else None)
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    if trainer.is_world_process_zero():
        torch.save({"tensors": recorder.tensors, "losses": losses[SAVED_STEP:]}, run / "record.pt")


if __name__ == "__main__":
    root, world = Path(sys.argv[1]), int(sys.argv[2])
    step_name = sys.argv[3] if len(sys.argv) > 3 else None
    for zero_stage in (2, 3):
        zero_engine.on_ranks(world, train, root / f"stage{zero_stage}", zero_stage, step_name)
