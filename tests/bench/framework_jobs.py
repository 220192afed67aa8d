"""Jobs on the checkpoints of PEFT, DeepSpeed and Megatron."""

import sys
from functools import partial

from harness import SHARDKIT
from measuring import CONVERT, COPY, COPY_TREE, RESHARD, TO_HF, beside, size_of, time_and_memory
from races import race


def merge(bench):
    """PEFT's side is its load, merge and save."""
    command = f"{SHARDKIT} convert {{src}}/adapter {{out}} -q --to hf --model {{src}}/base"
    copy = COPY.replace("{src}", "{src}/base")
    return race("lora", f"{command} --max-shard-size 300MB", "merge", copy, bench)


def zero(bench):
    source = bench.workload("zero3")
    tag = source / (source / "latest").read_text()
    size = size_of(tag)
    ours, copy, copy_by_two, wide = bench.in_turns(
        partial(bench.measure, f"{RESHARD} 6", source),
        partial(bench.measure, COPY_TREE, source),
        partial(bench.measure, COPY, tag),
        partial(bench.measure, f"{RESHARD} 4096", source),
    )
    lines = [
        f"{size / 2**30:.2f} GiB in {time_and_memory(ours)}, "
        f"reading {ours.bytes_read / size:.3f}x its bytes",
        f"  {beside('cp -r', copy, ours)}; {beside('two cp processes', copy_by_two, ours)}",
        f"  for 4,096 ranks {time_and_memory(wide)} ({wide.seconds / ours.seconds:.1f}x)",
    ]

    python = f"DS_ACCELERATOR=cpu {sys.executable}"
    tools = {
        "ds_to_universal": f"{python} -m deepspeed.checkpoint.ds_to_universal "
        f"--input_folder {tag} --output_folder {{out}}/universal",
        "zero_to_fp32": f"{python} -m deepspeed.utils.zero_to_fp32 {{src}} {{out}}",
        "importing DeepSpeed, which both include,": f"{python} -c 'import deepspeed'",
    }
    results = bench.in_turns(*(partial(bench.measure, tool, source) for tool in tools.values()))
    lines += [f"  {name} {time_and_memory(result, 1)}" for name, result in zip(tools, results)]
    return "\n".join(lines)


def buckets(bench):
    """No other tool changes the parallelism of these, so `cp` stands alone beside it."""
    source, large = bench.workload("buckets"), bench.workload("buckets-70b")
    # Buckets that stayed as they are would be no test.
    rewrite = f"{SHARDKIT} reshard {{src}} {{out}} --world-size 6 | grep 'at any TP'"
    plan = f"{SHARDKIT} plan {{src}} --world-size 384 --experts together"
    ours, copy, planning = bench.in_turns(
        partial(bench.measure, rewrite, source),
        partial(bench.measure, COPY, source),
        partial(bench.measure, plan, large),
    )
    return (
        f"{size_of(source) / 2**30:.2f} GiB in {time_and_memory(ours)}; {beside('cp', copy, ours)}; "
        f"70B on 512 ranks is planned in {time_and_memory(planning, 1)}"
    )


def deepseek(bench):
    """Plans alone, since the files are holes."""
    released = bench.workload("deepseek-fp8")
    plans = {
        "Megatron to Hugging Face": (TO_HF, bench.workload("deepseek")),
        "fp8 to Megatron": (f"{CONVERT} megatron --world-size 64", released),
        "fp8 to torchtitan": (f"{CONVERT} torchtitan --world-size 64", released),
    }
    results = bench.in_turns(
        *(partial(bench.measure, f"{plan} --dry-run", source) for plan, source in plans.values())
    )
    return "; ".join(f"{name} {time_and_memory(one, 1)}" for name, one in zip(plans, results))


JOBS = {job.__name__: job for job in (merge, zero, buckets, deepseek)}
