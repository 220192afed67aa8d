"""Times shardkit beside PyTorch and coreutils, in turns, on the same files. Figures are medians.

PyTorch's start-up is not counted, and shardkit's is. Workloads are made on first use and kept.
"""

import argparse
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent / "support"))
import s3  # noqa: E402
from harness import BUILD, SHARDKIT  # noqa: E402

COPY = (
    "mkdir {out} && ls -A {src} | xargs -P2 -I% cp --reflink=never {src}/% {out} && sync -f {out}"
)
JOIN = "cat {src}/* > {out} && sync -f {out}"
READ = "ls -A {src} | xargs -P2 -I% dd if={src}/% of=/dev/null bs=256k status=none"
READ_BOTH = f"{READ}; {READ.replace('{src}', '{other}')}"
CONVERT = f"{SHARDKIT} convert {{src}} {{out}} -q --to"
TO_HF = f"{SHARDKIT} convert {{src}} {{out}} -q --to hf --model {{src}}/config.json"
RESHARD = f"{SHARDKIT} reshard {{src}} {{out}} -q --world-size"


def workload(name):
    path, unfinished = args.data / name, args.data / "unfinished"
    if not path.exists():
        remove(unfinished)
        command = [sys.executable, HERE / "workloads.py", "make", name, unfinished]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        unfinished.rename(path)
    return path


def remove(path):
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


def measure(command, source, env=None, keep=False):
    """Seconds, peak MiB and the output of one shell command."""
    out = args.data / "out"
    remove(out)
    os.sync()
    other = workload("llama-columns") if "{other}" in command else None
    line = command.format(src=source, out=out, other=other)
    started = time.perf_counter()
    done = subprocess.run(
        ["/usr/bin/time", "-f%M", "sh", "-c", line], capture_output=True, text=True, env=env
    )
    seconds = time.perf_counter() - started
    if done.returncode:
        sys.exit(f"{line}: {done.stderr}")
    if not keep:
        remove(out)
    return seconds, int(done.stderr.split()[-1]) / 1024, done.stdout


def medians(*measures):
    rounds = [[one() for one in measures] for _ in range(args.runs)]
    return [
        statistics.median(results[n][0] for results in rounds) for n in range(len(measures))
    ], rounds


def race(name, command, peer, floor=None):
    source = workload(name)
    job, _, rest = peer.partition(" ")

    def pytorch():
        _, peak, printed = measure(
            f"{sys.executable} {HERE}/workloads.py {job} {{src}} {{out}} {rest}", source
        )
        return float(printed.split()[-1]), peak

    (ours, theirs, least), rounds = medians(
        partial(measure, command, source), pytorch, partial(measure, floor or "true", source)
    )
    line = f"{ours:.2f} s in {max(r[0][1] for r in rounds):.0f} MiB; "
    line += f"PyTorch {theirs:.2f} s in {rounds[0][1][1]:.0f} MiB ({theirs / ours:.1f}x)"
    return line + (
        f"; coreutils {least:.2f} s (shardkit takes {ours / least:.2f}x)" if floor else ""
    )


def merge():
    """PEFT's side is its load, merge and save."""
    command = f"{SHARDKIT} convert {{src}}/adapter {{out}} -q --to hf --model {{src}}/base"
    copy = COPY.replace("{src}", "{src}/base")
    return race("lora", f"{command} --max-shard-size 300MB", "merge", copy)


def disk():
    source = workload("llama")
    (ours, copy), _ = medians(
        partial(measure, f"{RESHARD} 6", source), partial(measure, COPY, source)
    )
    return f"{ours:.2f} s; cp and sync {copy:.2f} s"


def scale():
    def cold(command, name):
        for file in workload(name).iterdir():
            with open(file) as opened:
                os.fsync(opened.fileno())
                os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return measure(command, workload(name))

    runs = [partial(cold, c, name) for name in ("llama", "llama10") for c in (f"{RESHARD} 6", COPY)]
    (small, small_copy, large, large_copy), rounds = medians(*runs)
    return (
        f"2 GiB {small:.1f} s; 20 GiB {large:.1f} s ({large / small:.1f}x) "
        f"in {max(r[2][1] for r in rounds):.0f} MiB; cp {small_copy:.1f} s and {large_copy:.1f} s"
    )


