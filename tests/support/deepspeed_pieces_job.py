"""Real DeepSpeed saves a model under AutoTP, on CPU ranks: deepspeed_pieces_job.py FOLDER...

Each FOLDER has the transformers model base, and job.json with the number of "ranks", the ZeRO
"stage" and AutoTP's "preset". It gets the run FOLDER/run, with the weights of the base.
"""

import os

os.environ |= {"DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1", "TORCHDYNAMO_DISABLE": "1"}

import importlib
import json
import sys
from pathlib import Path

import deepspeed
import torch
from forked_ranks import on_ranks
from transformers import AutoModelForCausalLM

# DeepSpeed would compile an all-reduce over shared memory. Without it, it uses gloo's.
importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None


def save(folder, job):
    deepspeed.init_distributed("gloo")
    model = AutoModelForCausalLM.from_pretrained(folder / "base")
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "tensor_parallel": {"autotp_size": job["ranks"], "preset_model": job["preset"]},
        "zero_optimization": {"stage": job["stage"], "reduce_bucket_size": 1000},
    }
    optimizer = torch.optim.AdamW(model.parameters())
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    engine.save_checkpoint(folder / "run")


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:]):
        settings = json.loads((path / "job.json").read_text())
        on_ranks(settings["ranks"], save, path, settings)
