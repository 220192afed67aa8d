"""A small run of transformers' Trainer. As a program, it kills itself during its third save:

python killed_trainer.py RUN MOMENT
"""

import os
import signal
import sys
from pathlib import Path

import torch
import transformers

STEPS = 8
SAVE_EVERY = 2
LAST_WHOLE_STEP = "checkpoint-4"
KILLED_STEP = "checkpoint-6"


def make_trainer(run):
    transformers.set_seed(0)
    config = transformers.GPT2Config(
        vocab_size=32, n_positions=8, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    samples = [{"input_ids": row, "labels": row} for row in torch.randint(32, (32, 8))]
    arguments = transformers.TrainingArguments(
        output_dir=str(run),
        max_steps=STEPS,
        save_steps=SAVE_EVERY,
        per_device_train_batch_size=2,
        learning_rate=0.01,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    model = transformers.GPT2LMHeadModel(config)
    return transformers.Trainer(model=model, args=arguments, train_dataset=samples)


def die_while_saving(moment):
    """Trainer writes the weights, optimizer.pt, scheduler.pt, rng_state.pth and then its state."""
    real_save = torch.save

    def die():
        os.kill(os.getpid(), signal.SIGKILL)

    def save(value, path, **options):
        name = Path(path).name if Path(path).parent.name == KILLED_STEP else None
        if (name, moment) == ("optimizer.pt", "before-optimizer"):
            die()
        real_save(value, path, **options)
        if (name, moment) == ("optimizer.pt", "inside-optimizer"):
            # torch.save only appends, so this is the file as it stood halfway.
            os.truncate(path, os.path.getsize(path) // 2)
            die()
        if (name, moment) == ("rng_state.pth", "before-state"):
            die()

    torch.save = save


if __name__ == "__main__":
    die_while_saving(sys.argv[2])
    make_trainer(sys.argv[1]).train()