def chunks():
    """Ten million, which PyTorch would need about 20 GiB to write the index of."""
    source, cut = workload("tiny"), args.data / "cut"
    steps = {
        "reshard": f"{SHARDKIT} reshard {source} {cut} --world-size 1000 --force",
        "inspect": f"{SHARDKIT} inspect {cut} | grep 'in 10,000,000 chunks'",
        "diff --values": f"{SHARDKIT} diff {cut} {source} --values",
    }
    results = {name: measure(command, None) for name, command in steps.items()}
    remove(cut)
    return "; ".join(f"{name} {r[0]:.1f} s in {r[1]:.0f} MiB" for name, r in results.items())


def memory():
    idle = measure(f"{SHARDKIT} --version", None)[1]
    lines = [f"the program alone takes {idle:.0f} MiB; with --memory 16MiB,"]
    for name in ("awkward", "awkward-zstd"):
        for flags in ("", "--compress zstd"):
            seconds, peak, _ = measure(
                f"{RESHARD} 3 --shard-dim 1 --memory 16MiB {flags}", workload(name)
            )
            lines.append(f"  {name} {flags}: {peak - idle:.0f} MiB more, {seconds:.1f} s")
    return "\n".join(lines)


def compression():
    runs = [
        partial(measure, f"{RESHARD} 3 --compress zstd --threads {n}", workload("awkward"))
        for n in (1, 2)
    ]
    (one, two), _ = medians(*runs)
    return f"{one:.2f} s on one thread, {two:.2f} s on two"


def traced(command, source):
    """The bytes of each read and write of data, by process."""
    log = args.data / "trace"
    measure(
        command.replace(
            "TRACE", f"strace -f --seccomp-bpf -qq -s0 -A -o {log}.$$ -e pread64,pwritev"
        ),
        source,
    )
    sizes = [
        [int(n) for n in re.findall(r"= (\d+)$", f.read_text(), re.M)]
        for f in args.data.glob("trace.*")
    ]
    for file in args.data.glob("trace.*"):
        file.unlink()
    return sizes


def syscalls():
    columns = args.data / "columns"
    measure(
        f"{SHARDKIT} reshard {{src}} {columns} --world-size 1024 --shard-dim 1 --force",
        workload("llama"),
    )
    jobs = {
        "8 to 1,024 ranks": (workload("llama"), "1024"),
        "1,024 columns to 8 rows": (columns, "8 --shard-dim 0"),
    }
    sizes = {
        name: traced(f"TRACE {RESHARD} {flags}", source)[0]
        for name, (source, flags) in jobs.items()
    }
    remove(columns)
    return "; ".join(
        f"{name}: {statistics.mean(s) / 1024:.0f} KiB a read or write" for name, s in sizes.items()
    )


def planning():
    lines = []
    for name, placements in (("rows", [0, 0]), ("columns", [1, 1]), ("grid", [0, 1])):
        commands = []
        for mesh in ({"a": 100, "b": 100}, {"a": 250, "b": 400}):
            entry = {"key": "w", "dtype": "int8", "shape": [10**6, 10**6]}
            entry["chunks"] = [{"rank": 0, "offsets": [0, 0], "sizes": entry["shape"]}]
            whole, layout, cut = (
                args.data / f"{part}{mesh['a']}.json" for part in ("whole", "layout", "cut")
            )
            whole.write_text(
                json.dumps(
                    {"format": "shardkit-plan", "version": 1, "world_size": 1, "entries": [entry]}
                )
            )
            rule = {"match": "*", "placements": [f"Shard({dim})" for dim in placements]}
            layout.write_text(json.dumps({"mesh": mesh, "rules": [rule]}))
            measure(f"{SHARDKIT} plan {whole} --layout {layout} -o {cut}", None)
            plan = json.loads(cut.read_text())
            plan["entries"][0]["chunks"].sort(
                key=lambda chunk: hash(tuple(chunk["offsets"]))
            )  # no order to lean on
            cut.write_text(json.dumps(plan))
            commands.append(partial(measure, f"{SHARDKIT} plan {cut} --layout {layout}", None))
        (few, many), _ = medians(*commands)
        lines.append(f"{name} {few:.2f} s to {many:.2f} s ({many / few:.1f}x)")
    return "10,000 to 100,000 shuffled chunks: " + "; ".join(lines)


def mpi():
    launch = "mpirun --allow-run-as-root --oversubscribe --mca pml ob1 --mca btl self,vader --mca oob_tcp_if_include lo"
    job = f"{BUILD}/shardkit-mpi reshard {{src}} {{out}} --world-size 6"
    lines = []
    for ranks in (2, 3, 5):
        moved = [
            sum(sizes)
            for sizes in traced(f"{launch} -n {ranks} sh -c 'TRACE {job}'", workload("llama"))
        ]
        lines.append(
            f"the busiest of {ranks} ranks moves {max(moved) / statistics.mean(moved):.2f}x its share"
        )
    (alone,), _ = medians(partial(measure, f"{launch} -n 1 {job} --threads 1", workload("llama")))
    return "; ".join(lines) + f"; one rank on one thread takes {alone:.2f} s"


