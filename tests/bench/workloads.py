"""The benchmark's checkpoints, which PyTorch writes, and PyTorch's side of each job.

workloads.py make NAME PATH | workloads.py JOB SRC OUT [ARG...]; a job prints its seconds.
"""

import os
import pickle
import sys
import time
import warnings
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch.distributed.checkpoint._extension import ZStandard
from torch.distributed.checkpoint.default_planner import _validate_global_plan
from torch.distributed.checkpoint.filesystem import _StorageInfo

sys.path.append(str(Path(__file__).resolve().parents[1] / "support"))
import bucket_files  # noqa: E402
import checkpoints  # noqa: E402
import key_workloads  # noqa: E402
import lora_workloads  # noqa: E402
import model_workloads  # noqa: E402
import released_workloads  # noqa: E402
import training_workloads  # noqa: E402
import zero_files  # noqa: E402


def llama_shapes(layers, vocabulary):
    width, hidden = 2048, 5632
    block = {"wq": (width, width), "wk": (256, width), "wv": (256, width), "wo": (width, width)}
    block |= {
        "w1": (hidden, width),
        "w2": (width, hidden),
        "w3": (hidden, width),
        "n1": (width,),
        "n2": (width,),
    }
    shapes = {f"layers.{n}.{name}": shape for n in range(layers) for name, shape in block.items()}
    shapes |= {"embedding": (vocabulary, width), "norm": (width,), "output": (vocabulary, width)}
    return {name: torch.Size(shape) for name, shape in shapes.items()}


def noise_for(shapes):
    """Enough numbers for the largest tensor. The others are views of its start."""
    return torch.randn(max(shape.numel() for shape in shapes.values())) * 0.02


def llama_state():
    """2.0 GiB of bfloat16 weights and float32 Adam moments."""
    shapes = llama_shapes(4, vocabulary=8000)
    noise = noise_for(shapes)
    pools = {"model.{}": noise.bfloat16(), "optim.{}.exp_avg": noise, "optim.{}.exp_avg_sq": noise}
    return {
        key.format(name): pool[: shape.numel()].view(shape)
        for name, shape in shapes.items()
        for key, pool in pools.items()
    }


def zero_3(path, shapes):
    """Master weights and Adam's moments in float32, as 8 ranks save them under ZeRO-3."""
    noise, matrices, vectors = noise_for(shapes), [], []
    for name, shape in shapes.items():
        values = noise[: shape.numel()].view(shape)
        parameter = zero_files.Parameter(name, values, {"exp_avg": values, "exp_avg_sq": values})
        (matrices if len(shape) == 2 else vectors).append(parameter)
    zero_files.Layout(zero_files.Training({"stage": 3}, [matrices, vectors]), 8).write(path)


def buckets(path):
    """2.0 GiB that Megatron would save by default, at TP 2, PP 2 and DP 2."""
    model = bucket_files.Model(2048, 2560, 5632, vocabulary=5120, has_engine=True)
    job = bucket_files.Job(model, stages=(2, 1), tp=2, pp=2, dp=2, bucket_size=40_000_000)
    bucket_files.write(path, job, bucket_files.random_state(job))


def buckets_of_70b(path):
    """The shapes of Llama 3 70B on 512 ranks, over data files that are holes."""
    model = bucket_files.Model(8192, 10_240, 28_672, vocabulary=128_256, has_engine=True)
    job = bucket_files.Job(model, stages=(4,) * 20, tp=8, pp=4, dp=16, bucket_size=40_000_000)
    bucket_files.write(path, job, state=None)


def index_only(path):
    """1,000 tensors on 1,024 ranks, over data files that are holes."""
    tensors = {f"layers.{n}.weight": torch.empty(8192, 4096, device="meta") for n in range(1000)}
    plans, index = checkpoints.plan(tensors, 1024, 0)
    length, index.storage_data = 132_649, {}
    path.mkdir()
    for rank, plan in enumerate(plans):
        file = path / f"__{rank}_0.distcp"
        name = file.name
        for n, item in enumerate(plan.items):
            index.storage_data[item.index] = _StorageInfo(name, n * length, length)
        file.touch()
        os.truncate(file, len(plan.items) * length)
    (path / ".metadata").write_bytes(pickle.dumps(index))


def thousand(path):
    """One torch.save file of 1,000 tensors, each too large to come along with its neighbour."""
    path.mkdir()
    torch.save({f"w{n}": torch.rand(2**16 + n) for n in range(1000)}, path / "model.pt")


def turned(path):
    """1 GiB of bfloat16 matrices that are stored transposed."""
    path.mkdir()
    matrix = torch.randn(4096, 8192).bfloat16()
    torch.save({f"w{n}": matrix.clone().t() for n in range(16)}, path / "model.pt")


