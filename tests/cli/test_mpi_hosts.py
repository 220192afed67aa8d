"""shardkit-mpi over TCP, between three network namespaces that stand for hosts."""

import os
import shutil
import subprocess
import time

import pytest
from harness import run, snapshot, wait_for_copy
from mpi import finish, mpirun

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("ip"), reason="needs root and ip"),
]

NETWORK = "192.0.2"
# It takes ssh's place. Open MPI tells hosts apart by their names.
AGENT = """#!/bin/sh
host={stem}${{1##*.}}
shift
exec ip netns exec "$host" unshare --uts sh -c "hostname $host; $*"
"""


def ip(*words):
    subprocess.run(["ip", *words], check=True)


class Hosts:
    def __init__(self, folder):
        stem = f"shardkit-test-{os.getpid()}-"
        self.names = [f"{stem}{number}" for number in (1, 2, 3)]
        self.agent = folder / "agent"
        self.agent.write_text(AGENT.format(stem=stem))
        self.agent.chmod(0o755)

    def connect(self):
        first = self.names[0]
        ip("-n", first, "link", "add", "net", "type", "bridge")
        for number, name in enumerate(self.names, 1):
            if name != first:
                peer = "peer", "name", "net", "netns", name
                ip("-n", first, "link", "add", f"to{number}", "type", "veth", *peer)
                ip("-n", first, "link", "set", f"to{number}", "master", "net", "up")
            ip("-n", name, "address", "add", f"{NETWORK}.{number}/24", "dev", "net")
            ip("-n", name, "link", "set", "net", "up")
            ip("-n", name, "link", "set", "lo", "up")

    def launch(self, *words):
        settings = {"plm_rsh_agent": self.agent, "plm_rsh_no_tree_spawn": 1, "rtc": "^hwloc"}
        settings |= {"pml": "ob1", "btl": "self,tcp", "btl_tcp_if_include": "net"}
        settings |= {"oob_tcp_if_include": "net", "oob_tcp_keepalive_time": 2}
        settings |= {"oob_tcp_keepalive_intvl": 1, "oob_tcp_keepalive_probes": 3}
        options = [word for item in settings.items() for word in ("--mca", *item)]
        options += ["--bind-to", "none", "--host", ",".join(f"{NETWORK}.{n}" for n in (1, 2, 3))]
        return mpirun(3, *words, before=["ip", "netns", "exec", self.names[0]], options=options)

    def processes(self, number):
        command = ["ip", "netns", "pids", self.names[number - 1]]
        return subprocess.run(command, capture_output=True, check=True).stdout.split()


@pytest.fixture
def hosts(tmp_path):
    made = Hosts(tmp_path)
    try:
        for name in made.names:
            ip("netns", "add", name)
        made.connect()
        yield made
    finally:
        for name in made.names:
            subprocess.run(["ip", "netns", "delete", name])


@pytest.mark.parametrize("flags", [[], ["--compress", "zstd"]], ids=["plain", "compressed"])
def test_three_hosts_write_the_bytes_of_one(tmp_path, hosts, large, flags):
    layout = "--world-size", 5, "--shard-dim", 1, *flags
    run("reshard", large, tmp_path / "alone", *layout)
    finish(hosts.launch("reshard", large, tmp_path / "team", *layout))
    assert snapshot(tmp_path / "team") == snapshot(tmp_path / "alone")


def test_a_cut_link_ends_the_job_with_nothing_published(tmp_path, hosts, large):
    out = tmp_path / "out"
    job = hosts.launch("reshard", large, out, "--world-size", 3, "--compress", "zstd:19")
    wait_for_copy(out)
    assert all(hosts.processes(number) for number in (1, 2, 3))
    ip("-n", hosts.names[0], "link", "set", "to3", "down")
    printed, _ = job.communicate(timeout=120)
    assert job.returncode != 0 and "wrote" not in printed
    # The host that was cut off must not publish anything later either.
    deadline = time.monotonic() + 120
    while any(hosts.processes(number) for number in (1, 2, 3)):
        assert time.monotonic() < deadline
        time.sleep(0.2)
    assert not out.exists()