def remote():
    folder = args.data / "server"
    folder.mkdir(exist_ok=True)
    with s3.server(folder) as port:
        url = s3.upload(port, workload("llama"), "llama")
        with s3.Proxy(port) as near, s3.Proxy(port, lambda request: time.sleep(0.02)) as far:
            command = f"{SHARDKIT} validate {{src}} --deep"
            (quick, slow), _ = medians(
                *(partial(measure, command, url, s3.environment(p.port)) for p in (near, far))
            )
    remove(folder)
    return f"a deep check takes {quick:.1f} s, and {slow:.1f} s with 20 ms added to each request ({slow / quick:.2f}x)"


def upload():
    folder, plain = args.data / "server", args.data / "six"
    folder.mkdir(exist_ok=True)
    measure(f"{SHARDKIT} reshard {{src}} {plain} --world-size 6 --force", workload("llama"))
    with s3.server(folder) as port:
        env = s3.environment(port, PATH=os.environ["PATH"])
        s5cmd = f"s5cmd --log error --endpoint-url {env['AWS_ENDPOINT_URL']}"
        source = s3.upload(port, workload("llama"), "llama")

        def timed(command):
            result = measure(command, None, env)
            measure(f"{s5cmd} rm 's3://runs/out/*'", None, env)
            # MinIO would keep what is deleted for minutes, which here means in memory.
            for trash in folder.glob(".minio.sys/tmp/.trash/*"):
                remove(trash)
            return result

        send = f"{s5cmd} cp {plain}/ s3://runs/out/"
        commands = [
            f"{SHARDKIT} reshard {workload('llama')} s3://runs/out -q --world-size 6",
            send,
            f"{SHARDKIT} reshard {source} s3://runs/out -q --world-size 6",
            f"{s5cmd} cp '{source}/*' {{out}}/ && {send}",
        ]
        times, rounds = medians(*(partial(timed, command) for command in commands))
    remove(folder)
    remove(plain)
    peaks = [max(results[n][1] for results in rounds) for n in range(len(commands))]
    return "; ".join(
        f"{name} {times[n]:.1f} s in {peaks[n]:.0f} MiB, "
        f"s5cmd {times[n + 1]:.1f} s in {peaks[n + 1]:.0f} MiB ({times[n] / times[n + 1]:.2f}x)"
        for n, name in ((0, "to a bucket"), (2, "bucket to bucket"))
    )


def round_trips():
    folder = args.data / "server"
    folder.mkdir(exist_ok=True)
    with s3.server(folder) as port, s3.Proxy(port, lambda request: time.sleep(0.02)) as far:
        url = s3.upload(port, workload("thousand"), "thousand")
        command = f"{SHARDKIT} inspect {{src}}/model.pt | grep '1,000 tensors'"
        seconds = measure(command, url, s3.environment(far.port))[0]
    remove(folder)
    return f"{len(far.requests)} requests, {far.round_trips} in a row, {seconds:.2f} s"


def zero():
    source = workload("zero3")
    tag = source / (source / "latest").read_text()
    source_bytes = sum(file.stat().st_size for file in tag.iterdir())
    rewrite = f"{RESHARD} 6"
    (ours, copy, copy_by_two), rounds = medians(
        partial(measure, rewrite, source),
        partial(measure, "cp -r --reflink=never {src} {out} && sync -f {out}", source),
        partial(measure, COPY, tag),
    )
    # The kernel adds what a process read to its parent's count when it ends.
    printed = measure(f"{rewrite} && grep rchar /proc/$$/io", source)[2]
    lines = [
        f"{source_bytes / 2**30:.2f} GiB in {ours:.2f} s and {max(r[0][1] for r in rounds):.0f} MiB, "
        f"reading {int(printed.split()[-1]) / source_bytes:.3f}x its bytes",
        f"  cp -r {copy:.2f} s (shardkit takes {ours / copy:.2f}x); "
        f"two cp processes {copy_by_two:.2f} s ({ours / copy_by_two:.2f}x)",
    ]

    python = f"DS_ACCELERATOR=cpu {sys.executable}"
    tools = {
        "ds_to_universal": f"{python} -m deepspeed.checkpoint.ds_to_universal "
        f"--input_folder {tag} --output_folder {{out}}/universal",
        "zero_to_fp32": f"{python} -m deepspeed.utils.zero_to_fp32 {{src}} {{out}}",
        "importing DeepSpeed, which both include,": f"{python} -c 'import deepspeed'",
    }
    times, rounds = medians(*(partial(measure, command, source) for command in tools.values()))
    for number, (name, seconds) in enumerate(zip(tools, times)):
        lines.append(f"  {name} {seconds:.1f} s in {max(r[number][1] for r in rounds):.0f} MiB")
    return "\n".join(lines)


