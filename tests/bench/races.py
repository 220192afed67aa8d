"""Jobs that shardkit, PyTorch and coreutils each do, by the clock."""

from functools import partial

from harness import SHARDKIT
from measuring import (
    CONVERT,
    COPY,
    JOIN,
    READ,
    READ_BOTH,
    RESHARD,
    TO_HF,
    WORKLOADS,
    beside,
    time_and_memory,
)


def race(name, command, peer, floor, bench):
    source = bench.workload(name)
    other = bench.workload("llama-columns") if "{other}" in command else None
    measure = partial(bench.measure, source=source, other=other)
    job, _, rest = peer.partition(" ")

    def pytorch():
        result = measure(f"{WORKLOADS} {job} {{src}} {{out}} {rest}")
        return result._replace(seconds=float(result.printed.split()[-1]))

    ours, theirs, least = bench.in_turns(
        partial(measure, command), pytorch, partial(measure, floor or "true")
    )
    line = f"{time_and_memory(ours)}; "
    line += f"PyTorch {time_and_memory(theirs)} ({theirs.seconds / ours.seconds:.1f}x)"
    return f"{line}; {beside('coreutils', least, ours)}" if floor else line


JOBS = {
    "rows": partial(race, "llama", f"{RESHARD} 6", "reshard 0 6", COPY),
    "columns": partial(race, "llama", f"{RESHARD} 6 --shard-dim 1", "reshard 1 6", COPY),
    "small": partial(race, "many", f"{RESHARD} 8", "reshard 0 8", COPY),
    "export": partial(
        race, "llama", f"{SHARDKIT} convert {{src}} {{out}} --to safetensors", "export", JOIN
    ),
    "model": partial(race, "megatron", f"{TO_HF} --max-shard-size 500MB", "model", COPY),
    "deep": partial(race, "llama", f"{SHARDKIT} validate {{src}} --deep", "read", READ),
    "finite": partial(race, "llama", f"{SHARDKIT} validate {{src}} --finite", "finite", READ),
    "stats": partial(race, "llama", f"{SHARDKIT} inspect {{src}} --stats", "stats", READ),
    "values": partial(
        race, "llama", f"{SHARDKIT} diff {{src}} {{other}} --values", "compare {other}", READ_BOTH
    ),
    "cast": partial(
        race,
        "llama",
        f"{CONVERT} hf --dtype bfloat16 --allow narrowed-state --max-shard-size 300MB",
        "cast",
        COPY,
    ),
    "turned": partial(race, "turned", f"{CONVERT} safetensors", "straighten", JOIN),
    "average": partial(
        race,
        "llama",
        f"{SHARDKIT} average {{src}} {{other}} {{src}} -q -o {{out}}",
        "average {other} {src}",
        f"{READ_BOTH}; {COPY}",
    ),
    "keys": partial(race, "keys", f"{RESHARD} 8", "resave", None),
    "hub": partial(race, "hub", f"{SHARDKIT} inspect {{src}}", "shapes", None),
    "inspect": partial(race, "wide", f"{SHARDKIT} inspect {{src}}", "index", None),
    "overlap": partial(
        race, "wide", f"{SHARDKIT} validate {{src}} --metadata-only", "overlap", None
    ),
}