def awkward(path, **options):
    """Three tensors of 256 MiB, each in one chunk."""
    noise = torch.rand(2**26)
    tensors = {
        "row": noise.view(1, -1),
        "experts": noise.view(8, 2048, -1),
        "transposed": noise.view(8192, -1).t(),
    }
    checkpoints.save(tensors, path, 1, **options)


MAKERS = {
    "llama": lambda path: checkpoints.save(llama_state(), path, 8),
    "many": lambda path: checkpoints.save(
        {f"w{n}": torch.rand(1024, 512) for n in range(200)}, path, 256
    ),
    "zero3": lambda path: zero_3(path, llama_shapes(3, vocabulary=11_440)),  # 2.0 GiB
    "megatron": model_workloads.qwen_for_megatron,
    "deepseek": model_workloads.deepseek_for_megatron,
    "deepseek-fp8": model_workloads.deepseek_as_released,
    "buckets": buckets,
    "buckets-70b": buckets_of_70b,
    "lora": lora_workloads.base_and_adapter,
    "wide": index_only,
    "llama-columns": lambda path: checkpoints.save(llama_state(), path, 6, 1),
    "thousand": thousand,
    "turned": turned,
    "keys": lambda path: key_workloads.many_keys(path, 6000),
    "keys10": lambda path: key_workloads.many_keys(path, 60_000),
    "hub": lambda path: key_workloads.hub(path, 100),
    "hub10": lambda path: key_workloads.hub(path, 1000),
    "rules": lambda path: key_workloads.exact_rules(path, 10),
    "rules10": lambda path: key_workloads.exact_rules(path, 100),
    "awkward": awkward,
    "awkward-zstd": lambda path: awkward(path, _extensions=[ZStandard()]),
    "trained": training_workloads.trained,
    "trained-further": lambda path: training_workloads.trained(path, factor=1.01),
    "loose-optimizer": training_workloads.loose_optimizer,
    "rank-files": training_workloads.rank_files,
    "llama-8b": training_workloads.hollow_llama,
    "long-run": training_workloads.long_run,
    "tiny-files": lambda path: checkpoints.save(
        {name: torch.rand(1024, 8) for name in "abcd"}, path, 1024
    ),
    "llama-bfloat16": released_workloads.llama_in_bfloat16,
    "llama-fp8": released_workloads.llama_in_fp8,
    "gpt-oss-mxfp4": released_workloads.gpt_oss_in_mxfp4,
    "deflated": released_workloads.deflated,
}


def export(tensors, out):
    save_file(tensors, out)
    os.fsync(os.open(out, os.O_RDONLY))


def each_tensor(work):
    return lambda source, out: [work(tensor) for tensor in checkpoints.load(source).values()]


def compare(source, out, other):
    second = checkpoints.load(Path(other))
    assert all(torch.equal(tensor, second[key]) for key, tensor in checkpoints.load(source).items())


def average(source, out, *others):
    first = checkpoints.load(source)
    sums = {key: tensor.float() for key, tensor in first.items()}
    for other in others:
        for key, tensor in checkpoints.load(Path(other)).items():
            sums[key] += tensor
    means = {key: total.div_(1 + len(others)).to(first[key].dtype) for key, total in sums.items()}
    checkpoints.save(means, out, 8)


PEERS = {
    "reshard": lambda source, out, dim, world: checkpoints.save(
        checkpoints.load(source), out, int(world), int(dim)
    ),
    "export": lambda source, out: export(checkpoints.load(source), out),
    "cast": lambda source, out: export(
        {key: t.bfloat16() for key, t in checkpoints.load(source).items()}, out
    ),
    "straighten": lambda source, out: export(
        {key: t.contiguous() for key, t in torch.load(source / "model.pt", mmap=True).items()}, out
    ),
    "finite": each_tensor(lambda tensor: tensor.isfinite().all()),
    "stats": each_tensor(lambda t: (t.aminmax(), torch.std_mean(t), t.count_nonzero())),
    "compare": compare,
    "average": average,
    "resave": key_workloads.resave,
    "shapes": key_workloads.list_shapes,
    "model": model_workloads.export_qwen,
    "merge": lora_workloads.merge_with_peft,
    "read": lambda source, out: checkpoints.load(source),
    "index": lambda source, out: checkpoints.read_index(source),
    "overlap": lambda source, out: _validate_global_plan(
        [None, None], checkpoints.read_index(source)
    ),
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    job, first, second, *rest = sys.argv[1:]
    if job == "merge":
        lora_workloads.import_libraries()
    started = time.perf_counter()
    kept = (
        MAKERS[first](Path(second))
        if job == "make"
        else PEERS[job](Path(first), Path(second), *rest)
    )
    print(time.perf_counter() - started, flush=True)
    os._exit(0)  # freeing `kept` is no part of the job
