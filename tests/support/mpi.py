"""Running shardkit-mpi."""

import functools
import os
import subprocess

from harness import BUILD


@functools.cache
def options_for_this_host():
    """Shared memory between the ranks, and no need of ssh. Open MPI 5 has other names for both."""
    version = subprocess.run(["mpirun", "--version"], capture_output=True, text=True).stdout
    if "(Open MPI) 4." in version or "(OpenRTE) 4." in version:
        options = "--mca btl self,vader --mca btl_vader_single_copy_mechanism none"
        options += " --mca oob_tcp_if_include lo --mca plm isolated"
    else:
        options = "--mca btl self,sm --mca smsc ^cma --prtemca plm_ssh_agent false"
    return f"--oversubscribe --mca pml ob1 {options}".split()


def mpirun(ranks, *words, env=None, before=(), options=None):
    options = options or options_for_this_host()
    command = [*before, "mpirun", "--allow-run-as-root", *options, "-n", ranks]
    # mpirun gives its ranks a terminal, so they would print in colour.
    command += [BUILD / "shardkit-mpi", *words, "--color", "never"]
    if env is not None:
        env = env | {"PATH": os.environ["PATH"], "HOME": "/nonexistent"}
    # Open MPI does not free all that it allocates, which AddressSanitizer would report.
    env = (env or os.environ) | {"LSAN_OPTIONS": "detect_leaks=0"}
    return subprocess.Popen(
        map(str, command), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=env
    )


def finish(process, status=0):
    out, error = process.communicate(timeout=120)
    assert process.returncode == status, error
    return out + error
