"""Real Megatron saves its legacy files on CPU ranks: megatron_pieces_job.py FOLDER...

Each FOLDER has base/config.json, and job.json with the number of "ranks" and further "flags". It
gets the run FOLDER/run with random weights, and logits.pt with Megatron's logits for TOKENS.
"""

import json
import os
import sys
import zlib
from pathlib import Path

import torch
from forked_ranks import on_ranks
from megatron.core import parallel_state, utils
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import multi_latent_attention
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.training import checkpointing
from megatron.training.models.gpt import GPTModelBuilder
from megatron_job import OnTheCpu, flags_for, initialize_megatron, pretend_to_have_a_gpu

TOKENS = torch.arange(32).view(2, 16)
FLAGS = """--seq-length 16 --micro-batch-size 2 --train-iters 10 --lr 1e-4 --no-save-optim
    --ckpt-format torch --make-vocab-size-divisible-by 8"""


def fill_at_random(model, chunk):
    """Gives the ranks the same values for just the tensors of which they hold copies."""
    for name, weight in model.named_parameters():
        place = [name, chunk, parallel_state.get_pipeline_model_parallel_rank()]
        if model.share_embeddings_and_output_weights and name.startswith(("embed", "output")):
            place = []
        if ".experts." in name:
            place.append(parallel_state.get_expert_model_parallel_rank())
            is_cut = not name.endswith("linear_fc2.bias")
            place.append(is_cut and parallel_state.get_expert_tensor_parallel_rank())
        elif weight.tensor_model_parallel:
            place.append(parallel_state.get_tensor_model_parallel_rank())
        generator = torch.Generator().manual_seed(zlib.crc32(repr(place).encode()))
        weight.normal_(std=0.5, generator=generator)


def logits_of(chunks):
    """The logits on the last stage, and nothing on the others."""

    def forward(_, gpt):
        positions = torch.arange(TOKENS.shape[1]).expand_as(TOKENS)
        output = gpt(TOKENS, positions, None, runtime_gather_output=True)
        return output, lambda logits, non_loss_data: logits

    return get_forward_backward_func()(
        forward_step_func=forward,
        data_iterator=[None] * len(chunks),
        model=chunks,
        num_microbatches=parallel_state.get_pipeline_model_parallel_world_size(),
        seq_length=TOKENS.shape[1],
        micro_batch_size=TOKENS.shape[0],
        forward_only=True,
        collect_non_loss_data=True,
    )


def with_listed_sizes(all_to_all):
    """Megatron turns the sizes of the splits into numbers only when it fetches them from a GPU."""

    def call(output, source, **options):
        for name in ("output_split_sizes", "input_split_sizes"):
            if options.get(name) is not None:
                options[name] = [int(size) for size in options[name]]
        return all_to_all(output, source, **options)

    return call


def without_head_sizes(build):
    """Latent attention gives its head sizes to the local attention, which reads the config's."""
    return lambda self, k_channels=None, v_channels=None, **options: build(self, **options)


def save(folder, flags):
    config = json.loads((folder / "base/config.json").read_text())
    flags = [*flags_for(config), *FLAGS.split(), f"--save={folder / 'run'}", *flags]
    if "--multi-latent-attention" in flags:
        flags.remove("--group-query-attention")
    with OnTheCpu(), torch.no_grad():
        settings = initialize_megatron(flags)
        groups = ProcessGroupCollection.use_mpu_process_groups()
        built = GPTModelBuilder(settings.model).build_distributed_models(
            groups, wrap_with_ddp=False
        )
        chunks = [utils.unwrap_model(model).eval() for model in built]
        for chunk, model in enumerate(chunks):
            fill_at_random(model, chunk)
        checkpointing.save_checkpoint(10, chunks, None, None, 0)
        logits = logits_of(chunks)
    if torch.distributed.get_rank() == torch.distributed.get_world_size() - 1:
        torch.save(logits[0][..., : config["vocab_size"]].clone(), folder / "logits.pt")


if __name__ == "__main__":
    os.environ.update(CUDA_DEVICE_MAX_CONNECTIONS="1")
    torch.compiler.set_stance("force_eager")  # compiling would look for the GPU
    pretend_to_have_a_gpu()
    torch.distributed.all_to_all_single = with_listed_sizes(torch.distributed.all_to_all_single)
    DotProductAttention.__init__ = without_head_sizes(DotProductAttention.__init__)
    multi_latent_attention.QuantizedTensor = ()  # It is None without Transformer Engine.
    for path in map(Path, sys.argv[1:]):
        job = json.loads((path / "job.json").read_text())
        on_ranks(job["ranks"], save, path, job["flags"].split())
