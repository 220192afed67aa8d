"""Jobs on storage that answers late, as a network file system does."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from harness import BUILD
from measuring import RESHARD, beside, remove, time_and_memory
from slow_storage import run_slowly

# Long beside a thread's wait for a core, which would otherwise count as a round trip.
REQUEST_MICROSECONDS = 5000
MOUNT_MILLISECONDS = 20
COPIERS = 32


def count_requests(name, command, bench):
    """One run is enough, since the counts hardly depend on the machine."""
    words = [word.format(src=bench.workload(name), out=bench.out) for word in command.split()]
    remove(bench.out)
    _, requests = run_slowly(bench.data, *words, microseconds=REQUEST_MICROSECONDS)
    remove(bench.out)
    return (
        f"{requests.in_a_row:,} round trips in a row; "
        f"{requests.count:,} requests, up to {requests.at_once} at once"
    )


@contextmanager
def mounted(folder):
    """A new mount point that shows `folder`, so the kernel has nothing of it in its caches."""
    program = BUILD / "slow-mount"
    if not program.exists():
        sys.exit(f"mount: {program} was not built; it needs the headers of libfuse 3.12 or later")
    point = Path(tempfile.mkdtemp(prefix="shardkit-mount-"))
    server = subprocess.Popen([program, folder, point, str(MOUNT_MILLISECONDS)])
    try:
        deadline = time.monotonic() + 30
        while not os.path.ismount(point):
            if server.poll() is not None or time.monotonic() > deadline:
                sys.exit(
                    f"mount: cannot mount {point}; that needs /dev/fuse, and fusermount3 or root"
                )
            time.sleep(0.05)
        yield point
    finally:
        server.terminate()
        server.wait()
        point.rmdir()


def parallel_copy(source, flags):
    """The command of COPIERS dd processes. Each copies an equal share to a file of its own."""
    files, copies = sorted(source.glob("*.distcp")), []
    shares = COPIERS // len(files)
    for file in files:
        share = -(-file.stat().st_size // (shares * 4096)) * 4096
        copies += [
            f"if={{src}}/{file.name} of={{out}}/{file.name}.{n} skip={n * share} count={share}"
            for n in range(shares)
        ]
    dd = f"dd bs=8M conv=fsync iflag=skip_bytes,count_bytes status=none {flags}"
    return f"mkdir {{out}} && echo {' '.join(copies)} | xargs -n4 -P{COPIERS} {dd}"


def mount(bench):
    source = bench.workload("trained")

    def through_mount(command):
        remove(bench.out)
        with mounted(bench.data) as point:
            return bench.measure(
                command.format(src=point / source.name, out=point / bench.out.name)
            )

    commands = [
        f"{RESHARD} 6",
        parallel_copy(source, ""),
        # The kernel sends the parts of a direct request side by side, and reads ahead only a little.
        parallel_copy(source, "iflag=direct oflag=direct"),
    ]
    ours, cached, direct = bench.in_turns(*(partial(through_mount, one) for one in commands))
    return f"{time_and_memory(ours)}; {beside(f'{COPIERS} dd', cached, ours)}; " + beside(
        "with direct I/O", direct, ours
    )


COUNTED = {
    "slow-ranks": ("rank-files", "inspect {src}"),
    "slow-values": ("keys", "inspect {src}"),
    "slow-validate": ("llama-8b", "validate {src} --quick"),
    "slow-inspect": ("tiny-files", "inspect {src}"),
    "slow-files": ("tiny-files", "reshard {src} {out} --world-size 512"),
    "slow-latest": ("long-run", "latest {src} --quick"),
    "slow-reshard": ("trained", "reshard {src} {out} --world-size 6"),
    "slow-export": ("trained", "convert {src} {out} --to hf"),
    "slow-get": ("trained", "get {src} optim.lm_head.weight.exp_avg --slice :,0:16 -o {out}"),
}
JOBS = {name: partial(count_requests, *job) for name, job in COUNTED.items()} | {"mount": mount}
