"""How time, memory and system calls follow the number of keys, chunks, sources and ranks."""

import json
import re
import statistics
from functools import partial

from harness import BUILD, SHARDKIT
from measuring import RESHARD, remove, time_and_memory


def memory(bench):
    idle = bench.measure(f"{SHARDKIT} --version").peak_mib
    lines = [f"the program alone takes {idle:.0f} MiB; with --memory 16MiB,"]
    for name in ("awkward", "awkward-zstd"):
        for flags in ("", "--compress zstd"):
            command = f"{RESHARD} 3 --shard-dim 1 --memory 16MiB {flags}"
            ours = bench.measure(command, bench.workload(name))
            lines.append(
                f"  {name} {flags}: {ours.peak_mib - idle:.0f} MiB more, {ours.seconds:.1f} s"
            )
    return "\n".join(lines)


def traced(bench, command, source):
    """The bytes of each read and write of data, by process."""
    strace = f"strace -f --seccomp-bpf -qq -s0 -A -o {bench.data}/trace.$$ -e pread64,pwritev"
    bench.measure(command.replace("TRACE", strace), source)
    sizes = []
    for file in list(bench.data.glob("trace.*")):
        sizes.append([int(n) for n in re.findall(r"= (\d+)$", file.read_text(), re.M)])
        file.unlink()
    return sizes


def syscalls(bench):
    rows, columns = bench.workload("llama"), bench.data / "columns"
    bench.measure(f"{SHARDKIT} reshard {rows} {columns} --world-size 1024 --shard-dim 1 --force")
    jobs = {
        "8 to 1,024 ranks": (rows, "1024"),
        "1,024 columns to 8 rows": (columns, "8 --shard-dim 0"),
    }
    sizes = {
        name: traced(bench, f"TRACE {RESHARD} {flags}", source)[0]
        for name, (source, flags) in jobs.items()
    }
    remove(columns)
    return "; ".join(
        f"{name}: {statistics.mean(s) / 1024:.0f} KiB a read or write" for name, s in sizes.items()
    )


def shuffled_plan(bench, mesh, placements):
    """The command that plans one tensor anew, whose chunks are in no order to lean on."""
    whole, layout, cut = (
        bench.data / f"{part}{mesh['a']}.json" for part in ("whole", "layout", "cut")
    )
    entry = {"key": "w", "dtype": "int8", "shape": [10**6, 10**6]}
    entry["chunks"] = [{"rank": 0, "offsets": [0, 0], "sizes": entry["shape"]}]
    whole.write_text(
        json.dumps({"format": "shardkit-plan", "version": 1, "world_size": 1, "entries": [entry]})
    )
    rule = {"match": "*", "placements": [f"Shard({dim})" for dim in placements]}
    layout.write_text(json.dumps({"mesh": mesh, "rules": [rule]}))
    bench.measure(f"{SHARDKIT} plan {whole} --layout {layout} -o {cut}")
    plan = json.loads(cut.read_text())
    plan["entries"][0]["chunks"].sort(key=lambda chunk: hash(tuple(chunk["offsets"])))
    cut.write_text(json.dumps(plan))
    return f"{SHARDKIT} plan {cut} --layout {layout}"


def rise(small, large):
    return f"{small.seconds:.2f} to {large.seconds:.2f} s ({large.seconds / small.seconds:.1f}x)"


def planning(bench):
    lines = []
    for name, placements in (("rows", [0, 0]), ("columns", [1, 1]), ("grid", [0, 1])):
        meshes = {"a": 100, "b": 100}, {"a": 250, "b": 400}
        commands = [shuffled_plan(bench, mesh, placements) for mesh in meshes]
        few, many = bench.in_turns(*(partial(bench.measure, command) for command in commands))
        lines.append(f"{name} {rise(few, many)}")
    return "10,000 to 100,000 shuffled chunks: " + "; ".join(lines)


def mpi(bench):
    launch = "mpirun --allow-run-as-root --oversubscribe --mca pml ob1 --mca btl self,vader --mca oob_tcp_if_include lo"
    job = f"{BUILD}/shardkit-mpi reshard {{src}} {{out}} --world-size 6"
    source, lines = bench.workload("llama"), []
    for ranks in (2, 3, 5):
        moved = list(map(sum, traced(bench, f"{launch} -n {ranks} sh -c 'TRACE {job}'", source)))
        lines.append(
            f"the busiest of {ranks} ranks moves {max(moved) / statistics.mean(moved):.2f}x its share"
        )
    (alone,) = bench.in_turns(partial(bench.measure, f"{launch} -n 1 {job} --threads 1", source))
    return "; ".join(lines) + f"; one rank on one thread takes {alone.seconds:.2f} s"


def growth(bench):
    commands = {
        "keys": f"{RESHARD} 8",
        "hub": f"{SHARDKIT} inspect {{src}}",
        "rules": f"{SHARDKIT} plan {{src}} --layout {{src}}/layout.json",
    }
    lines = []
    for name, command in commands.items():
        sources = bench.workload(name), bench.workload(f"{name}10")
        small, large = bench.in_turns(*(partial(bench.measure, command, one) for one in sources))
        less, more = small.peak_mib, large.peak_mib
        lines.append(
            f"{name} {rise(small, large)}, {less:.0f} to {more:.0f} MiB ({more / less:.1f}x)"
        )
    return "; ".join(lines)


def many_sources(bench):
    command = f"{SHARDKIT} average {'{src} {other} ' * 16} -q -o {{out}}"
    ours = bench.measure(command, bench.workload("llama"), bench.workload("llama-columns"))
    return f"an average of 32 takes {time_and_memory(ours, 1)}"


JOBS = {job.__name__: job for job in (memory, syscalls, planning, mpi, growth, many_sources)}
