"""The jobs of Megatron whose default optimizer checkpoints are in fixtures/optimizer."""

from dataclasses import dataclass

import torch
import torch.distributed.checkpoint as dcp
from checkpoints import describe
from harness import run_script

LLAMA = "--normalization RMSNorm --position-embedding-type rope --swiglu --disable-bias-linear"
UNTIED = "--untie-embeddings-and-output-weights"
SMALL = "--hidden-size 12 --num-attention-heads 2 --ffn-hidden-size 20"
EXPERTS = """--num-experts 4 --moe-ffn-hidden-size 6 --moe-token-dispatcher-type alltoall
    --moe-router-load-balancing-type none"""
# With its check of the shards, Megatron fails to pass the loss scale between ranks.
FLOAT16 = """--fp16 --initial-loss-scale 64 --loss-scale-window 2
    --no-ckpt-load-validate-sharding-integrity"""
BUCKETS = "--overlap-grad-reduce --ddp-bucket-size 600"


@dataclass(frozen=True)
class Parallel:
    ranks: int
    tp: int = 1
    pp: int = 1
    ep: int = 1
    more: str = ""

    def __str__(self):
        return f"{self.ranks}-tp{self.tp}-pp{self.pp}-ep{self.ep}"


@dataclass(frozen=True)
class Case:
    model: str
    saved: Parallel

    def run(self, folder, parallel):
        sizes = {"tensor": parallel.tp, "pipeline": parallel.pp, "expert": parallel.ep}
        flags = [f"--{axis}-model-parallel-size={size}" for axis, size in sizes.items()]
        flags += [*self.model.split(), *parallel.more.split()]
        run_script("megatron_parallel_job.py", folder, parallel.ranks, *flags)


CASES = {
    "gated-tp2-dp2": Case(
        f"--num-layers 2 {SMALL} {LLAMA} {UNTIED} --qk-layernorm --bf16",
        Parallel(4, tp=2, more=BUCKETS),
    ),
    "float32-tp2-pp2": Case(
        f"--num-layers 3 {SMALL} {LLAMA} --verify-integrity",
        Parallel(4, tp=2, pp=2, more="--decoder-first-pipeline-num-layers 1"),
    ),
    # The second of its four stages is empty.
    "float16-virtual-pp2": Case(
        f"--num-layers 4 {SMALL} {FLOAT16}",
        Parallel(2, pp=2, more="--pipeline-model-parallel-layout Et||t*2|tL"),
    ),
    "experts-ep2-pp2": Case(
        f"--num-layers 2 {SMALL} {LLAMA} {UNTIED} {EXPERTS} --bf16",
        Parallel(4, pp=2, ep=2),
    ),
    "experts-dp3": Case(
        f"""--num-layers 2 {SMALL} {LLAMA} {UNTIED} {EXPERTS} --bf16 --moe-layer-freq [0,1]
        --moe-shared-expert-intermediate-size 8 --moe-shared-expert-gate""",
        Parallel(3),
    ),
}


# The job saves while each rank has the new values of only its own slice of the weights.
UNGATHERED = Case(
    f"--num-layers 4 {SMALL} {LLAMA} {UNTIED} --bf16",
    Parallel(2, more="--overlap-grad-reduce --overlap-param-gather"),
)


def tensors_in(run):
    """The dtype, shape and digest of each tensor of a run's only step, as PyTorch loads it."""
    [step] = run.glob("iter_*")
    index = dcp.FileSystemReader(step).read_metadata().state_dict_metadata
    tensors = {
        key: torch.empty(entry.size, dtype=entry.properties.dtype)
        for key, entry in sorted(index.items())
        if hasattr(entry, "size")
    }
    dcp.load(tensors, checkpoint_id=step, no_dist=True)
    return {key: describe(tensor) for key, tensor in tensors.items()}