def buckets():
    """No other tool changes the parallelism of these, so `cp` stands alone beside it."""
    source, large = workload("buckets"), workload("buckets-70b")
    # Buckets that stayed as they are would be no test.
    rewrite = f"{SHARDKIT} reshard {{src}} {{out}} --world-size 6 | grep 'at any TP'"
    plan = f"{SHARDKIT} plan {{src}} --world-size 384 --experts together"
    (ours, copy, planning), rounds = medians(
        partial(measure, rewrite, source),
        partial(measure, COPY, source),
        partial(measure, plan, large),
    )
    peaks = [max(results[n][1] for results in rounds) for n in range(3)]
    size = sum(file.stat().st_size for file in source.iterdir()) / 2**30
    return (
        f"{size:.2f} GiB in {ours:.2f} s and {peaks[0]:.0f} MiB; "
        f"cp {copy:.2f} s (shardkit takes {ours / copy:.2f}x); "
        f"70B on 512 ranks is planned in {planning:.1f} s and {peaks[2]:.0f} MiB"
    )


def deepseek():
    """Plans alone, since the files are holes."""
    released = workload("deepseek-fp8")
    from_hf = f"{SHARDKIT} convert {{src}} {{out}} -q --world-size 64 --to"
    plans = {
        "Megatron to Hugging Face": (TO_HF, workload("deepseek")),
        "fp8 to Megatron": (f"{from_hf} megatron", released),
        "fp8 to torchtitan": (f"{from_hf} torchtitan", released),
    }
    times, rounds = medians(
        *(partial(measure, f"{command} --dry-run", source) for command, source in plans.values())
    )
    return "; ".join(
        f"{name} {seconds:.1f} s in {max(r[number][1] for r in rounds):.0f} MiB"
        for number, (name, seconds) in enumerate(zip(plans, times))
    )


def growth():
    commands = {
        "keys": f"{RESHARD} 8",
        "hub": f"{SHARDKIT} inspect {{src}}",
        "rules": f"{SHARDKIT} plan {{src}} --layout {{src}}/layout.json",
    }
    lines = []
    for name, command in commands.items():
        sources = workload(name), workload(f"{name}10")
        (small, large), rounds = medians(*(partial(measure, command, one) for one in sources))
        less, more = (max(results[n][1] for results in rounds) for n in range(2))
        lines.append(
            f"{name} {small:.2f} to {large:.2f} s ({large / small:.1f}x), "
            f"{less:.0f} to {more:.0f} MiB ({more / less:.1f}x)"
        )
    return "; ".join(lines)


def many_sources():
    seconds, peak, _ = measure(
        f"{SHARDKIT} average {'{src} {other} ' * 16} -q -o {{out}}", workload("llama")
    )
    return f"an average of 32 takes {seconds:.1f} s in {peak:.0f} MiB"


RACES = {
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
    "keys": partial(race, "keys", f"{RESHARD} 8", "resave"),
    "hub": partial(race, "hub", f"{SHARDKIT} inspect {{src}}", "shapes"),
    "inspect": partial(race, "wide", f"{SHARDKIT} inspect {{src}}", "index"),
    "overlap": partial(race, "wide", f"{SHARDKIT} validate {{src}} --metadata-only", "overlap"),
}
STUDIES = {
    job.__name__: job
    for job in (disk, scale, chunks, memory, compression, syscalls, planning, mpi, remote, zero)
} | {
    job.__name__: job
    for job in (deepseek, upload, round_trips, growth, many_sources, merge, buckets)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(RACES), help=", ".join(RACES | STUDIES))
    parser.add_argument(
        "--data",
        type=Path,
        default=Path("/dev/shm/shardkit-bench"),
        help="on a disk, for disk, scale and chunks",
    )
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    args.data.mkdir(parents=True, exist_ok=True)
    for job in args.jobs:
        print(f"{job}: {(RACES | STUDIES)[job]()}", flush=True)
