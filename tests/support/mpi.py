"""Running shardkit-mpi."""

import os
import subprocess

from harness import BUILD

ON_THIS_HOST = (
    "--oversubscribe --mca pml ob1 --mca btl self,vader --mca oob_tcp_if_include lo"
    " --mca btl_vader_single_copy_mechanism none --mca plm isolated"
).split()


def mpirun(ranks, *words, env=None, before=(), options=ON_THIS_HOST):
    command = [*before, "mpirun", "--allow-run-as-root", *options, "-n", ranks]
    # mpirun gives its ranks a terminal, so they would print in colour.
    command += [BUILD / "shardkit-mpi", *words, "--color", "never"]
    if env is not None:
        env = env | {"PATH": os.environ["PATH"], "HOME": "/nonexistent"}
    return subprocess.Popen(
        map(str, command), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=env
    )


def finish(process, status=0):
    out, error = process.communicate(timeout=120)
    assert process.returncode == status, error
    return out + error
