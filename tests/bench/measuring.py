"""What all jobs share: their workloads, the floors that coreutils set, and measuring in turns."""

import os
import resource
import shutil
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from harness import SHARDKIT

WORKLOADS = f"{sys.executable} {Path(__file__).resolve().with_name('workloads.py')}"

COPY = (
    "mkdir {out} && ls -A {src} | xargs -P2 -I% cp --reflink=never {src}/% {out} && sync -f {out}"
)
COPY_TREE = "cp -r --reflink=never {src} {out} && sync -f {out}"
JOIN = "cat {src}/* > {out} && sync -f {out}"
READ = "ls -A {src} | xargs -P2 -I% dd if={src}/% of=/dev/null bs=256k status=none"
READ_BOTH = f"{READ}; {READ.replace('{src}', '{other}')}"
CONVERT = f"{SHARDKIT} convert {{src}} {{out}} -q --to"
TO_HF = f"{CONVERT} hf --model {{src}}/config.json"
RESHARD = f"{SHARDKIT} reshard {{src}} {{out}} -q --world-size"


class Result(NamedTuple):
    seconds: float
    processor_seconds: float
    peak_mib: float
    bytes_read: int
    printed: str


def remove(path):
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


def size_of(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def counters():
    """The clock, and the processor time and bytes read of the children that have ended."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    rchar = int(Path("/proc/self/io").read_text().split()[1])
    return time.perf_counter(), usage.ru_utime + usage.ru_stime, rchar


def summary(results):
    """The medians of the times, and the most of the rest."""
    seconds, processor_seconds, peaks, reads, printed = zip(*results)
    times = map(statistics.median, (seconds, processor_seconds))
    return Result(*times, max(peaks), max(reads), printed[-1])


@dataclass(frozen=True)
class Bench:
    """Each job takes one of these, and returns its line."""

    data: Path
    disk: Path
    runs: int

    @property
    def out(self):
        return self.data / "out"

    def workload(self, name):
        path, unfinished = self.data / name, self.data / "unfinished"
        if not path.exists():
            self.data.mkdir(parents=True, exist_ok=True)
            remove(unfinished)
            command = f"{WORKLOADS} make {name} {unfinished}"
            subprocess.run(command, shell=True, check=True, stdout=subprocess.DEVNULL)
            unfinished.rename(path)
        return path

    def measure(self, command, source=None, other=None, env=None):
        """Runs one shell command, in which {src}, {other} and {out} stand for paths."""
        remove(self.out)
        os.sync()
        line = command.format(src=source, other=other, out=self.out)
        before = counters()
        done = subprocess.run(
            ["/usr/bin/time", "-f%M", "sh", "-c", line], capture_output=True, text=True, env=env
        )
        seconds, processor_seconds, read = (now - then for now, then in zip(counters(), before))
        if done.returncode:
            sys.exit(f"{line}: {done.stderr}")
        remove(self.out)
        read -= len(done.stdout)  # rchar includes what this process took from the pipe
        peak = int(done.stderr.split()[-1]) / 1024
        return Result(seconds, processor_seconds, peak, read, done.stdout)

    def in_turns(self, *measures):
        """A summary for each function that measures."""
        rounds = [[one() for one in measures] for _ in range(self.runs)]
        return [summary(results) for results in zip(*rounds)]


def time_and_memory(result, digits=2):
    return f"{result.seconds:.{digits}f} s in {result.peak_mib:.0f} MiB"


def beside(name, floor, ours):
    return f"{name} {floor.seconds:.2f} s (shardkit takes {ours.seconds / floor.seconds:.2f}x)"
