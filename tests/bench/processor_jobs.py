"""Jobs measured by processor time, user and system, which a busy machine moves less than the clock."""

import os
from dataclasses import replace
from functools import partial

from harness import SHARDKIT
from measuring import CONVERT, COPY, COPY_TREE, READ_BOTH, RESHARD, size_of

DEQUANTISE = f"{CONVERT} hf --model {{src}}"
# The floor of dequantising is to copy a model as large as the result.
COPY_RESULT = COPY.replace("{src}", "{other}")


def over_floor(ours, least, floor_name, size):
    ratio = ours.processor_seconds / least.processor_seconds
    line = f"{ours.processor_seconds:.2f} s of processor time, {ratio:.2f}x the "
    line += f"{least.processor_seconds:.2f} s of {floor_name}; "
    line += f"{ours.seconds:.2f} s and {least.seconds:.2f} s by the clock; "
    return line + f"reads {ours.bytes_read / size:.2f}x its source"


def compare(name, command, floor, bench, floor_name="cp", other=None):
    source, second = bench.workload(name), other and bench.workload(other)
    ours, least = bench.in_turns(
        *(partial(bench.measure, one, source, second) for one in (command, floor))
    )
    size = size_of(source) + (size_of(second) if "{other}" in command else 0)
    return over_floor(ours, least, floor_name, size)


def disk(bench):
    bench = replace(bench, data=bench.disk)
    source = bench.workload("trained")

    def from_cold_cache(command):
        for file in source.iterdir():
            with open(file) as opened:
                os.fsync(opened.fileno())
                os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return bench.measure(command, source)

    ours, copy = bench.in_turns(*(partial(from_cold_cache, one) for one in (f"{RESHARD} 6", COPY)))
    return over_floor(ours, copy, "cp", size_of(source))


JOBS = {
    "deflated": partial(
        compare,
        "deflated",
        f"{SHARDKIT} convert {{src}}/model.pt {{out}} -q --to safetensors --threads 16",
        f"{SHARDKIT} validate {{src}}/model.pt --deep --threads 1",
        floor_name="one pass",
    ),
    "rank-index": partial(compare, "rank-files", f"{RESHARD} 48", COPY),
    "changed": partial(
        compare,
        "trained",
        f"{SHARDKIT} diff {{src}} {{other}} --values; test $? = 1",
        READ_BOTH,
        floor_name="dd",
        other="trained-further",
    ),
    "mxfp4": partial(compare, "gpt-oss-mxfp4", DEQUANTISE, COPY_RESULT, other="llama-bfloat16"),
    "fp8": partial(compare, "llama-fp8", DEQUANTISE, COPY_RESULT, other="llama-bfloat16"),
    "half": partial(compare, "llama-bfloat16", f"{CONVERT} hf --dtype float16", COPY),
    "compress": partial(compare, "trained", f"{CONVERT} dcp --compress zstd", COPY),
    "carried": partial(compare, "loose-optimizer", f"{RESHARD} 2", COPY_TREE),
    "plan": partial(
        compare,
        "llama-8b",
        f"{SHARDKIT} plan {{src}} --world-size 4096",
        f"{SHARDKIT} inspect {{src}}",
        floor_name="inspect",
    ),
    "disk": disk,
}
